"""Marking which policy governs which equations, and which values are parameters or state.

A region is the set of equations under one policy. It is marked by a `jax.named_scope` that spells
the policy out. Scopes survive every JAX transformation, so the outermost policy can trace once and
read all the inner ones off the equations.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jmp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from mpjax._src.compat import jax_internals
from mpjax._src.policy import FLOAT32_POLICY, PolicyWithOptions, options_of, parse, spelling
from mpjax._src.rules import Path, Rules, RuleSet, choose
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import FLOAT16, HALF, DType, PyTree, cast, is_float

MINIMAL = "its policy has passes=minimal"  # the reason that a pass gives for declining
_PREFIX = "mpjax."
_PARAMETER, _STORE = "mpjax.parameter", "mpjax.store"
# Profilers give "=" and "," a meaning of their own, so scope names avoid them.
_TO_SCOPE, _FROM_SCOPE = str.maketrans("=,", "-."), str.maketrans("-.", "=,")

SECOND_DERIVATIVE = "it is differentiated twice"
OWN_RULE = "it has a custom derivative rule"


class Origin(enum.Enum):
    """The kind of API call or layer that began a region."""

    MODULE = "policy"
    FUNCTION = "autocast"
    ISLAND = "full_precision"
    INFERENCE = "for_inference"
    BATCHNORM = "batchnorm"
    INITIALIZER = "initializer"


class Region(NamedTuple):
    """The policy in force at an equation, and what else is known of the code around it."""

    policy: PolicyWithOptions = options_of(FLOAT32_POLICY)
    origin: Origin | None = None
    path: str | None = None  # the path of the enclosing module; recorded only for `audit`
    # A function inside that module set the policy, so no rule can override it.
    from_function: bool = False
    knows_parameters: bool = False  # under `with_policy`, which marks the parameters
    least_precision: lax.Precision | None = None  # for matmuls that are not under a half policy
    in_solver: bool = False
    backward: bool = False  # inside a custom backward rule
    why_not_quantized: str | None = None  # a reason that rules out fp8 for every matmul here
    is_minimal: bool = False  # under `passes=minimal`, or in an fp32 region inside such a policy
    # The policy of an enclosing function that has `loss=fused`, whatever this region's own is.
    fused_loss_around: PolicyWithOptions | None = None
    holds_derivatives: bool = False  # values here may be tangents or cotangents, of any magnitude

    @property
    def fused_loss_policy(self) -> PolicyWithOptions | None:
        """The policy that asks for an output layer here to be fused with its loss, if any."""
        is_own = self.policy.fused_loss and self.is_half
        return self.policy if is_own else self.fused_loss_around

    @property
    def compute(self) -> DType:
        return jnp.dtype(self.policy.compute_dtype)

    @property
    def is_half(self) -> bool:
        return self.compute in HALF

    @property
    def scales_operands(self) -> bool:
        """Whether matmuls here scale both operands to fit fp16, and give fp32 results."""
        is_scaled = self.compute == FLOAT16 and not self.policy.unscaled_gradients
        return is_scaled and self.holds_derivatives

    @property
    def wants_float32(self) -> bool:
        """Whether values here must stay fp32, as under an fp32 rule or `full_precision`."""
        return not self.is_half and self.origin is not Origin.BATCHNORM

    def at(self, eqn: JaxprEqn) -> "Region":
        """The region of an equation, given that its jaxpr lies in this region."""
        scopes = tuple(name for name in jax_internals.scope_names(eqn) if name.startswith(_PREFIX))
        region = _inside(self, scopes) if scopes else self
        if jax_internals.is_in_a_derivative(eqn) or jax_internals.is_in_a_backward_pass(eqn):
            return region._replace(holds_derivatives=True)
        return region


@functools.lru_cache(maxsize=1024)
def _inside(region: Region, scopes: tuple[str, ...]) -> Region:
    """The region that results from entering these named scopes, starting in `region`."""
    for scope in scopes:
        label, _, text = scope.removeprefix(_PREFIX).partition(".")
        if label == "path":
            region = region._replace(path=text, from_function=False)
        elif text:
            region = _begin(region, Origin(label), parse(text.translate(_FROM_SCOPE)))
    return region


def _begin(outer: Region, origin: Origin, policy: jmp.Policy) -> Region:
    """The region that a policy begins inside another."""
    least = lax.Precision.HIGH if policy.compute_dtype in HALF else outer.least_precision
    fixed = {Origin.ISLAND: lax.Precision.HIGHEST, Origin.INITIALIZER: None}
    options = options_of(policy)
    fuses_loss = origin is Origin.FUNCTION and options.fused_loss and policy.compute_dtype in HALF
    return outer._replace(
        policy=options,
        is_minimal=options.minimal_passes
        or (outer.is_minimal and policy.compute_dtype not in HALF),
        fused_loss_around=options if fuses_loss else outer.fused_loss_around,
        origin=origin,
        from_function=origin in (Origin.FUNCTION, Origin.ISLAND),
        knows_parameters=outer.knows_parameters or origin is Origin.MODULE,
        least_precision=fixed.get(origin, least),
        in_solver=False,
    )


def mark_policy(policy: jmp.Policy, origin: Origin) -> AbstractContextManager[object]:
    """A context in which traced equations are marked with the policy."""
    return jax.named_scope(_scope(policy, origin))


def under_policy(eqn: JaxprEqn, policy: jmp.Policy, origin: Origin) -> JaxprEqn:
    """The equation, marked as if this were the innermost policy around it."""
    stack = eqn.source_info.name_stack.extend(_scope(policy, origin))
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def _scope(policy: jmp.Policy, origin: Origin) -> str:
    return f"{_PREFIX}{origin.value}.{spelling(policy).translate(_TO_SCOPE)}"


def mark_path(path: str) -> AbstractContextManager[object]:
    """A context that marks equations with a module's path, but only while `audit` is tracing."""
    name = f"{_PREFIX}path.{path}"
    return jax.named_scope(name) if mode().inspecting else contextlib.nullcontext()


