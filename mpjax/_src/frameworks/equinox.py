"""What a model reads from an `eqx.nn.State`, and what it gives back.

What a module of a wrapped model knows of its place. Pickles name these classes.

Running the methods of Equinox modules under their policies.

Giving an Equinox module or class a policy.

Equinox has no interceptor, so every module in the tree gets a subclass that knows its policy.

Equinox, whose modules are immutable pytrees and pass their state explicitly.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import jmp
from jax.typing import DTypeLike

from mpjax._src import batchnorm
from mpjax._src.call import callables, tracing, widening
from mpjax._src.call.arguments import call_in_region, require_available
from mpjax._src.call.callables import StandIn
from mpjax._src.frameworks import interface
from mpjax._src.frameworks.interface import Adapter
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import Carried, InForce, Path, RulesLike, parse_rules, require_matched
from mpjax._src.util import subclasses
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import HALF, DType, PyTree, cast, is_float, stored_as, widen
from mpjax._src.util.subclasses import class_of
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, map_leaves, path_of, with_leaves


def is_state(value: object) -> bool:
    return issubclass(type(value), eqx.nn.State | eqx.nn.StateIndex)


class Lent:
    """The states among the arguments of one call."""

    def __init__(self, module: eqx.Module) -> None:
        self._module = module
        self._stored: dict[Hashable, PyTree] = {}

    def lend(self, state: eqx.nn.State) -> object:
        old, seen = _entries(state), {}
        for key, value in old.items():
            # Statistics are left to become fp32, since half ones would stall.
            if key in self._statistics:
                seen[key] = map_leaves(widen, value)
            elif (new := widening.read_state(value, None)) is not value:
                seen[key], self._stored[key] = new, value
        return _updated(state, seen)

    def take_back(self, state: eqx.nn.State) -> object:
        if not self._stored:
            return state
        written = _entries(state).items()
        stored = self._stored
        return _updated(
            state, {k: widening.stored_like(stored[k], x) for k, x in written if k in stored}
        )

    @functools.cached_property
    def _statistics(self) -> set[Hashable]:
        layers = jax.tree.leaves(
            self._module, lambda x: isinstance(x, eqx.nn.BatchNorm) or is_state(x)
        )
        return set(_keys([x for x in layers if isinstance(x, eqx.nn.BatchNorm)]))


def with_finite_statistics(
    method: Function, layer: eqx.Module, /, *args: object, **kwargs: object
) -> object:
    """Calls a BatchNorm. Its statistics are fp32, and take no value that is not finite."""
    keys, before = set(_keys(layer)), dict[Hashable, PyTree]()

    def widened(state: eqx.nn.State) -> object:
        before.update({k: map_leaves(widen, x) for k, x in _entries(state).items() if k in keys})
        return _updated(state, before)

    def guarded(state: eqx.nn.State) -> object:
        written = {k: x for k, x in _entries(state).items() if before.get(k, x) is not x}
        return _updated(state, _last_finite(written, before))

    args, kwargs = _map_states(widened, (args, kwargs))
    return _map_states(guarded, method(layer, *args, **kwargs))


def _map_states(fn: Function, tree: PyTree) -> PyTree:
    return map_leaves(lambda x: fn(x) if isinstance(x, eqx.nn.State) else x, tree, is_state)


def _last_finite(
    new: Mapping[Hashable, PyTree], old: Mapping[Hashable, PyTree]
) -> dict[Hashable, PyTree]:
    finite = [jnp.isfinite(x) for x in jax.tree.leaves(list(new.values())) if is_float(x)]
    # The first batch's flag stays up until every element has begun. A count goes on if any did.
    all_went = jnp.all(jnp.array([x.all() for x in finite], bool))
    any_went = jnp.any(jnp.array([x.any() for x in finite], bool)) | (not finite)

    def kept(new: jax.Array, old: jax.Array) -> jax.Array:
        if is_float(new):
            return batchnorm.last_finite(new, old)
        return jnp.where(all_went if new.dtype == bool else any_went, new, old)

    return {k: batchnorm.marked(jax.tree.map(kept, x, old[k]), old[k]) for k, x in new.items()}


def _keys(tree: PyTree) -> Iterator[Hashable]:
    return (x.marker for x in jax.tree.leaves(tree, is_state) if isinstance(x, eqx.nn.StateIndex))


def _entries(state: eqx.nn.State) -> dict[Hashable, PyTree]:
    values, keys = state.tree_flatten()
    return dict(zip(keys, values, strict=True))


def _updated(state: eqx.nn.State, new: Mapping[Hashable, PyTree]) -> eqx.nn.State:
    """Unlike `State.set`, it allows another dtype."""
    old = _entries(state)
    if all(new.get(key, value) is value for key, value in old.items()):
        return state
    return eqx.nn.State.tree_unflatten(tuple(old), [new.get(key, x) for key, x in old.items()])


ADDRESS = "_mpjax_address"


@dataclasses.dataclass(frozen=True)
class Standing:
    """The tag of its class."""

    policy: jmp.Policy  # for the compute and param dtypes
    is_inherited: bool
    carried: Carried | None
    is_root: bool  # no policy holds above it
    half: DType | None = None  # what a BatchNorm's arrays were, under `params=keep`


@dataclasses.dataclass(frozen=True)
class Address:
    """A static field. All are equal, so that like layers still stack and share jit's cache."""

    path: Path = dataclasses.field(compare=False)


