"""Running the methods of NNX modules under their policies."""

import dataclasses
import functools
from contextlib import AbstractContextManager

import jax
import jmp
from flax import nnx

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat.flax_internals import label_of
from mpjax._src.frameworks.flax.nnx_state import ObjectLoan
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import Carried, Path, RuleSet
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import DType, cast
from mpjax._src.util.trees import Args, Function, Kwargs


@dataclasses.dataclass(frozen=True)
class Resolved:
    """The tag of every module in a graph that was given a policy."""

    policy: jmp.Policy | None  # for the compute and param dtypes; `None` only under audit
    is_inherited: bool
    carried: Carried | None
    rule_sets: tuple[RuleSet, ...] = ()  # of a module that makes its submodules as it runs
    half: DType | None = None  # what a BatchNorm's variables were, under `params=keep`


class Label:
    """A module's path, for audit, and a fact for errors' notes.

    Otherwise all labels are equal, so that like modules still stack and share jit's cache.
    """

    was_half = False  # whether wrapping widened parameters; pickles may lack it

    def __init__(self, path: str, was_half: bool = False) -> None:
        self.path, self.was_half = path, was_half

    @property
    def names(self) -> Path:
        return tuple(self.path.split("/")) if self.path else ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Label):
            return False
        return not regions.mode().inspecting or self.path == other.path

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"Label({self.path!r})"


@dataclasses.dataclass(frozen=True)
class _Running:
    policies: frozenset[jmp.Policy | None] = frozenset()  # that have begun and not ended
    is_lent: bool = False  # and so are the modules that it calls
    innermost: tuple[type, str] | None = dataclasses.field(default=None, compare=False)


_running = TraceContext(_Running())


def inheriting(policy: jmp.Policy | None) -> AbstractContextManager[object]:
    """For modules that are made under a policy which has begun elsewhere."""
    return _running(_Running(frozenset([policy])))


def covered(method: Function) -> Function:
    """`method`, run under the policy of the module that it is called on."""

    @functools.wraps(method)
    def covered_method(self: nnx.Module, /, *args: object, **kwargs: object) -> object:
        if label_of(self) is None:
            return method(self, *args, **kwargs)
        inputs, policy = (self, method, args, kwargs), subclasses.tag_of(self).policy
        if regions.mode().deferred or not policy:
            if _running.value.is_lent:
                return _call(*inputs)
            return tracing.on_loan(_call, inputs, policy)
        return tracing.converted_method(
            _call, inputs, policy, bool(subclasses.tag_of(self).carried)
        )

    covered_method.mpjax_covers = method  # type: ignore[attr-defined]
    return covered_method


def _call(module: nnx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    tag, outer = subclasses.tag_of(module), _running.value
    identity = type(module), label_of(module).path
    widening.note_parameter(label_of(module).was_half)
    if outer.innermost == identity and not isinstance(module, nnx.bridge.ToNNX):
        return method(module, *args, **kwargs)
    # An inherited policy begins only in a direct call, or `full_precision(self.head)` would fail.
    begins = not tag.is_inherited or tag.policy not in outer.policies
    begun = tag.policy and (regions.on_trial(label_of(module).names) or (begins and tag.policy))
    is_lent = not isinstance(module, nnx.bridge.Module)
    bound = adapted(module, method)
    with (
        _running(_Running(outer.policies | {tag.policy}, is_lent, identity)),
        regions.mark_path(identity[1]),
    ):
        if not begun or outer.innermost == identity:
            return bound(*args, **kwargs)
        output_dtype = tag.carried and tag.carried.policy.output_dtype
        return call_in_region(bound, args, kwargs, begun, Origin.MODULE, output_dtype)


@functools.singledispatch
def adapted(module: nnx.Module, method: Function) -> Function:
    """The bound method, as it is to run under a policy. `bridges` adds a case."""
    return functools.partial(method, module)


@adapted.register
def _batch_norm(module: nnx.BatchNorm, method: Function) -> Function:
    tag = subclasses.tag_of(module)
    if method.__name__ != "__call__" or not tag.policy:
        return functools.partial(method, module)

    def run(*args: object, **kwargs: object) -> object:
        held = (v.get_raw_value() for v in vars(module).values() if isinstance(v, nnx.Variable))
        own = [tag.half] if tag.half else [x.dtype for x in held if hasattr(x, "dtype")]
        result_dtype = batchnorm.result_dtype(module.dtype, (args, kwargs), own)

        def in_float32(layer: nnx.BatchNorm) -> object:
            bound = functools.partial(_guarded, method, layer)
            return batchnorm.call_in_float32(bound, args, kwargs, result_dtype)

        return tracing.with_loans(
            in_float32, [module], [ObjectLoan(FLOAT32_POLICY, lambda *_: True)]
        )

    return run


def _guarded(method: Function, layer: nnx.BatchNorm, /, *args: object, **kwargs: object) -> object:
    statistics = [v for v in vars(layer).values() if isinstance(v, nnx.BatchStat)]
    before = [(v.get_raw_value(), v.get_value()) for v in statistics]
    dtype = vars(layer)["dtype"]
    vars(layer)["dtype"] = batchnorm.without_half(dtype)
    result = method(layer, *args, **kwargs)
    vars(layer)["dtype"] = dtype
    for variable, (raw, old) in zip(statistics, before, strict=True):
        if isinstance(raw, jax.Ref) or variable.get_raw_value() is not raw:
            stored = cast(variable.get_value(), old.dtype)
            variable.set_value(batchnorm.last_finite(stored, old))
    return result