def as_parameters(tree: PyTree) -> PyTree:
    """Marks the floating leaves as parameters, each by an unused equation that reads it."""

    def mark(leaf: PyTree) -> PyTree:
        if isinstance(leaf, np.ndarray):  # a NumPy array would become a new constant at each use
            leaf = jnp.asarray(leaf)
        with jax.named_scope(_PARAMETER):
            lax.stop_gradient(leaf)
        return leaf

    return jax.tree.map(lambda x: mark(x) if is_float(x) else x, tree) if mode().deferred else tree


def marks_a_parameter(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "stop_gradient" and _PARAMETER in jax_internals.scope_names(eqn)


def stored(value: PyTree, dtype: DTypeLike) -> PyTree:
    """Casts state or an output to its stored dtype, and marks the cast as made by mpjax."""
    with jax.named_scope(_STORE):
        return cast(value, dtype)


def is_a_store(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "convert_element_type" and _STORE in jax_internals.scope_names(eqn)


@dataclasses.dataclass(frozen=True)
class Mode:
    """The state of the running trace, which tells a policy what to do when it is entered."""

    deferred: bool = False  # policies only mark their regions, and an enclosing trace converts them
    inspecting: bool = False  # module paths are marked too, and state changes are dropped
    trial_rules: Rules = ()  # rules that `audit` is trying out, which override the model's own
    in_untraced_island: bool = False
    precision_outside_island: str | None = None


_mode = TraceContext(Mode())


def mode() -> Mode:
    return _mode.value


def outermost() -> Region:
    """The region in which a trace begins."""
    return Region(least_precision=lax.Precision.HIGHEST if mode().in_untraced_island else None)


def inspecting(trial_rules: Rules = ()) -> AbstractContextManager[object]:
    """The context in which `audit` traces a call, perhaps with rules that it is trying out."""
    return _mode(dataclasses.replace(mode(), inspecting=True, trial_rules=trial_rules))


def on_trial(path: Path) -> jmp.Policy | None:
    """The policy that a rule which `audit` is trying out gives the module at this path, if any."""
    return choose([RuleSet(mode().trial_rules, path)], None, None)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """A context in which policies only mark their equations, for the caller to convert later."""
    outer = mode()
    with contextlib.ExitStack() as stack:
        # The precision "highest" would keep an inner half policy from converting any matmul.
        if outer.in_untraced_island:
            stack.enter_context(jax.default_matmul_precision(outer.precision_outside_island))
        stack.enter_context(_mode(Mode(True, outer.inspecting, outer.trial_rules)))
        stack.enter_context(jax_internals.transparent_higher_order_primitives())
        yield


@contextlib.contextmanager
def untraced_island() -> Iterator[None]:
    """The context for `full_precision` outside any policy, where the call is not traced."""
    if mode().in_untraced_island:
        yield
        return
    outside = jax.default_matmul_precision.value
    island = dataclasses.replace(mode(), in_untraced_island=True, precision_outside_island=outside)
    with _mode(island), jax.default_matmul_precision("highest"):
        yield
