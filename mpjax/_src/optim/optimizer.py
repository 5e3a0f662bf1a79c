"""`optimizer`: all the wrappers in one call, nested in the right order."""

from typing import Any, Literal

import optax

from mpjax._src.optim.accumulation import accumulating
from mpjax._src.optim.compact import with_compact_state
from mpjax._src.optim.loss_scaling import require_count, with_loss_scaling
from mpjax._src.optim.master import with_master_weights, with_stochastic_weights
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32

_WEIGHTS = {"exact": with_master_weights, "stochastic": with_stochastic_weights}
_SUMS = {"float32": FLOAT32, "int8": BFLOAT16}  # the accumulator's dtype, for each kind of moments


def optimizer(
    tx: optax.GradientTransformation,
    *,
    weights: Literal["exact", "stochastic"] = "exact",
    moments: Literal["float32", "int8"] = "float32",
    accumulate: int = 1,
    **loss_scaling: Any,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax optimizer with loss scaling, skipped steps and master weights.

    `tx` sees fp32 gradients and weights. `update` needs the parameters if any is in half precision.
    To continue a plain fp32 run, see `LossScalingState.with_weights`.

    Args:
      tx: the whole optimizer, with any clipping inside it.
      weights: `"exact"` keeps fp32 master weights for half-precision parameters. `"stochastic"`
        keeps none, and rounds each new bf16 weight at random, without bias.
      moments: `"int8"` stores the large moments in 8 bits, as `with_compact_state` does.
      accumulate: `tx` gets the mean gradient of this many batches, not counting skipped ones. The
        sum is fp32, or stochastically rounded bf16 with `moments="int8"`.
      **loss_scaling: the settings of `with_loss_scaling`.

    Examples:
      >>> tx, params = optimizer(optax.sgd(1.0), accumulate=2), jnp.zeros(())
      >>> state = tx.init(params)
      >>> for grad in (1.0, jnp.nan, 3.0):
      ...     updates, state = tx.update(jnp.float32(grad), state, params)
      >>> float(updates)
      -2.0
    """
    for name, value, choices in (("weights", weights, _WEIGHTS), ("moments", moments, _SUMS)):
        if not (isinstance(value, str) and value in choices):
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    valid = ["weights", "moments", "accumulate", *(with_loss_scaling.__kwdefaults__ or ())]
    if name := min(loss_scaling.keys() - valid, default=""):
        raise TypeError(f"mpjax.optimizer has no setting {name!r}. It takes {', '.join(valid)}.")
    require_count("accumulate", accumulate)
    inner = _WEIGHTS[weights](with_compact_state(tx) if moments == "int8" else tx)
    if accumulate > 1:
        inner = accumulating(inner, int(accumulate), _SUMS[moments])
    return with_loss_scaling(inner, **loss_scaling)
