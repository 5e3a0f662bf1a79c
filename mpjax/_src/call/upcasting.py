"""Decides which half parameters, inputs and state are upcast to fp32.

In the first attempt, a model gets its parameters and inputs upcast, and its half state as stored.
That can fail: a half key-value cache refuses fp32 keys, and an upcast cache refuses keys that the
model casts to half. So a trace that fails is tried again with the state upcast, and then with the
inputs as stored. The attempts depend on which half arrays the model met, never on the error's text.
If all fail, a last trace (the "probe") also leaves the parameters as stored, to tell whether
`params=keep` is worth suggesting.

There are at most twelve attempts, and a call that meets no half array is traced once. Inputs stay
half first under the outermost policy, then under inner half policies, then under inner fp32 ones,
and that warns. A module's parameters and the inputs of `full_precision` and BatchNorm are still
upcast. Upcast state reads as `float32`, and is rounded only when it is stored.

Only the arguments and modules are put back between attempts, so a `print`, or a write to a global
or a closure, happens in each. `not_repeatable` names the inputs that rule out a second attempt.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import jmp

from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir import regions
from mpjax._src.rewrite.editor import Context
from mpjax._src.util.context import TraceContext, setting
from mpjax._src.util.dtypes import HALF, DType, PyTree, cast, is_float, is_half, upcast
from mpjax._src.util.objects import Contents, contents, reachable
from mpjax._src.util.trees import IsLeaf, is_tree_node, map_leaves, with_leaves

T = TypeVar("T")
_CANNOT_REPEAT = (
    "This error may be about dtypes. mpjax would retry the call with its half-precision arrays in "
    "other dtypes, but it cannot rewind the {}."
)
_KEEP = (
    "If this code works without a policy, it may need its parameters or inputs in half precision, "
    "and this policy upcasts them to float32. To leave them as they are, use the policy "
    "'params=keep,compute=bfloat16', or 'params=keep,compute=float16'."
)
_UPCAST_PART = (
    "If this code works without a policy, a layer with another policy or under full_precision may "
    "return float32 where the model expects half precision. Give the whole model 'mixed_bfloat16' "
    "or 'mixed_float16' with the same rules, or cast those results."
)
_LEFT_IN_HALF = (
    "mpjax runs this call with its half-precision inputs as they are, because it raised {} with "
    "them in float32. Arithmetic on them may stay in half precision, as it does without a policy. "
    "If you intend that, add params=keep to the policy."
)
_HIDDEN = "params=keep fails with a jit or loop between mpjax.grad and the model. Move it outside."
# Errors that no choice of dtypes would fix.
_HOPELESS = (jax.errors.JAXTypeError, jax.errors.JaxRuntimeError, FloatingPointError, MemoryError)


class _UpcastState(enum.Enum):
    """Which half state is upcast."""

    NONE = enum.auto()
    ALL = enum.auto()
    # All half state, except under `params=keep` or in a module with a half `dtype`, which will cast
    # its own keys to half.
    WHERE_KEYS_ARE_FLOAT32 = enum.auto()


class _Inputs(enum.IntEnum):
    """Which policies leave their half inputs as stored. Each level includes the earlier ones."""

    NONE = enum.auto()
    OUTERMOST = enum.auto()
    INNER_HALF = enum.auto()
    INNER_FLOAT32 = enum.auto()


class _Attempt(NamedTuple):
    """One way of choosing the dtypes for a trace."""

    inputs: _Inputs
    state: _UpcastState
    is_probe: bool = False  # a probe upcasts no parameter, and is only traced, never run


@dataclasses.dataclass
class _Findings:
    """What the attempts at one call have come across."""

    state: bool = False  # whether the model has half state
    inputs: set[_Inputs] = dataclasses.field(default_factory=set)
    keep: bool = False  # whether a policy has `params=keep`
    # What the latest attempt has upcast.
    was_upcast: bool = False
    upcast_for_float32: bool = False

    def may_help(self, attempt: _Attempt) -> bool:
        """Whether an attempt would differ from the earlier ones, given the half arrays found."""
        has_inputs = attempt.inputs is _Inputs.NONE or attempt.inputs in self.inputs
        return has_inputs and (attempt.state is _UpcastState.NONE or self.state)

    def advice(self) -> list[str]:
        if self.keep:
            return [_UPCAST_PART] if self.was_upcast or self.upcast_for_float32 else []
        return [_KEEP] if self.was_upcast else []


class _ProbePassed(Exception):
    """Raised to end the probe when the model has traced with nothing upcast."""


class HiddenFromKeep(TypeError):
    """Raised if `params=keep` cannot see which arrays `mpjax.grad` upcast.

    `mpjax.grad` catches this error and differentiates in another way.
    """


class Upcast(NamedTuple):
    """A half parameter that `mpjax.grad` differentiates."""

    value: jax.Array
    stored: DType
    rounded_by: set[object] | None  # the calls that round its gradient; `None` if it stays fp32


_ATTEMPTS = list(itertools.starmap(_Attempt, itertools.product(_Inputs, _UpcastState)))
_PROBE = _Attempt(max(_Inputs), _UpcastState.NONE, is_probe=True)
_is_on = TraceContext[bool | None](None)
_attempt = TraceContext[_Attempt | None](None)
_findings = contextvars.ContextVar[_Findings]("findings")
_upcast_by_grad = contextvars.ContextVar[dict[int, Upcast]]("upcast_by_grad")


def applies_to(policy: jmp.Policy | None) -> bool:
    """Whether a policy upcasts arrays and rounds stored values. `params=keep` does neither."""
    return policy is not None and policy.param_dtype is not None


def is_on() -> bool | None:
    """Whether the innermost running policy upcasts; `None` if there is none."""
    return _is_on.value


def under(policy: jmp.Policy) -> AbstractContextManager[object]:
    """Returns a context in which this is the innermost running policy."""
    _findings.get(_Findings()).keep |= not applies_to(policy)
    return _is_on(applies_to(policy))


# Reading and writing a model's arrays


def input_reader(policy: jmp.Policy, origin: regions.Origin) -> Callable[[PyTree], PyTree]:
    """Returns a function that casts an input for the model. Call it before the policy begins."""
    if not applies_to(policy):
        return functools.partial(read_parameter, upcasts=False)
    findings, attempt = _findings.get(_Findings()), _attempt.value or _ATTEMPTS[0]
    inner = _Inputs.INNER_HALF if policy.compute_dtype in HALF else _Inputs.INNER_FLOAT32
    rank = _Inputs.OUTERMOST if is_on() is None else inner

    def read_input(leaf: object) -> object:
        if is_half(leaf) and origin in (regions.Origin.ISLAND, regions.Origin.BATCHNORM):
            findings.upcast_for_float32 = True
        elif is_half(leaf):
            findings.inputs.add(rank)
            if rank <= attempt.inputs:
                return leaf
            findings.was_upcast = True
        return cast(leaf, jnp.float64) if policy.compute_dtype is jnp.float64 else upcast(leaf)

    return read_input


def note_parameter(was_upcast: bool) -> None:
    """Records that a half parameter was upcast, so that an error can suggest `params=keep`."""
    _findings.get(_Findings()).was_upcast |= was_upcast


def read_parameter(leaf: object, upcasts: bool) -> PyTree:
    """Returns a parameter as the model is to see it: upcast, or else as it is stored."""
    if upcasts and _attempt.value != _PROBE:
        note_parameter(is_half(leaf))
        return upcast(leaf)
    known = _upcast_by_grad.get({}).get(id(leaf))
    return leaf if known is None else cast(leaf, known.stored)


def read_state_array(leaf: object, upcasts: bool, owner: object) -> PyTree:
    """Returns an array of a module's state as the model is to see it in this attempt."""
    if not is_half(leaf):
        return leaf
    _findings.get(_Findings()).state = True
    state = (_attempt.value or _ATTEMPTS[0]).state
    if state is _UpcastState.WHERE_KEYS_ARE_FLOAT32:
        return upcast(leaf) if upcasts and not _has_half_dtype(owner) else leaf
    return upcast(leaf) if state is _UpcastState.ALL else leaf


