"""The adapter for Equinox, whose modules are immutable pytrees and pass their state explicitly.

Equinox has no interceptors. So `with_policy` rebuilds the tree, giving every module a generated
subclass that knows its policy, and a static field with its path (its "address"). The methods of
that subclass mark their equations with the policy, and upcast half parameters and state on entry.

That has these limits:

- Under `jax.vmap(model)` the policy sees one example, whose activations are vectors. Those are
  never stored in half as streams or carries, unless `autocast` is also around the `vmap`.
- Properties, and special methods other than `__call__`, run outside the policy. The layers that
  they call keep theirs.
- Every method is traced, so one that saves or loads the model must be called through the original
  class.
- A rule holds in a module's own methods, and not where a parent reads its weight.
- Rules do not see the layers inside a field that holds `eqx.filter_jit(layer)`, a
  `jax.tree_util.Partial` or another framework's module. Those inherit only the compute dtype.
- `isinstance` and `==` hold in a model's code as before, but `type(layer) is cls` does not.
- Addresses compare equal, so if one jitted function takes several layers of one kind as arguments,
  `audit` counts them all under the path of the first.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import jmp
from jax.typing import DTypeLike

from mpjax._src import batchnorm, pickles
from mpjax._src.call import callables, upcasting
from mpjax._src.call.arguments import call_in_region, require_available
from mpjax._src.frameworks import common, interface, tags
from mpjax._src.frameworks.tags import Address, Tag
from mpjax._src.ir import regions
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import GivenPolicy, InForce, Path, require_matched
from mpjax._src.util import subclasses, trees
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import HALF, PyTree, cast, is_float, stored_as, upcast
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, map_leaves

_ADDRESS = "_mpjax_address"  # pickles hold this attribute
_Entries = Mapping[Hashable, PyTree]  # the entries of an `eqx.nn.State`
_running = TraceContext(common.Running())


class EquinoxAdapter(interface.Adapter):
    name = "an Equinox module"
    module_type = eqx.Module

    def with_policy(self, model: PyTree, given: GivenPolicy) -> object:
        if isinstance(model, type):
            return self.subclass(model, Tag(given.policy, False, given, is_root=True))
        rebuilder = _Rebuilder(casts=True)
        wrapped = rebuilder.module(model, given, InForce())
        require_matched(given.rules, type(model).__name__, rebuilder.modules)
        return wrapped

    def subclass(self, cls: type, tag: Tag) -> type:
        return subclasses.subclass(cls, tag, _populate, _WithAddress)

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, upcasts: bool
    ) -> PyTree | None:
        """As `eqx.filter_value_and_grad`, for any of the arguments."""
        positions = argnums if isinstance(argnums, Sequence) else [argnums]
        if any(map(interface.is_stateful, jax.tree.leaves((args, kwargs), interface.is_stateful))):
            return None  # the framework of the stateful objects must write their state back
        chosen = {n: x for n, x in enumerate(args) if n in positions or n - len(args) in positions}
        parts = {n: _partition(x) for n, x in chosen.items() if trees.find_nodes(eqx.Module, x)}
        if not parts:
            return None

        def combined(*args: object, **kwargs: object) -> object:
            whole = (eqx.combine(x, parts[n][1]) if n in parts else x for n, x in enumerate(args))
            return fn(*whole, **kwargs)

        floats = (parts[n][0] if n in parts else arg for n, arg in enumerate(args))
        transform = jax.value_and_grad(combined, argnums, has_aux=True, allow_int=True)
        return transform(*floats, **kwargs)


ADAPTER = EquinoxAdapter()


def _partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Splits a tree into the leaves to differentiate and the rest.

    A Python number outside the modules is differentiated too, as in JAX.
    """

    def wanted(node: object) -> PyTree:
        is_wanted = eqx.is_inexact_array if _acts_as_module(node) else eqx.is_array_like
        return jax.tree.map(is_wanted, node)

    return eqx.partition(tree, jax.tree.map(wanted, tree, is_leaf=_acts_as_module))


# Giving each module its class and address


