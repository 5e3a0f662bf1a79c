"""Running the methods of Equinox modules under their policies."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jmp

from mpjax import _batchnorm, _frameworks
from mpjax._boundary import call, region, widening
from mpjax._context import TraceContext
from mpjax._dtypes import HALF, PyTree, cast
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._equinox import state, tags
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Path
from mpjax._trees import Args, Function, Kwargs, Pairs, map_leaves


@dataclasses.dataclass(frozen=True)
class _Enclosing:
    policies: frozenset[jmp.Policy] = frozenset()  # that have begun and not ended
    inspected: Path = ()  # for audit, so that jit does not reuse one layer's paths for the next
    innermost: tuple[type, Path] | None = dataclasses.field(default=None, compare=False)


_enclosing = TraceContext(_Enclosing())


def is_running() -> bool:
    return bool(_enclosing.value.policies)


def covered(method: Function, as_it_stands: Callable[[eqx.Module], eqx.Module]) -> Function:
    """`method`, run under the policy of the module that it is called on."""

    @functools.wraps(method, updated=())
    def covered_method(self: eqx.Module, /, *args: object, **kwargs: object) -> object:
        tag, address = tags.of(self), tags.address_of(self)
        if not (tag and address) or _enclosing.value.innermost == (type(self), address.path):
            return method(self, *args, **kwargs)
        inputs = as_it_stands(self), method, args, kwargs
        if regions.mode().deferred:
            return _call(*inputs)
        return call.converted_method(_call, inputs, tag.policy, bool(tag.carried))

    covered_method.mpjax_covers = method  # type: ignore[attr-defined]
    return covered_method


def _call(module: eqx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    tag, address, outer = tags.of(module), tags.address_of(module), _enclosing.value
    assert tag and address
    # An inherited policy begins only in a direct call, or `full_precision(self.head)` would fail.
    begins = not tag.is_inherited or tag.policy not in outer.policies
    begun = regions.on_trial(address.path) or (tag.policy if begins else None)
    if isinstance(module, eqx.nn.BatchNorm) and method.__name__ == "__call__":
        method = functools.partial(_batch_norm, method)
    inspected = address.path if regions.mode().inspecting else ()
    inner = _Enclosing(outer.policies | {tag.policy}, inspected, (type(module), address.path))
    with _enclosing(inner), regions.mark_path("/".join(address.path)):
        if begun is None:
            return method(module, *args, **kwargs)
        output_dtype = tag.carried.policy.output_dtype if tag.carried else None
        run = functools.partial(_lending, method, module)
        return region.call_in_region(
            run, args, kwargs, begun, Origin.MODULE, output_dtype, _is_held
        )


def _is_held(value: object) -> bool:
    """Parameters and state are neither inputs nor outputs."""
    return state.is_state(value) or tags.of(value) is not None


def _lending(method: Function, module: eqx.Module, /, *args: object, **kwargs: object) -> object:
    """Runs it on parameters and state as the model is to see them, and returns them as stored."""
    changed: Pairs = {}
    states = state.Lent(module)

    def lent(value: PyTree) -> object:
        if isinstance(value, eqx.nn.State):
            return states.lend(value)
        return _map_parameters(_seen, value, changed) if tags.of(value) else value

    module, args, kwargs = map_leaves(lent, (module, args, kwargs), _is_opaque)
    result = method(module, *args, **kwargs)
    originals = {id(new): old for old, new in changed.values()}

    def stored(leaf: PyTree, policy: jmp.Policy) -> object:
        if id(leaf) in originals:
            return originals[id(leaf)]
        return cast(leaf, policy.param_dtype) if policy.param_dtype in HALF else leaf

    def returned(value: PyTree) -> object:
        if isinstance(value, eqx.nn.State):
            return states.take_back(value)
        if id(value) in originals and tags.of(value):
            return originals[id(value)]
        return _map_parameters(stored, value, {}) if tags.of(value) else value

    return map_leaves(returned, result, _is_opaque)


def _is_opaque(value: object) -> bool:
    return _is_held(value) or _frameworks.is_lent(value)


def _seen(leaf: PyTree, policy: jmp.Policy) -> object:
    return regions.as_parameters(widening.of_parameter(leaf, widening.is_asked_by(policy)))


def _map_parameters(
    fn: Callable[[PyTree, jmp.Policy], object],
    module: eqx.Module,
    changed: Pairs,
    inherited: jmp.Policy | None = None,
) -> eqx.Module:
    """Each with the policy that it is stored under."""
    tag = tags.of(module)
    own = tag.policy if tag else inherited
    policy = FLOAT32_POLICY if isinstance(module, eqx.nn.BatchNorm) else own

    def mapped(leaf: PyTree) -> object:
        if not tags.is_whole(leaf):
            return fn(leaf, policy)
        is_submodule = tags.is_module(leaf) and not state.is_state(leaf)
        return _map_parameters(fn, leaf, changed, policy) if is_submodule else leaf

    return map_leaves(
        mapped, module, lambda x: x is not module and tags.is_whole(x), changed=changed
    )


def _batch_norm(
    method: Function, layer: eqx.nn.BatchNorm, /, *args: object, **kwargs: object
) -> object:
    tag = tags.of(layer)
    own = [tag.half] if tag and tag.half else [x.dtype for x in (layer.weight,) if x is not None]
    inputs = map_leaves(lambda x: None if state.is_state(x) else x, (args, kwargs), state.is_state)
    guarded = functools.partial(state.with_finite_statistics, method, layer)
    dtype = _batchnorm.result_dtype(None, inputs, own)
    return _batchnorm.call_in_float32(guarded, args, kwargs, dtype, state.is_state)
