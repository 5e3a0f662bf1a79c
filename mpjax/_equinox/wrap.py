"""Giving an Equinox module or class a policy.

Equinox has no interceptor, so every module in the tree gets a subclass that knows its policy.
"""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mpjax import _rules, _stand_in, _subclasses
from mpjax._boundary import region, widening
from mpjax._dtypes import HALF, PyTree, stored_as
from mpjax._equinox import methods, state, tags
from mpjax._equinox.tags import ADDRESS, Address, Standing
from mpjax._rules import Carried, InForce, Path
from mpjax._stand_in import StandIn
from mpjax._trees import Function, map_leaves, path_of, with_leaves


def with_policy(module: eqx.Module | type, carried: Carried) -> object:
    if isinstance(module, type):
        return _subclass(module, Standing(carried.policy, False, carried, is_root=True))
    recast = _Recast(stores=True)
    wrapped = recast.module(module, carried, InForce())
    _rules.require_matched(carried.rules, type(module).__name__, recast.modules)
    return wrapped


class _Recast:
    """Gives each module its class and address. What has them already keeps its identity."""

    def __init__(self, *, stores: bool) -> None:
        self.modules: list[tuple[Path, type | None]] = []
        self._stores = stores  # whether parameters are cast to their policy's dtype

    def module(self, module: eqx.Module, carried: Carried | None, above: InForce) -> eqx.Module:
        here, own = above.at(type(module), carried)
        assert here.policy is not None
        region.require_available(here.policy)
        is_batch_norm, found_before = isinstance(module, eqx.nn.BatchNorm), len(self.modules)
        old = tags.dynamic_fields(module)
        fields = map_leaves(_in_float32, old) if is_batch_norm and self._stores else old
        dtype = None if is_batch_norm else here.policy.param_dtype
        new = {name: self._tree(x, here.below((name,)), dtype) for name, x in fields.items()}
        cls = type(module)
        if carried or _methods(cls):  # or it is data, and keeps its class
            is_root, half = above.policy is None, _half(module, here)
            cls = _subclass(cls, Standing(here.policy, own is None, carried, is_root, half))
            address = tags.address_of(module)
            if cls is not type(module) or not address or address.path != here.path:
                new[ADDRESS] = Address(here.path)
        # A rule on mere data could change nothing but how it is stored.
        stores_anew = above.policy is None or above.policy.param_dtype != here.policy.param_dtype
        if _subclasses.tag_of(cls) or len(self.modules) > found_before or stores_anew:
            self.modules.append((here.path, type(module)))
        is_same = all(value is old.get(name, old) for name, value in new.items())
        return module if is_same else tags.changed(module, cls, new)

    def _tree(self, tree: PyTree, here: InForce, dtype: DTypeLike | None) -> PyTree:
        found = jax.tree.leaves_with_path(tree, _is_whole)
        leaves = [self._leaf(leaf, here.below(path_of(keys)), dtype) for keys, leaf in found]
        return with_leaves(tree, leaves, _is_whole)

    def _leaf(self, leaf: PyTree, here: InForce, dtype: DTypeLike | None) -> object:
        if type(leaf) is StandIn:
            return _stand_in.mapped(
                leaf, lambda fn, own: self._tree(fn, here._replace(policy=own), own.param_dtype)
            )
        if tags.is_module(leaf) and _is_bound_method(leaf):
            owner = self.module(leaf.__self__, _subclasses.carried_by(leaf.__self__), here)
            return getattr(owner, leaf.__func__.__name__)
        if tags.is_module(leaf) and not state.is_state(leaf):
            return self.module(leaf, _subclasses.carried_by(leaf), here)
        return stored_as(leaf, dtype) if self._stores and dtype is not None else leaf


def _is_whole(value: object) -> bool:
    return tags.is_whole(value) or type(value) is StandIn


def _is_bound_method(module: eqx.Module) -> bool:
    """Equinox's are modules, and would go on calling the method that no policy covers."""
    function, owner = vars(module).get("__func__"), vars(module).get("__self__")
    method = getattr(type(owner), getattr(function, "__name__", ""), None)
    return tags.is_module(owner) and method is not None and method is function


def _in_float32(leaf: object) -> object:
    return stored_as(leaf, jnp.float32) if getattr(leaf, "dtype", None) in HALF else leaf


def _half(module: eqx.Module, here: InForce) -> PyTree:
    if not isinstance(module, eqx.nn.BatchNorm) or widening.is_asked_by(here.policy):
        return None
    earlier = tags.of(module)
    halves = (x.dtype for x in jax.tree.leaves(module) if getattr(x, "dtype", None) in HALF)
    return next(halves, earlier and earlier.half)


def _as_it_stands(module: eqx.Module) -> eqx.Module:
    """`tree_at` may have added or moved layers, and the rules hold for those too."""
    tag = tags.of(module)
    if not (tag and tag.is_root):
        return module
    return _Recast(stores=False).module(module, tag.carried, InForce())


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> dict[str, Function]:
    fields = {field.name for field in dataclasses.fields(cls)}
    return dict(_subclasses.model_methods(cls, fields))


def _subclass(cls: type, tag: Standing) -> type:
    return _subclasses.subclass(cls, tag, _populate, mixin=_Placed)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class _Placed:
    _mpjax_address: Address | None = eqx.field(static=True, init=False, default=None)  # noqa: RUF009

    def __init_subclass__(cls, **kwargs: object) -> None:
        # A base may keep a register of its subclasses, or want arguments of them.
        if _Placed not in cls.__bases__:
            super().__init_subclass__(**kwargs)

    def __eq__(self, other: object) -> bool:
        # Only to the model's own code, or jit's cache could take one for the other.
        if methods.is_running() and not tags.of(other):
            return _unwrapped(self) == other
        return super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__()


def _unwrapped(node: PyTree) -> object:
    if not tags.is_module(node):
        return node
    fields = map_leaves(_unwrapped, tags.dynamic_fields(node), tags.is_whole)
    plain = tags.changed(node, _subclasses.original(type(node)), fields)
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
            setattr(cls, name, methods.covered(method, _as_it_stands))


def _finish(self: eqx.Module) -> None:
    """Equinox calls it once the fields of a new module are set and converted."""
    tag = tags.of(self)
    assert tag is not None
    if tag.carried:
        wrapped = with_policy(self, tag.carried)
    else:  # `type(layer)(...)`
        wrapped = _Recast(stores=True).module(self, None, InForce(policy=tag.policy))
    vars(self).update(vars(wrapped))
    object.__setattr__(self, "__class__", type(wrapped))
