"""Helpers for defining primitives, and the small primitives that several passes emit.

- `cast_p` casts to and from the stored dtypes, and `with_tangent_p` returns one value with the
  derivative of another.
- `computed_as` computes values in one way, and differentiates them in another.
- `scale_p` multiplies by a constant. Unlike `mul`, it needs no literal typed for the mesh.
- `relu_p` is `jax.nn.relu`. Its only residual is its result, which is often saved anyway.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.experimental import jet
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.typing import DTypeLike

from mpjax._src.compat import jax_dtypes, jax_internals
from mpjax._src.compat.jax_dtypes import format_of, is_stored, tangent_dtype
from mpjax._src.compat.jax_internals import AxisData, batched_in_front

Tangent: TypeAlias = Array | ad.Zero  # also used for cotangents
Linear: TypeAlias = Array | ad.UndefinedPrimal  # an operand, as a transpose rule sees it
Dims: TypeAlias = Sequence[int | None]  # the mapped axis of each operand


def declare(name: str, abstract_eval: Callable[..., Any], *, multiple_results: bool) -> Primitive:
    """A new primitive that still needs its lowering. An eager call of it is compiled.

    The primitive raises under each transformation until it is given a rule for it. Every primitive
    needs a case in the conformance test.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    cannot = f"mpjax's primitive '{name}' cannot be {{}}. Use the policy 'float32' for this call."
    ad.primitive_jvps[primitive] = refusal(cannot.format("differentiated"))
    ad.primitive_transposes[primitive] = refusal(cannot.format("transposed, as it is not linear"))
    batching.primitive_batchers[primitive] = refusal(cannot.format("mapped by vmap"))
    jet.jet_rules[primitive] = refusal(
        "jax.experimental.jet cannot enter a jitted function that has a bf16 or fp16 policy. "
        "Remove the inner jax.jit, or use the policy 'float32'."
    )
    return primitive


def _like_first(first: ShapedArray, *_: object, dtype: Any = None, **__: object) -> ShapedArray:
    return first if dtype is None else first.update(dtype=dtype, weak_type=False)


def in_half(first: ShapedArray, *_: object, half: Any, **__: object) -> ShapedArray:
    """An `abstract_eval` whose result has the first operand's type, but the dtype `half`."""
    return first.update(dtype=half, weak_type=False)


