"""A function whose backward pass scales its cotangents by a power of two, and unscales them again.

Its derivative rule puts the tangents between two identities, so the function itself stays inline:

    dxs, slot = unscale_cotangents dxs
    dys       = the function's own derivative, at dxs
    dys       = scale_cotangents slot dys

Transposed, the second chooses the exponent and hands it to the first as the cotangent of the slot.
The pair exists only among tangents, since a second derivative would pass by it in the residuals.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from mpjax._compat import jax_internals, jax_rules
from mpjax._compat.jax_internals import AxisData
from mpjax._dtypes import FLOAT16, FLOAT32, widen
from mpjax._engine.primitives import define
from mpjax._engine.primitives.define import Dims, Linear, Tangent, to
from mpjax._engine.primitives.scaled import exponent_of, power_of_two

Flat: TypeAlias = Callable[..., Sequence[Array]]

# Exponents of two, above the scaled cotangents. docs/trainers.md has the margins that they leave.
LARGEST = 4
LARGEST_OF_A_MEAN = 12
LARGEST_SUM = 11  # of all their magnitudes, if a weight's gradient is summed into fp16
LARGEST_IN_A_PRODUCT = 0  # a second derivative multiplies two cotangents
SLACK = 8  # by which a loss scale around the call may leave them lower

_ONLY_THE_FIRST = (
    "mpjax found a second derivative of a call that gradients=scaled cannot run again, because it "
    "has an effect or a reduced input. So only the first derivative is scaled, and the second may "
    "underflow. Move the effect out of the call, or use 'mixed_bfloat16'."
)


@dataclasses.dataclass(frozen=True)
class Scaling:
    largest: int = LARGEST
    means: frozenset[int] = frozenset()  # the results that may be means over many tokens
    sums_in_half: bool = False
    under_loss_scale: bool = False  # which may be better, so this only lifts tiny cotangents
    maps_tangents: bool = True  # whether tangents that `vmap` has mapped can be transposed
    axes: frozenset[Hashable] = frozenset()  # along which the function joins devices or lanes
    may_repeat: bool = True  # whether a second derivative may run the function again

    def without(self, axis: AxisData) -> "Scaling":
        """Once `vmap` has made an axis of the arrays of its lanes, they share a scale anyway."""
        return dataclasses.replace(self, axes=self.axes - {axis.name})

    @property
    def for_second_derivative(self) -> "Scaling":
        return dataclasses.replace(
            self, largest=LARGEST_IN_A_PRODUCT, means=frozenset(), under_loss_scale=False
        )


def with_scaled_cotangents(fn: Flat, scaling: Scaling) -> Flat:
    """`fn` takes and returns arrays, and closes over no tracer."""
    if not scaling.maps_tangents:
        return lambda *xs: scaled_call_p.bind(*xs, jaxpr=jax.make_jaxpr(fn)(*xs), scaling=scaling)
    return _as_custom_jvp(fn, scaling)


def _as_custom_jvp(fn: Flat, scaling: Scaling) -> Flat:
    @jax.custom_jvp
    def scaled_cotangents(*xs: Array) -> list[Array]:
        return list(fn(*xs))

    def rule(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Any]]:
        moving = {n: dx for n, dx in enumerate(tangents) if _moves(dx)}
        ys, dys = _jvp(fn, scaling, xs, moving) if moving else (scaled_cotangents(*xs), {})
        zeros = (SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in ys)
        return ys, [dys.get(n, zero) for n, zero in enumerate(zeros)]

    scaled_cotangents.defjvp(rule, symbolic_zeros=True)
    return scaled_cotangents


def _moves(tangent: object) -> bool:
    is_zero = isinstance(tangent, SymbolicZero | ad.Zero)
    return not is_zero and jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)


def _jvp(
    fn: Flat, scaling: Scaling, xs: Sequence[Array], moving: dict[int, Array]
) -> tuple[list[Array], dict[int, Array]]:
    places, count = list(moving), len(xs)
    types = [jax.typeof(x) for x in moving.values()]
    axes = [jax_internals.varying_axes(x) for x in xs]
    # A value that is the same on all devices cannot take a scale that differs between them.
    common = frozenset.intersection(*axes) - scaling.axes
    scaling = dataclasses.replace(
        scaling,
        axes=scaling.axes.union(*axes) - common,
        sums_in_half=scaling.sums_in_half or any(each.dtype == FLOAT16 for each in types),
    )

    def with_tangents(*arrays: Array) -> tuple[list[Array], dict[int, Array]]:
        tangents = dict(zip(places, arrays[count:], strict=True))
        return jax_internals.sparse_jvp(fn, arrays[:count], tangents)

    def by_the_rules(*xs: Array) -> list[Array]:
        """A custom rule gives the values too, and the next derivative is that of the rule."""

        def moved(given: dict[int, Array]) -> list[Array]:
            return list(fn(*(given.get(n, x) for n, x in enumerate(xs))))

        return jax.linearize(moved, {n: xs[n] for n in places})[0]

    slot = jax_internals.scalar_beside(types, common)
    *dxs, sent = unscale_cotangents_p.bind(*moving.values(), slot=slot, scaling=scaling)
    ys, dys = with_tangents(*(map(lax.stop_gradient, xs) if scaling.may_repeat else xs), *dxs)
    means = frozenset(n for n, place in enumerate(dys) if place in scaling.means)
    of_moved = dataclasses.replace(scaling, means=means)
    marked = scale_cotangents_p.bind(sent, *dys.values(), scaling=of_moved)
    if scaling.may_repeat:
        operands = *xs, *moving.values()
        marked = _with_derivative(
            marked, lambda *x: list(with_tangents(*x)[1].values()), operands, scaling
        )
        ys = _with_derivative(ys, by_the_rules, xs, scaling)
    return ys, dict(zip(dys, marked, strict=True))


def _exponent(cotangents: dict[int, Array], scaling: Scaling) -> Array:
    """The largest by which the cotangents can be scaled within their limits."""
    sizes, sums = [], []
    for n, cotangent in cotangents.items():
        magnitudes = to(abs(widen(lax.stop_gradient(cotangent))), FLOAT32)
        magnitudes = jnp.where(jnp.isfinite(magnitudes), magnitudes, 0)
        largest = LARGEST_OF_A_MEAN if n in scaling.means else scaling.largest
        sizes.append(magnitudes.max(initial=0) * 2.0**-largest)
        sums += [magnitudes.sum() * 2.0**-LARGEST_SUM] if scaling.sums_in_half else []
    size = functools.reduce(jnp.maximum, sizes, sum(sums, jnp.float32(0)))
    if scaling.axes:
        size = lax.pmax(size, tuple(sorted(scaling.axes, key=str)))
    # Within the range in which fp32 has both the power and its inverse.
    exponent = jnp.clip(-exponent_of(size), -126, 126)
    return jnp.maximum(exponent - SLACK, 0) if scaling.under_loss_scale else exponent


def _times(value: Array, exponent: Array) -> Array:
    wide = widen(value)
    factor = jax_internals.reduced_for(to(power_of_two(exponent), wide.dtype), wide)
    return to(wide * factor, value.dtype)


def _zeros(aval: ShapedArray) -> Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def _scale(
    cotangents: Sequence[Tangent], slot: Linear, *tangents: Linear, scaling: Scaling
) -> list[Tangent | None]:
    given = {n: x for n, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    message = None
    if given and ad.is_undefined_primal(slot):
        given = lax.stop_gradient(given) if scaling.may_repeat else given
        exponent = _exponent(given, scaling)
        given = {n: _times(x, exponent) for n, x in given.items()}
        message = _zeros(slot.aval) + to(exponent, FLOAT32)
    linear = (given.get(n) if ad.is_undefined_primal(x) else None for n, x in enumerate(tangents))
    return [message, *linear]


def _unscale(
    cotangents: Sequence[Tangent], *tangents: Linear, scaling: Scaling, slot: ShapedArray
) -> list[Tangent | None]:
    *cotangents, message = cotangents

    def unscaled(x: Tangent) -> Tangent:
        if isinstance(x, ad.Zero) or isinstance(message, ad.Zero):
            return x
        x = _times(x, -lax.convert_element_type(message, jnp.int32))
        is_unreduced = jax_internals.is_unreduced(jax.typeof(x))
        return x if is_unreduced else unscaled_p.bind(x, may_repeat=scaling.may_repeat)

    pairs = zip(cotangents, tangents, strict=True)
    return [unscaled(x) if ad.is_undefined_primal(dx) else None for x, dx in pairs]


def _warn_unless_repeated(may_repeat: bool) -> None:
    if not may_repeat:
        warnings.warn(_ONLY_THE_FIRST, stacklevel=jax_internals.user_stacklevel())


def _tangent_of_unscaled(tangent: Array, _: Array, *, may_repeat: bool) -> Array:
    _warn_unless_repeated(may_repeat)
    return tangent


# An identity that ends the backward pass, where a transpose of that pass would begin.
unscaled_p = define.define("unscaled", lambda _, x, may_repeat: x, lambda x, may_repeat: x)
ad.defjvp(unscaled_p, _tangent_of_unscaled)
batching.defvectorized(unscaled_p)
ad.primitive_transposes[unscaled_p] = define.refusal(
    "Under gradients=scaled a backward pass cannot be transposed: its scale is not linear in its "
    "cotangents. Use jax.jvp, or leave the option out for this call."
)


def _define(name: str, run: Flat, abstract_eval: Callable[..., Sequence[ShapedArray]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    define.refuse_jet(primitive)
    return primitive


def _marker(name: str, results: Callable[..., list], transpose: Callable[..., object]) -> Primitive:
    """`results(operands, slot)` only arranges its arguments, be they values, types or axes."""

    def run(*xs: Array, **_: object) -> list[Array]:
        return results(xs, jnp.zeros((), FLOAT32))

    def jvp(
        xs: Sequence[Array], dxs: Sequence[Tangent], scaling: Scaling, **slot: ShapedArray
    ) -> tuple[list[Array], list[Tangent]]:
        ys = results(xs, _zeros(slot["slot"]) if slot else None)
        _warn_unless_repeated(scaling.may_repeat)
        if scaling.may_repeat:
            return ys, list(map(define.no_tangent, ys))
        return ys, results(dxs, define.no_tangent(ys[-1]) if slot else None)

    def batch(
        axis: AxisData, xs: Sequence[Array], dims: Dims, scaling: Scaling, **slot: ShapedArray
    ) -> tuple[list[Array], Dims]:
        return primitive.bind(*xs, scaling=scaling.without(axis), **slot), results(dims, None)

    primitive = _define(name, run, lambda *avals, scaling, slot=None: results(avals, slot))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


unscale_cotangents_p = _marker("unscale_cotangents", lambda xs, slot: [*xs, slot], _unscale)
scale_cotangents_p = _marker("scale_cotangents", lambda xs, _: list(xs[1:]), _scale)


def _jvp_of_call(
    xs: Sequence[Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, scaling: Scaling
) -> tuple[list[Array], list[Tangent]]:
    moving = {n: dx for n, dx in enumerate(tangents) if _moves(dx)}
    ys, dys = _jvp(functools.partial(jax_internals.evaluate, jaxpr), scaling, xs, moving)
    return ys, [dys.get(n, define.no_tangent(y)) for n, y in enumerate(ys)]


def _batch_call(
    axis: AxisData, xs: Sequence[Array], dims: Dims, *, jaxpr: ClosedJaxpr, scaling: Scaling
) -> tuple[list[Array], Dims]:
    mapped, out_dims = jax_internals.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return scaled_call_p.bind(*xs, jaxpr=mapped, scaling=scaling.without(axis)), out_dims


def _call_as_custom_jvp(*xs: Array, jaxpr: ClosedJaxpr, scaling: Scaling) -> Sequence[Array]:
    return _as_custom_jvp(functools.partial(jax_internals.evaluate, jaxpr), scaling)(*xs)


# `vmap` maps this before it is differentiated. Of a `custom_jvp` it maps the rule.
scaled_call_p = _define(
    "scaled_call",
    lambda *xs, jaxpr, scaling: jax_internals.evaluate(jaxpr, *xs),
    lambda *_, jaxpr, scaling: jaxpr.out_avals,
)
scaled_call_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, scaling: (jaxpr.out_avals, jaxpr.effects)
)
ad.primitive_jvps[scaled_call_p] = _jvp_of_call
ad.primitive_transposes[scaled_call_p] = define.refusal(
    "Under gradients=scaled a call with a cond or custom_vjp is taken to be not linear. "
    "Use jax.vjp."
)
batching.fancy_primitive_batchers[scaled_call_p] = _batch_call
jax_rules.as_a_call(scaled_call_p, _call_as_custom_jvp)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Repeated:
    """A function that is traced and run only if a second derivative is taken."""

    fn: Flat
    results: Sequence[ShapedArray]
    scaling: Scaling
    is_pullback: bool = False  # then it does its own scaling

    def __repr__(self) -> str:
        return "repeated"


def _with_derivative(
    values: Sequence[Array], fn: Flat, xs: Sequence[Array], scaling: Scaling
) -> list[Array]:
    """Values that have no derivative, given that of `fn(*xs)`.

    The cotangents of fp16 residuals would underflow, so a second derivative starts from the inputs.
    """
    types = {n: jax.typeof(x) for n, x in enumerate(values) if _moves(x)}

    def floating(*xs: Array) -> list[Array]:
        return [y for n, y in enumerate(fn(*xs)) if n in types]

    repeated = Repeated(floating, list(types.values()), scaling.for_second_derivative)
    zeros = dict(zip(types, derivative_of_p.bind(*xs, repeated=repeated), strict=True))
    return [lax.add(x, zeros[n]) if n in zeros else x for n, x in enumerate(values)]


def _jvp_of_repeated(
    xs: Sequence[Array], tangents: Sequence[Any], *, repeated: Repeated
) -> tuple[list[Array], list[Tangent]]:
    fn, moving = repeated.fn, {n: dx for n, dx in enumerate(tangents) if _moves(dx)}
    fn = fn if repeated.is_pullback else with_scaled_cotangents(fn, repeated.scaling)
    _, dys = jax_internals.sparse_jvp(fn, xs, moving)
    zeros = derivative_of_p.bind(*xs, repeated=repeated)
    return zeros, [dys.get(n, define.no_tangent(x)) for n, x in enumerate(zeros)]


def _transpose_of_repeated(
    cotangents: Sequence[Tangent], *operands: Linear, repeated: Repeated
) -> list[Array | None]:
    linear = {n: x.aval for n, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)}
    known = [n for n in range(len(operands)) if n not in linear]
    given = [n for n, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    scaling = repeated.scaling

    def pulled_back(*arrays: Array) -> list[Array]:
        def of_linear(dxs: dict[int, Array]) -> list[Array]:
            values = {**dict(zip(known, arrays, strict=False)), **dxs}
            results = repeated.fn(*(values[n] for n in sorted(values)))
            return [results[n] for n in given]

        pullback = jax.linear_transpose(of_linear, {n: _zeros(x) for n, x in linear.items()})
        return list(pullback(list(arrays[len(known) :]))[0].values())

    def gradients(*arrays: Array) -> list[Array]:
        exponent = _exponent(dict(enumerate(arrays[len(known) :])), scaling)
        scaled = (_times(x, exponent) for x in arrays[len(known) :])
        found = with_scaled_cotangents(pulled_back, scaling)(*arrays[: len(known)], *scaled)
        return [_times(x, -exponent) for x in found]

    if not given:
        return [None] * len(operands)
    arrays = *(operands[n] for n in known), *(cotangents[n] for n in given)
    again = Repeated(gradients, list(linear.values()), scaling, is_pullback=True)
    zeros = dict(zip(linear, derivative_of_p.bind(*arrays, repeated=again), strict=True))
    return [zeros.get(n) for n in range(len(operands))]


def _batch_repeated(
    axis: AxisData, xs: Sequence[Array], dims: Dims, *, repeated: Repeated
) -> tuple[list[Array], Dims]:
    if axis.name not in repeated.scaling.axes and all(dim is None for dim in dims):
        return derivative_of_p.bind(*xs, repeated=repeated), [None] * len(repeated.results)
    jaxpr, out_dims = jax_internals.batched(repeated.fn, axis, xs, dims)
    fn = functools.partial(jax_internals.evaluate, jaxpr)
    mapped = Repeated(fn, jaxpr.out_avals, repeated.scaling.without(axis), repeated.is_pullback)
    return derivative_of_p.bind(*xs, repeated=mapped), out_dims


# Zeros, with the derivative of a function of the operands.
derivative_of_p = _define(
    "derivative_of",
    lambda *_, repeated: [jnp.zeros(x.shape, x.dtype) for x in repeated.results],
    lambda *_, repeated: list(repeated.results),
)
ad.primitive_jvps[derivative_of_p] = _jvp_of_repeated
ad.primitive_transposes[derivative_of_p] = _transpose_of_repeated
batching.fancy_primitive_batchers[derivative_of_p] = _batch_repeated