class _Rebuilder:
    """Gives each module in a tree its class and address, copying only those that change."""

    def __init__(self, *, casts: bool) -> None:
        self.modules: list[tuple[Path, type | None]] = []  # the modules that a rule can act on
        self._casts = casts  # whether parameters are cast to their policy's dtype

    def module(self, module: eqx.Module, given: GivenPolicy | None, above: InForce) -> eqx.Module:
        here, is_inherited = above.enter(type(module), given)
        assert here.policy is not None
        require_available(here.policy)
        is_batch_norm, found_before = isinstance(module, eqx.nn.BatchNorm), len(self.modules)
        old = _dynamic_fields(module)
        fields = map_leaves(_in_float32, old) if is_batch_norm and self._casts else old
        dtype = None if is_batch_norm else here.policy.param_dtype
        new = {name: self._tree(x, here.below((name,)), dtype) for name, x in fields.items()}
        cls = type(module)
        if given or _methods(cls):  # a module without methods is only data, and keeps its class
            keeps_half = is_batch_norm and not upcasting.applies_to(here.policy)
            half = _half_dtype(module) if keeps_half else None
            tag = Tag(here.policy, is_inherited, given, half=half, is_root=above.policy is None)
            cls, address = ADAPTER.subclass(cls, tag), vars(module).get(_ADDRESS)
            if cls is not type(module) or not address or address.path != here.path:
                new[_ADDRESS] = Address(here.path)
        # On a module that is only data, a rule can change nothing but the storage dtype.
        stores_anew = above.policy is None or above.policy.param_dtype != here.policy.param_dtype
        if subclasses.tag_of(cls) or len(self.modules) > found_before or stores_anew:
            self.modules.append((here.path, type(module)))
        is_same = all(value is old.get(name, old) for name, value in new.items())
        return module if is_same else _copy_as(cls, module, new)

    def _tree(self, tree: PyTree, here: InForce, dtype: DTypeLike | None) -> PyTree:
        def is_leaf(node: object) -> bool:
            return _owns_its_arrays(node) or type(node) is callables.WrappedPytree

        found = trees.named_leaves(tree, is_leaf)
        leaves = [self._leaf(leaf, here.below(path), dtype) for path, leaf in found]
        return trees.with_leaves(tree, leaves, is_leaf)

    def _leaf(self, leaf: PyTree, here: InForce, dtype: DTypeLike | None) -> object:
        if type(leaf) is callables.WrappedPytree:
            return callables.map_wrapped(
                lambda fn, own: self._tree(fn, here._replace(policy=own), own.param_dtype), leaf
            )
        if _is_module(leaf) and _is_bound_method(leaf):
            return getattr(self._leaf(leaf.__self__, here, dtype), leaf.__func__.__name__)
        if _is_module(leaf) and not _is_state(leaf):
            return self.module(leaf, tags.given_policy(leaf), here)
        return stored_as(leaf, dtype) if self._casts and dtype is not None else leaf


def _is_bound_method(module: eqx.Module) -> bool:
    """Whether a module is one of Equinox's bound methods.

    Such a module must be bound again, or it would go on calling the unwrapped function.
    """
    function, owner = vars(module).get("__func__"), vars(module).get("__self__")
    method = getattr(type(owner), getattr(function, "__name__", ""), None)
    return _is_module(owner) and method is not None and method is function


def _in_float32(leaf: object) -> object:
    return stored_as(leaf, jnp.float32) if getattr(leaf, "dtype", None) in HALF else leaf


def _half_dtype(layer: eqx.Module) -> PyTree:
    """The half dtype that a BatchNorm's arrays have, or had before it was first wrapped."""
    halves = (x.dtype for x in jax.tree.leaves(layer) if getattr(x, "dtype", None) in HALF)
    return next(halves, (earlier := _tag(layer)) and earlier.half)


def _dynamic_fields(module: eqx.Module) -> dict[str, object]:
    own, fields = vars(module), dataclasses.fields(module)
    return {f.name: own[f.name] for f in fields if f.name in own and not f.metadata.get("static")}


def _copy_as(cls: type, module: eqx.Module, attributes: dict[str, object]) -> eqx.Module:
    """Copies a module as class `cls` with `attributes` replaced, without running `__init__`."""
    copy: eqx.Module = object.__new__(cls)
    vars(copy).update(vars(module) | attributes)
    return copy


# The generated classes


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _WithAddress:
    """The first base of each generated class. The address is `None` during `__init__`."""

    _mpjax_address: Address | None = eqx.field(static=True, init=False, default=None)  # noqa: RUF009

    def __init_subclass__(cls, **kwargs: object) -> None:
        # A base may keep a register of its subclasses, or want arguments of them.
        if _WithAddress not in cls.__bases__:
            super().__init_subclass__(**kwargs)

    def __eq__(self, other: object) -> bool:
        # A wrapped module equals the unwrapped one only inside the model's own code. If it did
        # elsewhere, jit's cache would confuse the two.
        if _running.value.policies and not _tag(other):
            return _unwrapped(self) == other
        return super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__()


def _unwrapped(node: PyTree) -> object:
    if not _is_module(node):
        return node
    fields = map_leaves(_unwrapped, _dynamic_fields(node), _owns_its_arrays)
    plain = _copy_as(subclasses.original(type(node)), node, fields)
    vars(plain).pop(_ADDRESS, None)
    return plain