def read_parameters(tree: PyTree) -> PyTree:
    """Returns parameters as the running policy is to see them, marked as parameters."""
    upcasts = is_on() is not False
    return map_leaves(lambda leaf: regions.as_parameters(read_parameter(leaf, upcasts)), tree)


def read_state(tree: PyTree, owner: object) -> PyTree:
    """Returns a tree of a module's state as the running policy is to see it."""
    return map_leaves(lambda leaf: read_state_array(leaf, bool(is_on()), owner), tree)


def written_state(old: PyTree, new: PyTree, owner: object) -> PyTree:
    """Returns the value to store when a module writes `new` over its state `old`."""
    halves = [leaf for leaf in jax.tree.leaves(old) if is_half(leaf)]
    was_upcast = halves and (is_on() or not is_half(read_state(halves[0], owner)))
    return stored_like(old, new) if was_upcast else new


def _has_half_dtype(module: object) -> bool:
    dtype = getattr(module, "__dict__", {}).get("dtype")
    return str(getattr(dtype, "__name__", dtype)) in ("bfloat16", "float16")


def stored_like(old: PyTree, new: PyTree, is_leaf: IsLeaf = None) -> object:
    """Casts new state to the dtypes of the old state, except for leaves that only moved."""
    if len({jax.tree.structure(tree, is_leaf) for tree in (old, new)}) > 1:
        return new
    own = set(map(id, jax.tree.leaves(old, is_leaf)))

    def store(before: PyTree, after: PyTree) -> object:
        casts = is_float(before) and id(after) not in own
        return regions.stored(after, before.dtype) if casts else after

    stored = map(store, jax.tree.leaves(old, is_leaf), jax.tree.leaves(new, is_leaf))
    return with_leaves(new, list(stored), is_leaf)


# Parameters that `mpjax.grad` has upcast


def undo_grad(tree: PyTree) -> PyTree:
    """Casts the parameters that `mpjax.grad` upcast back to half, for `params=keep`.

    This must happen before a scan slices them, after which they cannot be recognised.
    """
    return map_leaves(functools.partial(read_parameter, upcasts=False), tree)


