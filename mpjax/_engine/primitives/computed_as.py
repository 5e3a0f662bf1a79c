"""Values that are computed in one way, and differentiated and transposed in another."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, mlir, partial_eval

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AxisData
from mpjax._engine.primitives import define


def computed_as(
    fn: Callable[..., Sequence[Array]], values: Sequence[Array], *args: Array
) -> list[Array]:
    """`fn(*args)`, which equals the `values` and has their derivatives. XLA drops their steps."""
    return computed_as_p.bind(*values, *args, fn=fn, count=len(values))


def _run(*operands: Array, fn: Callable[..., Sequence[Array]], count: int) -> Sequence[Array]:
    return fn(*operands[count:])


def _transpose(cts: Sequence[Any], *operands: Any, fn: object, count: int) -> list[Any]:
    return [g if ad.is_undefined_primal(x) else None for g, x in zip_longest(cts, operands)]


def _without_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Or a scan would keep an unused output, with which JAX 0.10 may fail to transpose it."""
    eqn = rest[-1]
    needed = [*used, *[any(used)] * (len(eqn.invars) - len(used))]
    invars, outvars = list(compress(eqn.invars, needed)), list(compress(eqn.outvars, used))
    params = {"fn": lambda *x: list(compress(eqn.params["fn"](*x), used)), "count": sum(used)}
    return needed, eqn.replace(invars=invars, outvars=outvars, params=params) if outvars else None


def _batch(
    axis: AxisData, operands: Sequence[Array], dims: define.Dims, *, fn: Any, count: int
) -> tuple[list[Array], list[int]]:
    values = map(functools.partial(jax_internals.batched_in_front, axis), operands[:count], dims)
    mapped = jax.vmap(fn, tuple(dims[count:]), axis_size=axis.size)
    return computed_as(mapped, list(values), *operands[count:]), [0] * count


computed_as_p = define.with_several_results("computed_as", lambda *x, fn, count: x[:count], _run)
mlir.register_lowering(computed_as_p, mlir.lower_fun(_run))
ad.primitive_jvps[computed_as_p] = lambda xs, dxs, fn, count: (xs[:count], dxs[:count])
ad.primitive_transposes[computed_as_p] = _transpose
partial_eval.dce_rules[computed_as_p] = _without_unused
define.batch_with(computed_as_p, _batch)