def _populate(cls: PyTree, base: type) -> None:
    # The pytree keeps the address, but `repr` and `dataclasses` show the model's own fields alone.
    cls.__dataclass_fields__ = {n: f for n, f in cls.__dataclass_fields__.items() if n != _ADDRESS}
    cls.__check_init__ = _after_init
    common.wrap_methods(cls, _methods(base).items(), _run_method)
    pickles.make_picklable(cls)


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> dict[str, Function]:
    return dict(subclasses.model_methods(cls, {field.name for field in dataclasses.fields(cls)}))


def _after_init(self: eqx.Module) -> None:
    """Wraps a new instance of a generated class in place, once Equinox has set its fields."""
    tag = subclasses.tag_of(self)
    if tag.given:
        wrapped = ADAPTER.with_policy(self, tag.given)
    else:  # the model built a new layer itself, as in `type(layer)(...)`
        wrapped = _Rebuilder(casts=True).module(self, None, InForce(policy=tag.policy))
    vars(self).update(vars(wrapped))
    object.__setattr__(self, "__class__", type(wrapped))


# Running methods


def _run_method(module: eqx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    """Runs a wrapped method. The outermost one traces and converts the whole call."""
    tag, address = _tag(module), vars(module).get(_ADDRESS)
    if not (tag and address) or _running.value.innermost == (type(module), address.path):
        return method(module, *args, **kwargs)
    if tag.is_root:  # `tree_at` may have added or moved layers, and the rules hold for those too
        module = _Rebuilder(casts=False).module(module, tag.given, InForce())
    if regions.mode().deferred:
        return _call(module, method, args, kwargs)
    return common.convert_method(_call, module, method, args, kwargs)


def _call(module: eqx.Module, method: Function, args: Args, kwargs: Kwargs) -> object:
    if isinstance(module, eqx.nn.BatchNorm) and method.__name__ == "__call__":
        method = functools.partial(_call_batch_norm, method)
    path = vars(module)[_ADDRESS].path
    audited_path = path if regions.mode().inspecting else ()
    with common.entering_method(_running, module, path, audited_path=audited_path) as policy:
        if policy is None:
            return method(module, *args, **kwargs)
        run, dtype = functools.partial(_call_upcast, method, module), tags.output_dtype(module)
        return call_in_region(run, args, kwargs, policy, regions.Origin.MODULE, dtype, _is_held)


def _call_upcast(method: Function, owner: PyTree, /, *args: object, **kwargs: object) -> object:
    """Runs a method on parameters and state that are upcast as the policy requires.

    Modules and state in the result are cast back to their stored dtypes.
    """
    changed: Pairs = {}
    half_state: dict[Hashable, PyTree] = {}
    statistics = functools.cache(lambda: _state_keys(trees.find_nodes(eqx.nn.BatchNorm, owner)))

    def read_entry(key: Hashable, value: PyTree) -> object:
        # Running averages stay fp32, because small updates would round away in half.
        if key in statistics():
            return map_leaves(upcast, value)
        if (new := upcasting.read_state(value, None)) is not value:
            half_state[key] = value
        return new

    def read(node: PyTree) -> object:
        if isinstance(node, eqx.nn.State):
            return _updated(node, {k: read_entry(k, x) for k, x in _entries(node).items()})
        return _map_parameters(_read_parameter, node, changed) if _tag(node) else node

    module, args, kwargs = map_leaves(read, (owner, args, kwargs), _is_opaque)
    result = method(module, *args, **kwargs)
    originals = {id(new): old for old, new in changed.values()}

    def store_parameter(leaf: PyTree, policy: jmp.Policy) -> object:
        if id(leaf) in originals:
            return originals[id(leaf)]
        return cast(leaf, policy.param_dtype) if policy.param_dtype in HALF else leaf

    def store(node: PyTree) -> object:
        if isinstance(node, eqx.nn.State) and half_state:
            written = ((k, x) for k, x in _entries(node).items() if k in half_state)
            return _updated(node, {k: upcasting.stored_like(half_state[k], x) for k, x in written})
        if id(node) in originals and _tag(node):
            return originals[id(node)]
        return _map_parameters(store_parameter, node, {}) if _tag(node) else node

    return map_leaves(store, result, _is_opaque)


def _read_parameter(leaf: PyTree, policy: jmp.Policy) -> object:
    return regions.as_parameters(upcasting.read_parameter(leaf, upcasting.applies_to(policy)))


def _map_parameters(
    fn: Callable[[PyTree, jmp.Policy], object],
    module: eqx.Module,
    changed: Pairs,
    inherited: jmp.Policy | None = None,
) -> eqx.Module:
    """Applies `fn` to each parameter and the policy that it is stored under."""
    own = tag.policy if (tag := _tag(module)) else inherited
    policy = FLOAT32_POLICY if isinstance(module, eqx.nn.BatchNorm) else own

    def mapped(leaf: PyTree) -> object:
        if _is_module(leaf) and not _is_state(leaf):
            return _map_parameters(fn, leaf, changed, policy)
        return leaf if _owns_its_arrays(leaf) else fn(leaf, policy)

    return map_leaves(
        mapped, module, lambda x: x is not module and _owns_its_arrays(x), changed=changed
    )


# BatchNorm and state


def _call_batch_norm(
    method: Function, layer: eqx.nn.BatchNorm, /, *args: object, **kwargs: object
) -> object:
    """Runs a BatchNorm in fp32, on fp32 statistics that ignore non-finite updates."""
    keys, before = _state_keys(layer), dict[Hashable, PyTree]()

    def wide(state: eqx.nn.State) -> object:
        before.update({k: map_leaves(upcast, x) for k, x in _entries(state).items() if k in keys})
        return _updated(state, before)

    def guarded(state: eqx.nn.State) -> object:
        written = {k: x for k, x in _entries(state).items() if before.get(k, x) is not x}
        return _updated(state, _last_finite(written, before))

    def run(*args: object, **kwargs: object) -> object:
        args, kwargs = _map_states(wide, (args, kwargs))
        return _map_states(guarded, method(layer, *args, **kwargs))

    half = subclasses.tag_of(layer).half
    own = [half] if half else [x.dtype for x in (layer.weight,) if x is not None]
    return batchnorm.call_in_float32(run, args, kwargs, None, own, _is_state)


def _last_finite(new: _Entries, old: _Entries) -> _Entries:
    """Returns the new BatchNorm state, keeping the old statistics wherever one is not finite."""
    finite = [jnp.isfinite(x) for x in jax.tree.leaves(list(new.values())) if is_float(x)]
    # The first-batch flag is cleared only once every element has a finite value. A step counter
    # advances if any element has one.
    all_finite = jnp.all(jnp.array([x.all() for x in finite], bool))
    any_finite = jnp.any(jnp.array([x.any() for x in finite], bool)) | (not finite)

    def kept(new: jax.Array, old: jax.Array) -> jax.Array:
        if is_float(new):
            return batchnorm.last_finite(new, old)
        return jnp.where(all_finite if new.dtype == bool else any_finite, new, old)

    return {k: batchnorm.marked(jax.tree.map(kept, x, old[k]), old[k]) for k, x in new.items()}


def _state_keys(tree: PyTree) -> set[Hashable]:
    return {x.marker for x in jax.tree.leaves(tree, _is_state) if isinstance(x, eqx.nn.StateIndex)}


def _map_states(fn: Function, tree: PyTree) -> PyTree:
    return map_leaves(lambda x: fn(x) if isinstance(x, eqx.nn.State) else x, tree, _is_state)


def _entries(state: eqx.nn.State) -> _Entries:
    values, keys = state.tree_flatten()
    return dict(zip(keys, values, strict=True))


def _updated(state: eqx.nn.State, new: _Entries) -> eqx.nn.State:
    """As `State.set` for several entries, but it allows another dtype."""
    old = _entries(state)
    if all(new.get(key, value) is value for key, value in old.items()):
        return state
    return eqx.nn.State.tree_unflatten(tuple(old), [new.get(key, x) for key, x in old.items()])


# Kinds of node


def _is_module(value: object) -> bool:
    return issubclass(type(value), eqx.Module)


def _acts_as_module(value: object) -> bool:
    """Whether a value is a module or, unlike for `_is_module`, `autocast`'s wrapper of one."""
    return isinstance(value, eqx.Module)


def _tag(value: object) -> Tag | None:
    """The tag of a wrapped Equinox module, and `None` for anything else, such as its class."""
    return subclasses.tag_of(value) if _is_module(value) else None


def _is_state(value: object) -> bool:
    return issubclass(type(value), eqx.nn.State | eqx.nn.StateIndex)


def _is_held(value: object) -> bool:
    """Whether a node holds parameters or state, which are neither inputs nor outputs."""
    return _is_state(value) or _tag(value) is not None


def _is_opaque(value: object) -> bool:
    return _is_held(value) or interface.is_stateful(value)


def _owns_its_arrays(value: object) -> bool:
    """Whether a node's arrays belong to the node itself, not to the module that holds it."""
    return _is_module(value) or _is_opaque(value)
