"""The fp32 weights behind half parameters: how they are stored, and how they are read.

An fp32 weight is stored as its half parameter and a remainder. That is exact unless the parameter
overflows, or a bf16 one rounds to zero. docs/formats.md gives the format, which checkpoints depend
on.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpjax._src.optim import states
from mpjax._src.optim.elementwise import elementwise
from mpjax._src.optim.states import Names, by_names, map_with_names
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, PyTree, is_half, upcast
from mpjax._src.util.trees import find_nodes

# The remainder's dtype for each parameter dtype. fp16 needs an fp32 remainder, because it lacks
# fp32's range as well as its precision.
_REMAINDERS = {BFLOAT16: jnp.dtype(jnp.int16), FLOAT16: FLOAT32}
_SMALLEST_FLOAT16 = jnp.finfo(FLOAT16).smallest_subnormal.item()


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`."""

    remainders: optax.Params  # with a placeholder for each parameter that is not half
    inner_state: optax.OptState

    def with_weights(self, weights: PyTree, inner_state: PyTree = None) -> tuple[PyTree, Self]:
        """As `LossScalingState.with_weights`."""
        return states.with_weights(self, weights, inner_state)

    def holding(self, weights: optax.Params) -> tuple[optax.Params, Self]:
        """Returns the parameters and the state that together hold these fp32 weights exactly."""
        held, given = states.present(self.remainders), by_names(weights)
        _require_parameters(held, given)
        wide = {k: (jnp.asarray(given[k], FLOAT32), parameter_dtype(x)) for k, x in held.items()}
        halves = {k: rounded(x, half=half).astype(half) for k, (x, half) in wide.items()}
        rests = {k: remainder_of(x, half=half) for k, (x, half) in wide.items()}
        new = map_with_names(rests.get, self.remainders)
        return _with_leaves(weights, halves), self._replace(remainders=new)


class StochasticWeightsState(NamedTuple):
    """The state of `optimizer(weights="stochastic")`."""

    roundings: jax.Array  # counts the steps, to give each its own noise
    inner_state: optax.OptState


WEIGHT_STATES = MasterWeightsState, StochasticWeightsState


def master_weights(state: object, params: PyTree) -> PyTree:
    """Returns the fp32 master weights, in the structure of `params`.

    With stochastic weights, those are the parameters, upcast.

    Args:
      state: the state of `optimizer` or `with_master_weights`, or a `TrainState` or `nnx.Optimizer`
        that holds it.
      params: the parameters, or the NNX or Equinox model that has them.

    Examples:
      >>> params = jnp.ones(2, jnp.bfloat16)
      >>> state = mpjax.with_master_weights(optax.sgd(0.1)).init(params)
      >>> master_weights(state, params)
      Array([1., 1.], dtype=float32)
    """
    held = getattr(state, "opt_state", state)
    if not find_nodes(WEIGHT_STATES, held):
        states.refuse_restored_dict(held)
        raise ValueError(
            f"`state` ({type(state).__name__}) holds no state of with_master_weights or "
            f"mpjax.optimizer. Pass that state first, and then the parameters. {states.RESUME}"
        )
    found, given = dict(listed := _remainders_in(held)), by_names(params)
    if len(found) < len(listed):
        raise ValueError("`state` holds several optimizers' master weights. Pass the state of one.")
    _require_parameters(found, given)
    weights = {names: join(given[names], x) for names, x in found.items()}
    return jax.tree.map(upcast, _with_leaves(params, weights))


def _remainders_in(state: PyTree) -> list[tuple[Names, Array]]:
    """Returns each parameter's path and remainder, from every `with_master_weights` in a state.

    There may be several, since `optax.partition` can give each a part of the parameters.
    """
    masters = find_nodes(MasterWeightsState, state)
    return [item for each in masters for item in states.present(each.remainders).items()]


def keeper(state: PyTree) -> Callable[[Names], bool]:
    """Returns a test of whether `state` keeps the small updates of a half parameter."""
    if find_nodes(StochasticWeightsState, state):
        return lambda _: True
    return dict(_remainders_in(state)).__contains__


def no_remainder(leaf: Array) -> PyTree:
    """A parameter's first remainder: zeros, or a placeholder if it is not half."""
    return jnp.zeros_like(leaf, _REMAINDERS[leaf.dtype]) if is_half(leaf) else optax.MaskedNode()


def parameter_dtype(remainder: Array) -> DType:
    """The half dtype of the parameter that a remainder belongs to."""
    return next(half for half, dtype in _REMAINDERS.items() if dtype == remainder.dtype)


def rounded(weight: Array, *, half: DType) -> Array:
    """Rounds an fp32 weight to the nearest half value, but keeps it fp32.

    This avoids casts, because XLA may remove a downcast that is followed by an upcast.
    """
    if half == FLOAT16:
        subnormal = jnp.round(weight / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
        is_normal = abs(weight) >= jnp.finfo(FLOAT16).tiny.item()
        return jnp.where(is_normal, lax.reduce_precision(weight, 5, 10), subnormal)
    # Ties round away from zero. With ties to even, an even bf16 value would stand for 65,537
    # weights, one more than an int16 remainder can tell apart.
    nearest = (weight.view(jnp.int32) + 0x8000) & ~0xFFFF
    return lax.select(jnp.isfinite(weight), nearest.view(FLOAT32), weight)


def remainder_of(weight: Array, *, half: DType) -> Array:
    """What `rounded` leaves out of a weight."""
    if half == FLOAT16:
        nearest = rounded(weight, half=half)
        return jnp.where(jnp.isfinite(nearest), weight - nearest, 0)
    return weight.view(jnp.int32).astype(jnp.int16)


def join(parameter: Array, remainder: Array) -> Array:
    """The fp32 weight. A bf16 parameter that was set to zero, inf or NaN ignores its remainder."""
    return elementwise(_join, FLOAT32, jnp.asarray(parameter).astype(FLOAT32), remainder)


def _join(wide: Array, remainder: Array) -> Array:
    if remainder.dtype == FLOAT32:
        return wide + remainder  # an fp16 zero may be a weight that has underflowed
    weight = (wide.view(jnp.int32) + remainder.astype(jnp.int32)).view(FLOAT32)
    return jnp.where((wide != 0) & jnp.isfinite(wide), weight, wide)


def _require_parameters(held: dict[Names, Array], given: dict[Names, PyTree]) -> None:
    """Raises an error unless each remainder has a parameter of its shape."""
    for names, remainder in held.items():
        if getattr(given.get(names), "shape", None) != remainder.shape:
            raise ValueError(
                f"The parameters have no array of shape {remainder.shape} at {'/'.join(names)!r}, "
                "as the optimizer's state has. Pass the tree that was given to tx.init."
            )


def _with_leaves(tree: PyTree, new: dict[Names, Array]) -> PyTree:
    """Replaces leaves by path. A tied parameter is replaced at its other paths too."""
    given = by_names(tree)
    shared = {id(given[names]): x for names, x in new.items()}
    return map_with_names(lambda k, x: new.get(k, shared.get(id(x), x)), tree)
