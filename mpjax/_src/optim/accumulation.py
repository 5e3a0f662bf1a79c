"""Gradient accumulation, as `mpjax.optimizer` does it.

The optimizer runs on every batch, and its result is dropped until the sum is complete. Those
selects fuse into its kernels. A `cond` would need its operands and its updates whole in fp32.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mpjax._src.optim import good_steps, noise, states
from mpjax._src.optim.states import Step
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, DType, PyTree, is_inexact, upcast


class AccumulationState(NamedTuple):
    """The state of `optimizer(accumulate=n)`."""

    batches: jax.Array  # how many gradients are in the sums; zero just after an update
    roundings: jax.Array  # counts all batches, to give each its own noise
    sums: optax.Updates
    inner_state: optax.OptState


class Accumulating(optax.GradientTransformationExtraArgs):
    """An optimizer whose update takes `mpjax_is_good`, and skips a bad batch itself.

    A select around it would keep the old sums in memory while a clip waits for all the new ones.
    """


def accumulating(tx: optax.GradientTransformation, count: int, dtype: DType) -> Accumulating:
    """Makes `tx` update with the mean of `count` fp32 gradients, whose sum is stored in `dtype`."""

    @jax.jit
    def zeros(params: optax.Params) -> optax.Updates:
        def like(x: Array) -> Array:
            return jnp.zeros_like(x, dtype if upcast(x).dtype == FLOAT32 else None)

        return states.sharded_like(params, jax.tree.map(like, params))

    def init(params: optax.Params) -> AccumulationState:
        counters = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.uint32)
        return AccumulationState(*counters, zeros(states.trained_part(params)), tx.init(params))

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Step:
        is_good = extra_args.pop("mpjax_is_good", True)
        states.require_state(state, AccumulationState)
        batches, seeds = state.batches + 1, noise.seeds(state.roundings, stream=1)
        is_due = is_good & (batches >= count)

        def added(old: Array, grad: Array) -> Array:
            total = upcast(old) + grad
            if old.dtype != BFLOAT16:
                return good_steps.select(is_good, total.astype(old.dtype), old)
            total = noise.rounded_at_random(total.astype(FLOAT32), old, next(seeds))
            kept = good_steps.select(is_good, total.astype(BFLOAT16), old)
            # Without the barrier, a clip's second pass over the sum makes XLA store it in fp32.
            return jax.lax.optimization_barrier(kept)

        def mean(total: Array) -> Array:
            wide = upcast(total)
            return wide / batches.astype(wide.dtype) if is_inexact(total) else total

        totals = jax.tree.map(added, state.sums, grads)
        step = tx.update(jax.tree.map(mean, totals), state.inner_state, params, **extra_args)
        updates, inner_state = good_steps.taken_if(is_due, step, state.inner_state)
        summed = jnp.where(is_due, 0, state.batches + jnp.int32(is_good))
        roundings = state.roundings + jnp.uint32(is_good)
        sums = jax.tree.map(lambda total: jnp.where(is_due, jnp.zeros_like(total), total), totals)
        return updates, AccumulationState(summed, roundings, sums, inner_state)

    return Accumulating(init, update)