def define(name: str, run: Callable[..., Array], abstract_eval: Any = _like_first) -> Primitive:
    """Declares a primitive with one result, which `run(platform, *operands, **params)` computes.

    The platform is "cpu", "tpu" or "gpu". `run` gets operands of a stored dtype as plain arrays.
    By default the result has the type of the first operand, in the parameter `dtype` if it has one.
    """

    def run_on(platform: str, *args: Array, **params: object) -> Array:
        result = run(platform, *map(jax_dtypes.plain, args), **params)
        return jax_dtypes.viewed(result, abstract_eval(*map(jax.typeof, args), **params).dtype)

    primitive = declare(name, abstract_eval, multiple_results=False)
    primitive.def_impl(lambda *args, **params: run_on(jax.default_backend(), *args, **params))
    for platform in ("cpu", "tpu", None):
        rule = mlir.lower_fun(functools.partial(run_on, platform or "gpu"), multiple_results=False)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def refusal(message: str) -> Callable[..., NoReturn]:
    """Returns a rule that raises `NotImplementedError`. `message` gives the cause and the fix."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(message)

    return refuse


def batch_with(primitive: Primitive, rule: Callable[..., tuple[object, object]]) -> None:
    """Gives a primitive the batching rule `rule(axis, args, dims, **params)`.

    The rule is called only if an operand is mapped.
    """

    def batch(axis: AxisData, args: Sequence[Array], dims: Dims, **params: object) -> object:
        if any(dim is not None for dim in dims):
            return rule(axis, args, dims, **params)
        out = primitive.bind(*args, **params)
        return out, [None] * len(out) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch


def batch_in_front(primitive: Primitive) -> None:
    """Gives a batching rule to a primitive whose operands all have one rank.

    The rule moves the mapped axis to the front of each operand, and shifts any `axes` parameter to
    match.
    """

    def rule(axis: AxisData, args: Sequence[Array], dims: Dims, **params: Any) -> tuple[Array, int]:
        args = [jax_internals.batched_in_front(axis, *x) for x in zip(args, dims, strict=True)]
        if "axes" in params:
            params["axes"] = tuple(n + 1 for n in params["axes"])
        return primitive.bind(*args, **params), 0

    batch_with(primitive, rule)


def symmetric(jacobian: Primitive, jvp_of_first: Callable[..., Array] | None = None) -> None:
    """Gives rules to `jacobian(saved, vector)`, a symmetric matrix times the vector."""

    def times(vector: Tangent, saved: Array, _: object, **params: object) -> Array:
        return jacobian.bind(saved, ad.instantiate_zeros(vector), **params)

    ad.defjvp(jacobian, jvp_of_first, times)
    ad.primitive_transposes[jacobian] = lambda *args, **params: [None, times(*args, **params)]
    batch_in_front(jacobian)


def no_tangent(value: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    """The tangents or cotangents that are not known to be zero, by their positions."""
    given = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero | SymbolicZero)}
    return {n: x for n, x in given.items() if jax.typeof(x).dtype != jax.float0}


def to(value: Array, dtype: DTypeLike) -> Array:
    """Casts an array. Unlike `astype`, it can cast both to and from a stored dtype."""
    if is_stored(value.dtype) or is_stored(dtype):
        return value if value.dtype is dtype else cast_p.bind(value, dtype=dtype)
    return value if value.dtype == dtype else lax.convert_element_type(value, dtype)


def pinned(half_value: Array) -> Array:
    """An identity that keeps XLA from removing a cast to half that is followed by an upcast."""
    # With fp16's own five exponent bits, `reduce_precision` could flush subnormal numbers to zero.
    return lax.reduce_precision(half_value, 8, jnp.finfo(half_value.dtype).nmant)


def as_stored(half_value: Array) -> Array:
    """Upcasts a half value to fp32, and keeps XLA from reading its unrounded source instead."""
    return to(pinned(half_value), jnp.float32)


# A cast to or from a stored dtype. Unlike JAX's own, it never rounds a tangent.
cast_p = define("cast", lambda _, x, dtype: lax.convert_element_type(x, format_of(dtype)))
ad.defjvp(cast_p, lambda tangent, _, dtype: to(tangent, tangent_dtype(dtype)))
ad.primitive_transposes[cast_p] = lambda cotangent, x, dtype: [
    None if isinstance(cotangent, ad.Zero) else to(cotangent, tangent_dtype(x.aval.dtype))
]
batching.defvectorized(cast_p)


def summed_to(like: ShapedArray | Array, value: Array) -> Array:
    """Sums a value over the dimensions in which `like` has size 1."""
    return value.sum([n for n, size in enumerate(like.shape) if size == 1], keepdims=True)


def unbroadcast(operands: Sequence[Linear], values: Sequence[Array]) -> list[Array | None]:
    """For a transpose rule: sums each cotangent to the shape of its operand.

    An operand that is not being transposed gets `None`.
    """
    return [
        summed_to(x.aval, to(value, x.aval.dtype)) if isinstance(x, ad.UndefinedPrimal) else None
        for x, value in zip(operands, values, strict=True)
    ]


def _batch_with_tangent(
    axis: AxisData, args: Sequence[Array], dims: Dims
) -> tuple[Array, int | None]:
    # The operands have equal values, so the second is the same at every index of the mapped axis.
    if dims[0] is None:
        return with_tangent_p.bind(args[0], args[1].mean(dims[1])), None
    return with_tangent_p.bind(*map(functools.partial(batched_in_front, axis), args, dims)), 0


# `with_tangent(value, copy)` returns `value` with the derivative of `copy`. The two must be equal,
# but `copy` may have another dtype, usually fp32.
with_tangent_p = define("with_tangent", lambda _, value, __: value)
ad.defjvp(with_tangent_p, None, lambda tangent, value, _: to(tangent, value.dtype))
ad.primitive_transposes[with_tangent_p] = lambda cotangent, _, wide: [
    None,
    to(ad.instantiate_zeros(cotangent), wide.aval.dtype),
]
batch_with(with_tangent_p, _batch_with_tangent)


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
    """The DCE rule, which drops unused results. JAX 0.10 may fail to transpose a scan with one."""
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
batching.defvectorized(relu_p)
symmetric(_relu_jacobian_p)
