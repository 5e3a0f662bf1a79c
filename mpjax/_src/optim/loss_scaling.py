"""`with_loss_scaling`: the optax wrapper that owns the loss scale and skips bad steps."""

import functools
import numbers
import warnings
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import optax

from mpjax._src.compat import optax_internals
from mpjax._src.optim import good_steps, states
from mpjax._src.optim.accumulation import Accumulating
from mpjax._src.optim.nesting import in_float32
from mpjax._src.optim.states import LossScalingState, Step, by_names, require_state
from mpjax._src.optim.weights import keeper
from mpjax._src.util.dtypes import PyTree, is_half

# A scale and its reciprocal must both be normal fp32 numbers, or unscaling gives zeros.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**126


def with_loss_scaling(
    tx: optax.GradientTransformation,
    *,
    initial_scale: float = 2.0**15,
    dynamic: bool = True,
    growth_interval: int = 2000,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    min_scale: float = 1.0,
    max_scale: float = 2.0**24,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it keeps a loss scale, for `mpjax.grad` to read.

    `update` expects unscaled gradients. It skips a step if a gradient is not finite, or if their
    global norm exceeds `2**60`. A skipped step changes neither the parameters nor the state of
    `tx`.

    Args:
      tx: the whole optimizer, with any clipping and `optax.MultiSteps` inside it.
      initial_scale: the scale of the first step.
      dynamic: whether the scale adapts. Steps are skipped either way.
      growth_interval: the scale grows after this many applied steps in a row.
      growth_factor: multiplies the scale when it grows.
      backoff_factor: multiplies the scale after a skipped step.
      min_scale: the minimum dynamic scale. It may be below 1.
      max_scale: the maximum dynamic scale.
      axis_name: the axis or axes of `pmap` or `shard_map` whose devices must skip together.

    Examples:
      >>> tx = with_loss_scaling(optax.sgd(0.1))
      >>> state = tx.init(jnp.ones(2))
      >>> updates, state = tx.update(jnp.array([1.0, jnp.inf]), state)
      >>> bool((updates == 0).all()), float(mpjax.scaling_metrics(state).scale)
      (True, 16384.0)
    """
    inner = in_float32(tx)
    _check_scales(initial_scale, min_scale, max_scale, dynamic)
    require_count("growth_interval", growth_interval)
    _require("growth_factor", growth_factor, lambda x: 1 < x <= _LARGEST_SCALE, "a number above 1")
    _require("backoff_factor", backoff_factor, lambda x: 0 < x < 1, "a number between 0 and 1")
    axes = _axis_names(axis_name)

    def init(params: optax.Params) -> LossScalingState:
        _refuse_keys(params)
        inner_state = inner.init(params := states.as_arrays(params))
        is_kept = keeper(inner_state)
        if any(is_half(x) and not is_kept(names) for names, x in by_names(params).items()):
            warnings.warn(
                "with_loss_scaling was given half-precision parameters, which lose small updates. "
                "Use mpjax.optimizer(tx), which adds with_master_weights. Or upcast them: params = "
                "optax.tree.cast(params, jnp.float32); in NNX, use a policy with fp32 parameters. "
                "Leave frozen ones out of the optimizer.",
                stacklevel=2,
            )
        return LossScalingState(
            loss_scale=jnp.asarray(initial_scale, jnp.float32),
            steps_since_change=jnp.zeros((), jnp.int32),
            grads_finite=jnp.asarray(True),
            applied_steps=jnp.zeros((), jnp.int32),
            skipped_steps=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            skips_at_floor=jnp.zeros((), jnp.int32),
            inner_state=inner_state,
        )

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        require_state(state, LossScalingState)
        _refuse_keys(params)
        if any(before for before, _ in optax_internals.places_in_running_chains()):
            raise ValueError(states.EARLIER_STEP)
        is_good = good_steps.is_good(updates, axes, state.loss_scale)
        run = functools.partial(inner.update, updates, state.inner_state, params, **extra_args)
        if isinstance(tx, Accumulating):
            updates, inner_state = run(mpjax_is_good=is_good)
        else:
            updates, inner_state = good_steps.taken_if(is_good, run(), state.inner_state)
        return updates, advance(state, is_good)._replace(inner_state=inner_state)

    def advance(state: LossScalingState, is_good: jax.Array) -> LossScalingState:
        """Updates the scale and the counters after a good or a bad step."""
        scale = jnp.asarray(state.loss_scale)
        streak = jnp.where(is_good, optax.safe_increment(state.steps_since_change), 0)
        is_at_floor: jax.Array | bool = True
        if dynamic:
            is_at_floor = scale <= float(min_scale)
            is_due = streak >= int(growth_interval)
            grown = jnp.where(is_due, scale * float(growth_factor), scale)
            scale = jnp.where(is_good, grown, scale * float(backoff_factor))
            scale = jnp.clip(scale, float(min_scale), float(max_scale))
            streak = jnp.where(is_due, 0, streak)
        return state._replace(
            loss_scale=scale,
            steps_since_change=streak,
            grads_finite=is_good,
            applied_steps=_count(is_good, state.applied_steps),
            skipped_steps=_count(~is_good, state.skipped_steps),
            consecutive_skips=jnp.where(is_good, 0, optax.safe_increment(state.consecutive_skips)),
            skips_at_floor=jnp.where(is_good, 0, _count(is_at_floor, state.skips_at_floor)),
        )

    setattr(update, good_steps.AXES, axes)
    return optax.GradientTransformationExtraArgs(init, update)


def _check_scales(initial_scale: float, min_scale: float, max_scale: float, dynamic: bool) -> None:
    wanted = "a positive number from 2**-126 to 2**126"
    scales = {"initial_scale": initial_scale, "min_scale": min_scale, "max_scale": max_scale}
    for name, value in scales.items():
        _require(name, value, lambda x: _SMALLEST_SCALE <= x <= _LARGEST_SCALE, wanted)
    if dynamic not in (True, False):
        raise ValueError(f"dynamic must be True or False, not {dynamic!r}.")
    if min_scale > max_scale:
        raise ValueError(f"min_scale={min_scale} is above max_scale={max_scale}: lower it.")
    if dynamic and not min_scale <= initial_scale <= max_scale:
        raise ValueError(
            f"initial_scale={initial_scale} must lie between min_scale={min_scale} "
            f"and max_scale={max_scale}: change it or them."
        )


def _require(name: str, value: float, is_valid: Callable[[float], bool], wanted: str) -> None:
    """Raises an error that names the setting, unless it is a valid number."""
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_number or not is_valid(float(value)):
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def require_count(name: str, value: float) -> None:
    wanted = "a whole number of steps, 1 or more"
    _require(name, value, lambda n: 1 <= n < 2**31 and n == int(n), wanted)


def _refuse_keys(params: optax.Params) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is a PRNG key, which optax cannot update. "
                "Keep it outside the parameters; in NNX, give the optimizer wrt=nnx.Param."
            )


def _count(happened: jax.Array | bool, count: jax.Array) -> jax.Array:
    """Adds one to a counter if something happened."""
    return jnp.where(happened, optax.safe_increment(count), count)


def _axis_names(axis_name: object) -> tuple[Hashable, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not all(isinstance(name, Hashable) for name in names):
        raise ValueError(f"axis_name must be an axis name or a tuple of them, not {axis_name!r}.")
    return () if axis_name is None else names