def done_by_grad(leaves: list[Upcast]) -> AbstractContextManager[object]:
    """Returns a context that records the arrays upcast by `mpjax.grad`, for `params=keep`."""
    return setting(_upcast_by_grad, {**_upcast_by_grad.get({}), **{id(x[0]): x for x in leaves}})


def require_visible(policy: jmp.Policy | None) -> None:
    """Raises if a `jit` or a loop hides from `params=keep` what `mpjax.grad` has upcast."""
    trace, wide = jax_internals.current_trace(), _upcast_by_grad.get({}).values()
    traced = [x.value for x in wide if isinstance(x.value, jax.core.Tracer)]
    is_visible = not traced or any(jax_internals.belongs_to(x, trace) for x in traced)
    if policy and not (is_visible or applies_to(policy)):
        raise HiddenFromKeep(_HIDDEN)


def upcast_by_grad() -> dict[int, set[object] | None]:
    """Returns `rounded_by` for each parameter that `mpjax.grad` has upcast, by its id."""
    return {key: each.rounded_by for key, each in _upcast_by_grad.get({}).items()}


# Retrying a trace


def retrying_dtypes(
    trace: Callable[[], T],
    inputs: object = (),
    *,
    is_traced: Callable[[], bool] = lambda: False,
    runs: bool = False,
) -> T:
    """Returns `trace()`, retried with half arrays in other dtypes, or raises its first error.

    Args:
      trace: must leave no mark on its inputs when it fails.
      inputs: the user's function or module, and its arguments.
      is_traced: whether the latest attempt got past the model's code, and so may have had effects.
      runs: whether the model's effects happen while its Python code runs, as in an eager call.
    """
    if regions.mode().deferred and _attempt.value is not None:
        return trace()
    findings, errors = _Findings(), list[Exception]()
    for attempt in filter(findings.may_help, _ATTEMPTS):
        if errors and not may_repeat(errors[0], inputs, runs=runs):
            break
        findings.was_upcast = findings.upcast_for_float32 = False
        try:
            with setting(_findings, findings), _attempt(attempt):
                result = trace()
        except Exception as error:
            if is_traced() or (isinstance(error, _HOPELESS) and not errors):
                raise
            errors.append(error)
            continue
        if attempt.inputs is not _Inputs.NONE:
            jax_internals.warn(_LEFT_IN_HALF.format(type(errors[0]).__name__))
        return result
    advice = findings.advice()
    if advice == [_KEEP] and not runs and may_repeat(errors[0], inputs, runs=runs):
        advice = [] if _fails_alike_as_stored(trace, errors[0]) else advice
    _add_notes(errors[0], advice)
    raise errors[0]


def _fails_alike_as_stored(trace: Callable[[], object], error: Exception) -> bool:
    """Whether the same error arises with nothing upcast, so that `params=keep` would not help."""
    findings = _Findings()
    try:
        with setting(_findings, findings), _attempt(_PROBE):
            trace()
    except Exception as again:
        return not findings.was_upcast and _raised_at(again) == _raised_at(error)
    return False


def _raised_at(error: Exception) -> tuple[object, ...]:
    """The type of an error, and the line that raised it."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), frames[-1:]


def end_probe() -> None:
    """Stops the probe once it has got past the model's code, so that it is never run."""
    if _attempt.value == _PROBE:
        raise _ProbePassed


def may_repeat(error: Exception, inputs: object, *, runs: bool) -> bool:
    """Whether to retry a failed call. If the inputs prevent a retry, the error gets a note."""
    if isinstance(error, _HOPELESS):
        return False
    if obstacle := not_repeatable(inputs, runs=runs):
        _add_notes(error, [_CANNOT_REPEAT.format(obstacle)])
    return obstacle is None


def not_repeatable(inputs: object, *, runs: bool = True) -> str | None:
    """Names an input that a failed call may have consumed or changed, or returns `None`."""
    if any(isinstance(value, Iterator) for value, _ in reachable(inputs, _argument_contents)):
        return "iterator among its arguments"
    if runs and any(isinstance(value, jax.Ref) for value, _ in reachable(inputs)):
        return "Ref that it may have written"
    return None


def copy_advice(source: Exception, target: Exception) -> None:
    """Copies the notes with advice about dtypes from one error to another."""
    _add_notes(target, [x for x in getattr(source, "__notes__", ()) if x in (_KEEP, _UPCAST_PART)])


def _add_notes(error: Exception, notes: list[str]) -> None:
    for note in notes:
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _argument_contents(value: object) -> Contents:
    is_open = is_tree_node(value) or interface.is_stateful(value)
    return contents(value) if is_open else {}


def resuming(context: Context) -> Context:
    """Adds the current attempt to a context, for derivative rules that JAX traces later."""
    attempt, findings = _attempt.value, _findings.get(_Findings())

    @contextlib.contextmanager
    def resume() -> Iterator[None]:
        try:
            with _attempt(attempt), context():
                yield
        except Exception as error:
            if _findings.get(None) is not findings:  # the call is over, and cannot be tried again
                _add_notes(error, findings.advice())
            raise

    return resume
