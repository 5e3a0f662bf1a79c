"""Defining primitives from plain JAX functions, and helpers for writing their rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import DTypeLike

from mpjax._src.compat import jax_dtypes, jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of, tangent_dtype
from mpjax._src.compat.jax_internals import AxisData

Tangent: TypeAlias = Array | ad.Zero  # or a cotangent
Linear: TypeAlias = Array | ad.UndefinedPrimal  # an operand, as a transpose rule sees it
Dims: TypeAlias = Sequence[int | None]  # the mapped axis of each operand


def declare(name: str, abstract_eval: Callable[..., Any], *, multiple_results: bool) -> Primitive:
    """A new primitive that still needs its lowering. An eager call of it is compiled.

    It refuses each transformation until it is given a rule, and needs a conformance case.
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
        "jax.experimental.jet cannot enter a jitted function that has a half policy. Remove "
        "the inner jax.jit, or use the policy 'float32'."
    )
    return primitive


def _like_first(first: ShapedArray, *_: object, **__: object) -> ShapedArray:
    return first


def define(name: str, run: Callable[..., Array], abstract_eval: Any = _like_first) -> Primitive:
    """Declares a primitive with one result, which `run(platform, *operands, **params)` computes.

    The platform is "cpu", "tpu" or "gpu". `run` gets `STORED_FLOAT16` operands as plain fp16.
    By default the result has the type of the first operand.
    """

    def run_on(platform: str, *args: Array, **params: object) -> Array:
        result = run(platform, *map(jax_dtypes.plain, args), **params)
        is_stored = abstract_eval(*map(jax.typeof, args), **params).dtype is STORED_FLOAT16
        return jax_dtypes.from_float16(result) if is_stored else result

    primitive = declare(name, abstract_eval, multiple_results=False)
    primitive.def_impl(lambda *args, **params: run_on(jax.default_backend(), *args, **params))
    for platform in ("cpu", "tpu", None):
        rule = mlir.lower_fun(functools.partial(run_on, platform or "gpu"), multiple_results=False)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def refusal(message: str) -> Callable[..., NoReturn]:
    """A rule for what a primitive cannot do. The message gives the cause and the repair."""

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

    The mapped axis is moved to the front of each, and a parameter `axes` is shifted to match.
    """

    def rule(axis: AxisData, args: Sequence[Array], dims: Dims, **params: Any) -> tuple[Array, int]:
        args = [jax_internals.batched_in_front(axis, *x) for x in zip(args, dims, strict=True)]
        if "axes" in params:
            params["axes"] = tuple(n + 1 for n in params["axes"])
        return primitive.bind(*args, **params), 0

    batch_with(primitive, rule)


def no_tangent(value: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    """The tangents or cotangents that are not known to be zero, by their positions."""
    given = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero | SymbolicZero)}
    return {n: x for n, x in given.items() if jax.typeof(x).dtype != jax.float0}


def to(value: Array, dtype: DTypeLike) -> Array:
    """Casts an array. Unlike `astype`, it takes `STORED_FLOAT16` as either dtype."""
    if value.dtype is STORED_FLOAT16 or dtype is STORED_FLOAT16:
        return value if value.dtype is dtype else cast_p.bind(value, dtype=dtype)
    return value if value.dtype == dtype else lax.convert_element_type(value, dtype)


def pinned(half_value: Array) -> Array:
    """An identity that makes a cast to half stick. XLA would undo a cast to half and back."""
    return lax.reduce_precision(half_value, **pinning(half_value.dtype))


def pinning(half: DTypeLike) -> dict[str, int]:
    """The parameters of the `reduce_precision` in `pinned`."""
    # With fp16's own five exponent bits, it could flush subnormal numbers.
    return {"exponent_bits": 8, "mantissa_bits": jnp.finfo(half).nmant}


def as_stored(half_value: Array) -> Array:
    """Upcasts a half value to fp32, and keeps XLA from reading its unrounded source instead."""
    return to(pinned(half_value), jnp.float32)


# A cast to or from `STORED_FLOAT16`. Unlike JAX's own, it never rounds a tangent to fp16.
cast_p = define(
    "cast",
    lambda _, x, dtype: lax.convert_element_type(x, format_of(dtype)),
    lambda x, dtype: x.update(dtype=dtype, weak_type=False),
)
ad.defjvp(cast_p, lambda tangent, _, dtype: to(tangent, tangent_dtype(dtype)))
ad.primitive_transposes[cast_p] = lambda cotangent, x, dtype: [
    None if isinstance(cotangent, ad.Zero) else to(cotangent, tangent_dtype(x.aval.dtype))
]
batching.defvectorized(cast_p)


def summed_to(aval: ShapedArray, value: Array) -> Array:
    """Sums a value over the dimensions in which the type has the size 1."""
    return value.sum([n for n, size in enumerate(aval.shape) if size == 1], keepdims=True)


def unbroadcast(operands: Sequence[Linear], values: Sequence[Array]) -> list[Array | None]:
    """For a transpose rule: sums each cotangent to the shape of its operand, if that is linear."""
    return [
        summed_to(x.aval, to(value, x.aval.dtype)) if isinstance(x, ad.UndefinedPrimal) else None
        for x, value in zip(operands, values, strict=True)
    ]
