"""Running elementwise bit arithmetic as one operation of XLA.

The stored formats take dozens of small operations for each array, and XLA fuses operations one at a
time, in each array anew. That took most of the time to compile a step. As the body of a
`stablehlo.map` they count as one operation, and still end up in the same kernel.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir
from jax.typing import DTypeLike

from mpjax._src.compat import jax_internals
from mpjax._src.ir.define import batch_in_front, define
from mpjax._src.util.dtypes import DType
from mpjax._src.util.trees import Function


def elementwise(fn: Function, dtype: DTypeLike, *arrays: Array, **static: Hashable) -> Array:
    """Returns `fn(*arrays, **static)`, where `fn` works element by element and gives a `dtype`.

    Each array has the shape of the first, or is a scalar. XLA wants all floating ones in one dtype.
    If their shardings differ, as when a state is sharded and its parameter is not, the finest wins.
    """
    arrays = tuple(jnp.broadcast_to(x, jnp.shape(arrays[0])) for x in arrays)
    finest = max(map(jax.typeof, arrays), key=lambda x: len(jax.tree.leaves((*x.sharding.spec,))))
    alike = jax_internals.varying_alike(*(jax_internals.sharded_as(x, finest) for x in arrays))
    return elementwise_p.bind(*alike, fn=fn, dtype=jnp.dtype(dtype), static=tuple(static.items()))


def _run(_platform: str, *arrays: Array, fn: Function, dtype: DType, static: Any) -> Array:
    return fn(*arrays, **dict(static))


def _as_map(ctx: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    def tensor(x: ShapedArray) -> ir.Type:
        return ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype))

    *inputs, output = (ShapedArray((), x.dtype) for x in (*ctx.avals_in, *ctx.avals_out))
    axes = mlir.dense_int_array(range(ctx.avals_out[0].ndim))
    op = stablehlo.MapOp(tensor(ctx.avals_out[0]), operands, axes)
    body = op.regions[0].blocks.append(*map(tensor, inputs))
    with ir.InsertionPoint(body):
        lower = mlir.lower_fun(functools.partial(_run, "", **params), multiple_results=False)
        stablehlo.return_(lower(ctx.replace(avals_in=inputs, avals_out=[output]), *body.arguments))
    return op.results


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    fn = functools.partial(_run, "", **params)
    return jax.jvp(fn, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


elementwise_p = define("elementwise", _run)
ad.primitive_jvps[elementwise_p] = _jvp
batch_in_front(elementwise_p)
# Other back ends get the plain operations. A CPU stores a map's operands, and a TPU is untried.
mlir.register_lowering(elementwise_p, _as_map, platform="cuda")
