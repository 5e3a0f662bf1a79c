"""The optax wrapper that gives an optimizer exact fp32 weights for half parameters."""

import jax
import jax.numpy as jnp
import optax

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, PyTree, is_half, widen
from mpjax._scaling import trees
from mpjax._scaling.inner import adapted
from mpjax._scaling.master import remainders
from mpjax._scaling.master.state import MasterWeightsState, map_remainders
from mpjax._scaling.state import require_state


def with_master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that half parameters lose no update.

    The state keeps what each half parameter lacks of an fp32 weight, which for bf16 is two bytes.
    `tx` sees and updates those weights, and `optax.apply_updates` then makes each parameter its
    weight, rounded. Other parameters pass through. `update` needs the parameters.

    Args:
      tx: the whole optimizer. Nothing may change the updates after this wrapper.

    >>> tx, params = with_master_weights(optax.sgd(2**-10)), jnp.ones((), jnp.bfloat16)
    >>> updates, state = tx.update(jnp.ones(()), tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params), float(mpjax.master_weights(state, params))
    (1.0, 0.9990234375)
    """
    inner = adapted(tx, "with_master_weights")

    @jax.jit  # so that the widened parameters never exist
    def init(params: optax.Params) -> MasterWeightsState:
        def remainder(leaf: jax.Array) -> PyTree:
            if not is_half(leaf):
                return optax.MaskedNode()
            return jnp.zeros_like(leaf, remainders.DTYPES[leaf.dtype])

        held, weights = jax.tree.map(remainder, params), jax.tree.map(widen, params)
        return trees.sharded_like(params, MasterWeightsState(held, inner.init(weights)))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, MasterWeightsState]:
        _check(state, params)
        weights, _ = map_remainders(
            lambda remainder, x: (remainders.join(x, remainder), remainder),
            state.remainders,
            params,
        )
        grads = jax.tree.map(widen, updates)
        updates, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        updates, held = map_remainders(_step, state.remainders, updates, weights, params)
        return updates, MasterWeightsState(held, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step(
    remainder: jax.Array, update: jax.Array, weight: jax.Array, parameter: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The update of the parameter. It is fp32, so that adding it gives a half number exactly."""
    new, remainder = remainders.split(
        (weight + update).astype(FLOAT32), remainders.half_of(remainder)
    )
    old = parameter.astype(FLOAT32)
    return jnp.where(new == old, -0.0, new - old), remainder  # infinities may stay, too


def _check(state: optax.OptState, params: optax.Params | None) -> None:
    require_state(state, MasterWeightsState, "with_master_weights")
    if params is None:
        raise ValueError(
            "with_master_weights needs the parameters: call tx.update(grads, state, params)."
        )
    held, widened = trees.by_names(state.remainders), []
    for names, leaf in trees.by_names(params).items():
        expected = remainders.half_of(held[names]) if names in held else None
        if is_half(leaf) and (expected is None or leaf.dtype != expected):
            raise TypeError(
                f"The parameter {'/'.join(names)!r} is {leaf.dtype}, but was not when the state of "
                "with_master_weights was made. Cast the parameters first, and then call tx.init."
            )
        widened += [names] if expected is not None and not is_half(leaf) else []
    if widened:
        jax_internals.warn(
            f"The parameter {'/'.join(widened[0])!r} was half when the state of "
            "with_master_weights was made, and is no longer, so it saves no memory. "
            "eqx.apply_updates and `params + updates` do that. Use optax.apply_updates."
        )