def is_module(value: object) -> bool:
    return issubclass(type(value), eqx.Module)


def of(module: object) -> Standing | None:
    return subclasses.tag_of(type(module)) if is_module(module) else None


def is_whole(value: object) -> bool:
    """Whether the arrays in it are not those of the module that holds it."""
    return is_module(value) or is_state(value) or interface.is_lent(value)


def address_of(module: object) -> Address | None:
    """`None` while the module is being built."""
    return vars(module).get(ADDRESS)


def dynamic_fields(module: eqx.Module) -> dict[str, object]:
    own, fields = vars(module), dataclasses.fields(module)
    return {f.name: own[f.name] for f in fields if f.name in own and not f.metadata.get("static")}


def changed(module: eqx.Module, cls: type, attributes: dict[str, object]) -> eqx.Module:
    """A copy of that class, with those attributes. Its `__init__` does not run."""
    copy: eqx.Module = object.__new__(cls)
    vars(copy).update(vars(module) | attributes)
    return copy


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
        tag, address = of(self), address_of(self)
        if not (tag and address) or _enclosing.value.innermost == (type(self), address.path):
            return method(self, *args, **kwargs)
        inputs = as_it_stands(self), method, args, kwargs
        if regions.mode().deferred:
            return _call(*inputs)
        return tracing.converted_method(_call, inputs, tag.policy, bool(tag.carried))

    covered_method.mpjax_covers = method  # type: ignore[attr-defined]
    return covered_method


