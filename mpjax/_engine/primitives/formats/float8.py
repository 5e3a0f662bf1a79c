"""fp8: e4m3 for inputs and weights, and e5m2 for cotangents."""

import functools
import re

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from mpjax._dtypes import BFLOAT16
from mpjax._engine.devices import Device
from mpjax._engine.primitives.formats.format import Format
from mpjax._engine.primitives.half_matmul import Matmul
from mpjax._engine.primitives.scaled import Encoding

# The least harmonic mean of a weight's two sizes. The gain grows with their product, and the
# traffic of quantising with their sum.
LEAST_WIDTH = 1600
_TRITON_HEEDS_PRECISION = jax.__version_info__ >= (0, 12, 1)


class Float8(Format):
    label = "fp8"
    # e4m3 goes on to 448. But `jax.checkpoint` rounds what it saves to IEEE's range for those bits.
    operands = Encoding(jnp.dtype(jnp.float8_e4m3fn), 240.0)
    cotangents = Encoding(jnp.dtype(jnp.float8_e5m2), 57344.0)
    tile = 16  # cuBLASLt takes multiples of it, and XLA would copy anything else to pad it

    def gains(self, inputs: int, outputs: int) -> bool:
        return 2 * inputs * outputs >= LEAST_WIDTH * (inputs + outputs)

    def has_units(self, device: Device) -> bool:
        """For these two dtypes, of which most AMD GPUs have only variants."""
        if device.platform == "tpu":
            return not re.match("TPU v[2-6]", device.kind)
        return device.platform == "cuda" and device.compute_capability >= 8.9

    def transposed(self, matmul: Matmul, side: int, like: ShapedArray, *values: Array) -> Array:
        direct = functools.partial(super().transposed, matmul, side, like)
        if _TRITON_HEEDS_PRECISION:
            return direct(*values)

        # Triton sums fp8 operands in fewer bits, whatever it is asked. So it gets the same values
        # in bf16. For cuBLASLt, XLA takes these casts off again.
        def widened(*values: Array) -> Array:
            return direct(*(x.astype(BFLOAT16) for x in values))

        return lax.platform_dependent(*values, cuda=widened, default=direct)


FORMAT = Float8()
