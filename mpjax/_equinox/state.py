"""What a model reads from an `eqx.nn.State`, and what it gives back."""

import functools
from collections.abc import Hashable, Iterator, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp

from mpjax import _batchnorm
from mpjax._boundary import widening
from mpjax._dtypes import PyTree, is_float, widen
from mpjax._trees import Function, map_leaves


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
            return _batchnorm.last_finite(new, old)
        return jnp.where(all_went if new.dtype == bool else any_went, new, old)

    return {k: _batchnorm.marked(jax.tree.map(kept, x, old[k]), old[k]) for k, x in new.items()}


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