def _call(module: eqx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    tag, address, outer = of(module), address_of(module), _enclosing.value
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
        return call_in_region(run, args, kwargs, begun, Origin.MODULE, output_dtype, _is_held)


def _is_held(value: object) -> bool:
    """Parameters and state are neither inputs nor outputs."""
    return is_state(value) or of(value) is not None


def _lending(method: Function, module: eqx.Module, /, *args: object, **kwargs: object) -> object:
    """Runs it on parameters and state as the model is to see them, and returns them as stored."""
    changed: Pairs = {}
    states = Lent(module)

    def lent(value: PyTree) -> object:
        if isinstance(value, eqx.nn.State):
            return states.lend(value)
        return _map_parameters(_seen, value, changed) if of(value) else value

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
        if id(value) in originals and of(value):
            return originals[id(value)]
        return _map_parameters(stored, value, {}) if of(value) else value

    return map_leaves(returned, result, _is_opaque)


def _is_opaque(value: object) -> bool:
    return _is_held(value) or interface.is_lent(value)


def _seen(leaf: PyTree, policy: jmp.Policy) -> object:
    return regions.as_parameters(widening.of_parameter(leaf, widening.is_asked_by(policy)))


def _map_parameters(
    fn: Callable[[PyTree, jmp.Policy], object],
    module: eqx.Module,
    changed: Pairs,
    inherited: jmp.Policy | None = None,
) -> eqx.Module:
    """Each with the policy that it is stored under."""
    tag = of(module)
    own = tag.policy if tag else inherited
    policy = FLOAT32_POLICY if isinstance(module, eqx.nn.BatchNorm) else own

    def mapped(leaf: PyTree) -> object:
        if not is_whole(leaf):
            return fn(leaf, policy)
        is_submodule = is_module(leaf) and not is_state(leaf)
        return _map_parameters(fn, leaf, changed, policy) if is_submodule else leaf

    return map_leaves(mapped, module, lambda x: x is not module and is_whole(x), changed=changed)


def _batch_norm(
    method: Function, layer: eqx.nn.BatchNorm, /, *args: object, **kwargs: object
) -> object:
    tag = of(layer)
    own = [tag.half] if tag and tag.half else [x.dtype for x in (layer.weight,) if x is not None]
    inputs = map_leaves(lambda x: None if is_state(x) else x, (args, kwargs), is_state)
    guarded = functools.partial(with_finite_statistics, method, layer)
    dtype = batchnorm.result_dtype(None, inputs, own)
    return batchnorm.call_in_float32(guarded, args, kwargs, dtype, is_state)


def with_policy(module: eqx.Module | type, carried: Carried) -> object:
    if isinstance(module, type):
        return _subclass(module, Standing(carried.policy, False, carried, is_root=True))
    recast = _Recast(stores=True)
    wrapped = recast.module(module, carried, InForce())
    require_matched(carried.rules, type(module).__name__, recast.modules)
    return wrapped


class _Recast:
    """Gives each module its class and address. What has them already keeps its identity."""

    def __init__(self, *, stores: bool) -> None:
        self.modules: list[tuple[Path, type | None]] = []
        self._stores = stores  # whether parameters are cast to their policy's dtype

    def module(self, module: eqx.Module, carried: Carried | None, above: InForce) -> eqx.Module:
        here, own = above.at(type(module), carried)
        assert here.policy is not None
        require_available(here.policy)
        is_batch_norm, found_before = isinstance(module, eqx.nn.BatchNorm), len(self.modules)
        old = dynamic_fields(module)
        fields = map_leaves(_in_float32, old) if is_batch_norm and self._stores else old
        dtype = None if is_batch_norm else here.policy.param_dtype
        new = {name: self._tree(x, here.below((name,)), dtype) for name, x in fields.items()}
        cls = type(module)
        if carried or _methods(cls):  # or it is data, and keeps its class
            is_root, half = above.policy is None, _half(module, here)
            cls = _subclass(cls, Standing(here.policy, own is None, carried, is_root, half))
            address = address_of(module)
            if cls is not type(module) or not address or address.path != here.path:
                new[ADDRESS] = Address(here.path)
        # A rule on mere data could change nothing but how it is stored.
        stores_anew = above.policy is None or above.policy.param_dtype != here.policy.param_dtype
        if subclasses.tag_of(cls) or len(self.modules) > found_before or stores_anew:
            self.modules.append((here.path, type(module)))
        is_same = all(value is old.get(name, old) for name, value in new.items())
        return module if is_same else changed(module, cls, new)

    def _tree(self, tree: PyTree, here: InForce, dtype: DTypeLike | None) -> PyTree:
        found = jax.tree.leaves_with_path(tree, _is_whole)
        leaves = [self._leaf(leaf, here.below(path_of(keys)), dtype) for keys, leaf in found]
        return with_leaves(tree, leaves, _is_whole)

    def _leaf(self, leaf: PyTree, here: InForce, dtype: DTypeLike | None) -> object:
        if type(leaf) is StandIn:
            return callables.mapped(
                leaf, lambda fn, own: self._tree(fn, here._replace(policy=own), own.param_dtype)
            )
        if is_module(leaf) and _is_bound_method(leaf):
            owner = self.module(leaf.__self__, subclasses.carried_by(leaf.__self__), here)
            return getattr(owner, leaf.__func__.__name__)
        if is_module(leaf) and not is_state(leaf):
            return self.module(leaf, subclasses.carried_by(leaf), here)
        return stored_as(leaf, dtype) if self._stores and dtype is not None else leaf


def _is_whole(value: object) -> bool:
    return is_whole(value) or type(value) is StandIn


def _is_bound_method(module: eqx.Module) -> bool:
    """Equinox's are modules, and would go on calling the method that no policy covers."""
    function, owner = vars(module).get("__func__"), vars(module).get("__self__")
    method = getattr(type(owner), getattr(function, "__name__", ""), None)
    return is_module(owner) and method is not None and method is function


def _in_float32(leaf: object) -> object:
    return stored_as(leaf, jnp.float32) if getattr(leaf, "dtype", None) in HALF else leaf


def _half(module: eqx.Module, here: InForce) -> PyTree:
    if not isinstance(module, eqx.nn.BatchNorm) or widening.is_asked_by(here.policy):
        return None
    earlier = of(module)
    halves = (x.dtype for x in jax.tree.leaves(module) if getattr(x, "dtype", None) in HALF)
    return next(halves, earlier and earlier.half)


def _as_it_stands(module: eqx.Module) -> eqx.Module:
    """`tree_at` may have added or moved layers, and the rules hold for those too."""
    tag = of(module)
    if not (tag and tag.is_root):
        return module
    return _Recast(stores=False).module(module, tag.carried, InForce())


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> dict[str, Function]:
    fields = {field.name for field in dataclasses.fields(cls)}
    return dict(subclasses.model_methods(cls, fields))


def _subclass(cls: type, tag: Standing) -> type:
    return subclasses.subclass(cls, tag, _populate, mixin=_Placed)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Placed:
    _mpjax_address: Address | None = eqx.field(static=True, init=False, default=None)  # noqa: RUF009

    def __init_subclass__(cls, **kwargs: object) -> None:
        # A base may keep a register of its subclasses, or want arguments of them.
        if _Placed not in cls.__bases__:
            super().__init_subclass__(**kwargs)

    def __eq__(self, other: object) -> bool:
        # Only to the model's own code, or jit's cache could take one for the other.
        if is_running() and not of(other):
            return _unwrapped(self) == other
        return super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__()


def _unwrapped(node: PyTree) -> object:
    if not is_module(node):
        return node
    fields = map_leaves(_unwrapped, dynamic_fields(node), is_whole)
    plain = changed(node, subclasses.original(type(node)), fields)
    vars(plain).pop(ADDRESS, None)
    return plain


def _populate(cls: PyTree, base: type) -> None:
    # The pytree keeps the address, but `repr` and `dataclasses` show the model's own fields alone.
    cls.__dataclass_fields__ = {
        f.name: f for f in cls.__dataclass_fields__.values() if f.name != ADDRESS
    }
    cls.__check_init__ = _finish
    for name, method in _methods(base).items():
        if not hasattr(method, "mpjax_covers"):
            setattr(cls, name, covered(method, _as_it_stands))


def _finish(self: eqx.Module) -> None:
    """Equinox calls it once the fields of a new module are set and converted."""
    tag = of(self)
    assert tag is not None
    if tag.carried:
        wrapped = with_policy(self, tag.carried)
    else:  # `type(layer)(...)`
        wrapped = _Recast(stores=True).module(self, None, InForce(policy=tag.policy))
    vars(self).update(vars(wrapped))
    object.__setattr__(self, "__class__", type(wrapped))


class Equinox(Adapter):
    name = "an Equinox module"

    def owns(self, model: object) -> bool:
        return issubclass(class_of(model), eqx.Module)

    def with_policy(self, model: PyTree, policy: jmp.Policy, rules: RulesLike | None) -> object:
        return with_policy(model, Carried(policy, parse_rules(rules, (eqx.Module,))))

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, widens: bool
    ) -> PyTree | None:
        """As `eqx.filter_value_and_grad`, for any of the arguments."""
        positions = argnums if isinstance(argnums, Sequence) else [argnums]
        if any(map(interface.is_lent, jax.tree.leaves((args, kwargs), interface.is_lent))):
            return None  # their own framework must carry their writes
        chosen = {n: x for n, x in enumerate(args) if n in positions or n - len(args) in positions}
        parts = {
            n: _partition(x)
            for n, x in chosen.items()
            if any(map(_is_module, jax.tree.leaves(x, _is_module)))
        }
        if not parts:
            return None

        def combined(*args: object, **kwargs: object) -> object:
            whole = (eqx.combine(x, parts[n][1]) if n in parts else x for n, x in enumerate(args))
            return fn(*whole, **kwargs)

        floats = (parts[n][0] if n in parts else arg for n, arg in enumerate(args))
        return jax.value_and_grad(combined, argnums, has_aux=True, allow_int=True)(
            *floats, **kwargs
        )


def _is_module(value: object) -> bool:
    """Unlike `tags.is_module`, true of what `autocast` makes of one too."""
    return isinstance(value, eqx.Module)


def _partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """A number beside the modules is differentiated, as under `jax.grad`."""

    def wanted(node: object) -> PyTree:
        return (
            jax.tree.map(eqx.is_inexact_array, node)
            if _is_module(node)
            else eqx.is_array_like(node)
        )

    return eqx.partition(tree, jax.tree.map(wanted, tree, is_leaf=_is_module))


ADAPTERS = (Equinox(),)
