"""The state of `with_master_weights`, and the weights that it holds."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mpjax._dtypes import FLOAT32, PyTree, is_array, widen
from mpjax._scaling import trees
from mpjax._scaling.master import remainders
from mpjax._scaling.state import refuse_restored_dict
from mpjax._scaling.trees import Names

_WITH_OWN_WEIGHTS = optax.LookaheadState, optax.contrib.ScheduleFreeState


class MasterWeightsState(NamedTuple):
    """Checkpoints hold these fields by name, so they are a stored format."""

    remainders: optax.Params  # with an `optax.MaskedNode` for each parameter that is not half
    inner_state: optax.OptState

    def with_weights(self, weights: optax.Params) -> tuple[optax.Params, "MasterWeightsState"]:
        """Returns the parameters and the state that together hold these fp32 weights exactly."""
        held, given = trees.by_names(self.remainders), trees.by_names(weights)
        _require_all(held, given)
        parts = {
            names: remainders.split(jnp.asarray(given[names], FLOAT32), remainders.half_of(x))
            for names, x in held.items()
        }
        halves = {k: parts[k][0].astype(remainders.half_of(x)) for k, x in held.items()}
        new = trees.map_with_names(lambda names, _: parts[names][1], self.remainders)
        return _with_leaves(weights, halves), self._replace(remainders=new)


def _require_all(held: dict[Names, jax.Array], given: dict[Names, PyTree]) -> None:
    for names, remainder in held.items():
        if getattr(given.get(names), "shape", None) != remainder.shape:
            raise ValueError(
                f"The parameters have no array of shape {remainder.shape} at {'/'.join(names)!r}, "
                "as the optimizer's state has. Pass the tree that was given to tx.init."
            )


def _with_leaves(tree: PyTree, new: dict[Names, jax.Array]) -> PyTree:
    """A model may hold a parameter at several paths, of which its state has one."""
    given = trees.by_names(tree)
    shared = {id(given[names]): x for names, x in new.items()}
    return trees.map_with_names(lambda k, x: new.get(k, shared.get(id(x), x)), tree)


def map_remainders(
    fn: Callable[..., tuple[jax.Array, jax.Array]], held: PyTree, tree: PyTree, *rest: PyTree
) -> tuple[PyTree, PyTree]:
    """A new `tree` and new remainders. `fn` makes the leaves that have a remainder."""
    structure: PyTree = jax.tree.structure(held, trees.is_absent)
    pairs = [
        fn(remainder, x, *others) if is_array(remainder) and x is not None else (x, remainder)
        for remainder, x, *others in zip(
            *map(structure.flatten_up_to, (held, tree, *rest)), strict=True
        )
    ]
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(x for _, x in pairs)


def is_master(node: object) -> bool:
    return isinstance(node, MasterWeightsState)


def masters_in(state: PyTree) -> list[MasterWeightsState]:
    return trees.nodes_of(MasterWeightsState, state)


def refuse_later_changes(state: PyTree) -> None:
    """Its updates lead from one rounded weight to the next, and mean nothing once changed."""

    def is_suspect(node: object) -> bool:
        if type(node) is tuple:  # the state of a chain
            return any(any(masters_in(each)) for each in node[:-1])
        return isinstance(node, _WITH_OWN_WEIGHTS) and any(masters_in(node))

    if any(map(is_suspect, jax.tree.leaves(state, is_suspect))):
        raise ValueError(
            "Another transformation may change the updates of with_master_weights, which would "
            "spoil the weights. Wrap the whole optimizer: with_master_weights(optax.chain(...))."
        )


def remainders_in(state: PyTree) -> dict[Names, jax.Array]:
    """By the path of each parameter. `optax.partition` may give several wrappers a part each."""
    return {k: x for each in masters_in(state) for k, x in trees.by_names(each.remainders).items()}


def master_weights(state: object, params: PyTree) -> PyTree:
    """Returns the exact fp32 weights behind half parameters, in the structure of `params`.

    Args:
      state: anything that holds the state of `with_master_weights`: the optax state, a
        `TrainState` or an `nnx.Optimizer`.
      params: the parameters that belong to that state, or the NNX or Equinox model that has them.

    >>> params = jnp.ones(2, jnp.bfloat16)
    >>> state = mpjax.with_master_weights(optax.sgd(0.1)).init(params)
    >>> master_weights(state, params)
    Array([1., 1.], dtype=float32)
    """
    held = getattr(state, "opt_state", state)
    counts = [len(jax.tree.leaves(each.remainders)) for each in masters_in(held)]
    if not counts:
        refuse_restored_dict(held, "with_master_weights", "remainders")
        raise ValueError(
            f"`state` ({type(state).__name__}) holds no state of with_master_weights. Pass the "
            "state of an optimizer that it wraps, and then the parameters."
        )
    found, given = remainders_in(held), trees.by_names(params)
    if len(found) < sum(counts):
        raise ValueError("`state` holds several optimizers' master weights. Pass the state of one.")
    _require_all(found, given)
    weights = {names: remainders.join(given[names], x) for names, x in found.items()}
    return jax.tree.map(widen, _with_leaves(params, weights))
