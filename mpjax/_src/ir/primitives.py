"""Small primitives that several passes emit.

- `with_tangent_p` returns one value with the derivative of another.
- `computed_as` computes values in one way, and differentiates them in another.
- `scale_p` multiplies by a constant. Unlike `mul`, it needs no literal typed for the mesh.
- `relu_p` is `jax.nn.relu`. Its only residual is its result, which is often saved anyway.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching, mlir, partial_eval

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AxisData, batched_in_front
from mpjax._src.ir.define import Dims, batch_in_front, batch_with, declare, define, to


def _with_tangent_batch(
    axis: AxisData, args: Sequence[Array], dims: Dims
) -> tuple[Array, int | None]:
    if dims[0] is None:  # then the lanes of the second are all equal
        return with_tangent_p.bind(args[0], args[1].mean(dims[1])), None
    return with_tangent_p.bind(*map(functools.partial(batched_in_front, axis), args, dims)), 0


# (a value, the same again, as in fp32) -> the first, with the derivative of the second
with_tangent_p = define("with_tangent", lambda _, value, __: value)
ad.defjvp(with_tangent_p, None, lambda tangent, value, _: to(tangent, value.dtype))
ad.primitive_transposes[with_tangent_p] = lambda cotangent, _, wide: [
    None,
    to(ad.instantiate_zeros(cotangent), wide.aval.dtype),
]
batch_with(with_tangent_p, _with_tangent_batch)


def computed_as(
    fn: Callable[..., Sequence[Array]], values: Sequence[Array], *args: Array
) -> list[Array]:
    """Returns `fn(*args)`, which must equal `values`, with the derivatives of `values`.

    Nothing reads `values` themselves, so XLA drops the steps that compute them.
    """
    return computed_as_p.bind(*values, *args, fn=fn, count=len(values))


def _computed_as_impl(
    *operands: Array, fn: Callable[..., Sequence[Array]], count: int
) -> Sequence[Array]:
    return fn(*operands[count:])


def _computed_as_transpose(cts: Sequence[Any], *operands: Any, fn: object, count: int) -> list[Any]:
    return [g if ad.is_undefined_primal(x) else None for g, x in zip_longest(cts, operands)]


def _computed_as_dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops unused results. JAX 0.10 may fail to transpose a scan that keeps one."""
    eqn = rest[-1]
    needed = [*used, *[any(used)] * (len(eqn.invars) - len(used))]
    invars, outvars = list(compress(eqn.invars, needed)), list(compress(eqn.outvars, used))
    params = {"fn": lambda *x: list(compress(eqn.params["fn"](*x), used)), "count": sum(used)}
    return needed, eqn.replace(invars=invars, outvars=outvars, params=params) if outvars else None


def _computed_as_batch(
    axis: AxisData, operands: Sequence[Array], dims: Dims, *, fn: Any, count: int
) -> tuple[list[Array], list[int]]:
    values = map(functools.partial(jax_internals.batched_in_front, axis), operands[:count], dims)
    mapped = jax.vmap(fn, tuple(dims[count:]), axis_size=axis.size)
    return computed_as(mapped, list(values), *operands[count:]), [0] * count


computed_as_p = declare("computed_as", lambda *x, fn, count: x[:count], multiple_results=True)
computed_as_p.def_impl(_computed_as_impl)
mlir.register_lowering(computed_as_p, mlir.lower_fun(_computed_as_impl))
ad.primitive_jvps[computed_as_p] = lambda xs, dxs, fn, count: (xs[:count], dxs[:count])
ad.primitive_transposes[computed_as_p] = _computed_as_transpose
partial_eval.dce_rules[computed_as_p] = _computed_as_dce
batch_with(computed_as_p, _computed_as_batch)

scale_p = define("scale", lambda _, x, factor: x * factor)
ad.deflinear2(scale_p, lambda cotangent, _, factor: [scale_p.bind(cotangent, factor=factor)])
batching.defvectorized(scale_p)


def _where_positive(_platform: str, result: Array, tangent: Array) -> Array:
    return lax.select(result > 0, tangent, lax.full_like(tangent, 0))


relu_p = define("relu", lambda _, x: jax.nn.relu(x))
_relu_jacobian_p = define("relu_jacobian", _where_positive, lambda _, tangent: tangent)
ad.defjvp2(relu_p, lambda tangent, result, _: _relu_jacobian_p.bind(result, tangent))
ad.defjvp(_relu_jacobian_p, None, lambda tangent, result, _: _relu_jacobian_p.bind(result, tangent))
ad.primitive_transposes[_relu_jacobian_p] = lambda cotangent, result, _: [
    None,
    _relu_jacobian_p.bind(result, ad.instantiate_zeros(cotangent)),
]
batching.defvectorized(relu_p)
batch_in_front(_relu_jacobian_p)
