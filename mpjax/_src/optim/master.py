"""The two wrappers that let half parameters lose no update: exact weights, and stochastic ones.

Each gives its optimizer fp32 weights, and returns the steps from one rounded weight to the next.
Those are fp32, so that `optax.apply_updates` adds them exactly.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mpjax._src.compat import jax_internals, optax_internals
from mpjax._src.optim import nesting, noise, states, weights
from mpjax._src.optim.elementwise import elementwise
from mpjax._src.optim.states import Names, Step, by_names, map_with_names
from mpjax._src.optim.weights import MasterWeightsState, StochasticWeightsState
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, DType, PyTree, is_half, upcast
from mpjax._src.util.trees import Function

_NEEDS_PARAMETERS = "This optimizer needs the parameters: call tx.update(grads, state, params)."


def with_master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer with fp32 master weights, so that small updates are not lost.

    The state stores the difference between each half-precision parameter and its master weight, in
    two bytes for bf16. `tx` updates the master weights, and `optax.apply_updates` sets each
    parameter to its rounded weight. `update` needs the parameters.

    Args:
      tx: the whole optimizer. Nothing may change the updates afterwards.

    Examples:
      >>> tx, params = with_master_weights(optax.sgd(2**-10)), jnp.ones((), jnp.bfloat16)
      >>> updates, state = tx.update(jnp.ones(()), tx.init(params), params)
      >>> params = optax.apply_updates(params, updates)
      >>> float(params), float(mpjax.master_weights(state, params))
      (1.0, 0.9990234375)
    """
    inner = nesting.in_float32(tx)

    def make(params: optax.Params) -> MasterWeightsState:
        held = states.with_placeholders(jax.tree.map(weights.no_remainder, params))
        return MasterWeightsState(held, inner.init(jax.tree.map(upcast, params)))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        _check_update(state, params)
        wide, _ = _map_remainders(lambda r, x: (weights.join(x, r), r), state.remainders, params)
        grads = jax.tree.map(nesting.upcast_gradient, updates)
        updates, inner_state = inner.update(grads, state.inner_state, wide, **extra_args)
        updates, held = _map_remainders(_apply_update, state.remainders, updates, wide, params)
        return updates, MasterWeightsState(held, inner_state)

    return optax.GradientTransformationExtraArgs(_initializer(make), update)


def with_stochastic_weights(
    tx: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that each new bf16 weight is rounded at random, without bias."""
    inner = nesting.in_float32(tx)

    def make(params: optax.Params) -> StochasticWeightsState:
        _require_bfloat16(params)
        wide = jax.tree.map(upcast, params)
        return StochasticWeightsState(jnp.zeros((), jnp.uint32), inner.init(wide))

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        states.require_state(state, StochasticWeightsState)
        _require_bfloat16(params)
        if not nesting.has_half(params):
            jax_internals.warn(
                "weights='stochastic' can have no effect, because no parameter is bfloat16. Add "
                "params=bfloat16 to the policy, and cast a checkpoint that you load. If "
                "eqx.apply_updates has made the parameters float32, use optax.apply_updates."
            )
        wide, seeds = jax.tree.map(upcast, params), noise.seeds(state.roundings, stream=0)
        updates, inner_state = inner.update(grads, state.inner_state, wide, **extra_args)
        given = by_names(params)

        def at_random(names: Names, update: Array) -> Array:
            if not is_half(old := given[names]):
                return update
            new = (upcast(old) + update).astype(FLOAT32)
            return _step_to(noise.rounded_at_random(new, old, next(seeds)), upcast(old))

        updates = map_with_names(at_random, updates)
        return updates, StochasticWeightsState(state.roundings + 1, inner_state)

    return optax.GradientTransformationExtraArgs(_initializer(make), update)


def _initializer(make: Function) -> Function:
    """Returns the `init` of a wrapper whose state is `make(params)`."""
    # It is compiled so that the fp32 parameters never exist.
    compiled = jax.jit(lambda params: states.sharded_like(params, make(params)))

    def init(params: optax.Params) -> optax.OptState:
        params = states.as_arrays(params)
        is_followed = any(after for _, after in optax_internals.places_in_running_chains())
        if is_followed and nesting.has_half(params):
            raise ValueError(nesting.LATER_CHANGES)
        return compiled(params)

    return init


def _apply_update(
    remainder: Array, update: Array, weight: Array, parameter: Array
) -> tuple[Array, Array]:
    """Returns a parameter's update and its new remainder."""
    new, half = (weight + update).astype(FLOAT32), weights.parameter_dtype(remainder)
    with jax.named_scope(nesting.EXACT_UPDATE):
        step = elementwise(_step_to_nearest, FLOAT32, new, parameter.astype(FLOAT32), half=half)
    return step, weights.remainder_of(new, half=half)


def _step_to_nearest(new: Array, old: Array, *, half: DType) -> Array:
    return _step_to(weights.rounded(new, half=half), old)


def _step_to(new: Array, old: Array) -> Array:
    # `inf - inf` would be NaN. Adding -0.0, unlike 0.0, keeps the sign of a zero.
    return jnp.where(new == old, -0.0, new - old)


def _require_bfloat16(params: optax.Params | None) -> None:
    """Refuses parameters that stochastic weights cannot serve."""
    if params is None:
        raise ValueError(_NEEDS_PARAMETERS)
    for names, leaf in by_names(params).items():
        if is_half(leaf) and leaf.dtype != BFLOAT16:
            raise ValueError(
                f"weights='stochastic' is for bfloat16, but the parameter {'/'.join(names)!r} is "
                "float16. Use params=bfloat16 in the policy, or weights='exact'."
            )


def _check_update(state: optax.OptState, params: optax.Params | None) -> None:
    """Checks the arguments of `update`, and that the parameters still have their dtypes."""
    states.require_state(state, MasterWeightsState)
    held, promoted = states.present(state.remainders), []
    if params is None and held:
        raise ValueError(_NEEDS_PARAMETERS)
    for names, leaf in by_names(params).items():
        expected = weights.parameter_dtype(held[names]) if names in held else None
        if is_half(leaf) and (expected is None or leaf.dtype != expected):
            raise TypeError(
                f"The parameter {'/'.join(names)!r} is {leaf.dtype}, but was not when the "
                "optimizer's state was made. Cast the parameters first, and then call tx.init."
            )
        promoted += [names] if expected is not None and not is_half(leaf) else []
    if promoted:
        jax_internals.warn(
            f"The parameter {'/'.join(promoted[0])!r} has been upcast from half precision since "
            "tx.init, so the master weights save no memory. eqx.apply_updates and `params + "
            "updates` do that. Use optax.apply_updates."
        )


def _map_remainders(
    fn: Callable[..., tuple[Array, Array]], remainders: PyTree, tree: PyTree, *rest: PyTree
) -> tuple[PyTree, PyTree]:
    """Maps `fn` over the leaves that have a remainder. Returns the new tree and remainders."""
    structure: PyTree = jax.tree.structure(remainders, states.is_absent)
    leaves = zip(*map(structure.flatten_up_to, (remainders, tree, *rest)), strict=True)
    pairs = [
        (x, r) if states.is_absent(r) or x is None else fn(r, x, *more) for r, x, *more in leaves
    ]
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(r for _, r in pairs)
