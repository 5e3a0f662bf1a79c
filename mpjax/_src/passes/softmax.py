"""Differentiating attention's softmax through the half copy that the next matmul saves anyway.

    e = exp (sub s (max s))        p16 = half_softmax s
    p = div e (sum e)         ->   p   = convert p16
    y = dot_general p v            y   = dot_general p v

Otherwise the backward pass would keep the scores too, and they are the largest activations. The
matcher takes JAX's own call and a softmax that is written out. Fused attention uses it too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import format_of, tangent_dtype
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import equations, normal_form
from mpjax._src.ir.define import Tangent, as_stored, batch_in_front, define, in_half, symmetric, to
from mpjax._src.ir.graph import Graph, Role
from mpjax._src.ir.view import Either, Op, Pattern, View, match
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import FLOAT32, DType

_EXP = Either(Op("exp", Op("sub", "logits", "shift"), bind="exp"), Op("exp", "logits", bind="exp"))

Axes = tuple[int, ...]


def _normalised(terms: Pattern) -> Op:
    """The pattern for an `exp` divided by the sum of these terms."""

    def total(terms: Pattern) -> Op:
        return Op("broadcast_in_dim", Op("reduce_sum", terms, bind="sum"), bind="broadcast")

    # JAX sums half terms in fp32.
    wide = Op("convert_element_type", terms, bind="upcast")
    return Op("div", _EXP, Either(total(terms), Op("convert_element_type", total(wide))))


_SOFTMAX = Either(
    _normalised(_EXP),
    # `jax.nn.softmax(where=mask)`
    Op("select_n", "mask", "fill", _normalised(Op("select_n", "mask", "skipped", _EXP))),
)


class Softmax(NamedTuple):
    """A softmax that has been matched."""

    logits: Atom
    masks: list[Atom]  # the softmax's `where` mask, if it has one
    axes: tuple[int, ...]
    # For a call of `jax.nn.softmax`: its inlined equations, which compute `logits` and `masks` from
    # the call's operands.
    body: list[JaxprEqn]
    steps: tuple[JaxprEqn, ...] = ()  # the graph's equations that make up the softmax
    # Values subtracted from each row's logits, which change no weight.
    shifts: tuple[Atom, ...] = ()


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if (found := match_softmax(graph, eqn)) is None:
            if is_softmax_call(eqn):
                edit.note(eqn, "vmap has rearranged its mask")
            continue
        (out,), region = eqn.outvars, graph.region(eqn)
        if not equations.is_float32(out):
            continue
        if not region.is_half or Role.WIDE in graph.role(out):
            edit.note(eqn, "code under an fp32 policy or full_precision computes it")
        elif graph.role(out).is_shared:
            edit.note(eqn, "its gradient is needed in fp32")
        elif (half := graph.use(out).shared_half) is None:
            edit.note(eqn, "its result is read in fp32")
        else:
            new = edit.replace(eqn, absorbs=found.steps, ignores=found.shifts)
            new.add(*found.body)
            stored = new.like(out, half := graph.storage(eqn, half))
            may_round = region.policy.half_activations
            params = {"axes": found.axes, "half": half, "rounds_logits": may_round}
            new.emit(half_softmax_p, [found.logits, *found.masks], stored, **params)
            new.convert(stored, out)


def is_softmax_call(eqn: JaxprEqn) -> bool:
    """Whether an equation is `jax.nn.softmax`, which from JAX 0.12 is a call with a rule."""
    return jax_internals.is_jax_function(eqn, "_softmax")


def match_softmax(view: View, eqn: JaxprEqn) -> Softmax | None:
    """The softmax whose result this equation gives, if there is one."""
    if is_softmax_call(eqn):
        expanded = normal_form.expand(eqn, eqn.params["call_jaxpr"])
        eqns, outvars = normal_form.inline(*expanded, normal_form.is_plain)
        found = _match(View(eqns, outvars), outvars[0])
        return found and found._replace(body=eqns, steps=(eqn,), shifts=())
    return _match(view, eqn.outvars[0]) if eqn.primitive.name in ("div", "select_n") else None


def match_unnormalized(view: View, exp: JaxprEqn) -> tuple[JaxprEqn, Softmax] | None:
    """For an `exp`: the equation that sums it, and the softmax that a division would complete."""
    terms = exp.outvars[0]
    upcasts = [eqn for eqn in view.readers(terms) if eqn and equations.is_upcast(eqn)]
    sums = [
        (*steps, eqn)
        for steps in ([], *([each] for each in upcasts))
        for eqn in view.readers((exp, *steps)[-1].outvars[0])
        if eqn and eqn.primitive.name == "reduce_sum" and eqn.params.get("reduction_order") is None
    ]
    if len(sums) != 1:
        return None
    total, shape = sums[0][-1], equations.shape(terms)
    axes = tuple(map(int, total.params["axes"]))
    per_row = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    found = match(view, terms, _EXP) or {}
    # A subtrahend that is not one value for each row is a bias, and so part of the logits.
    if "shift" in found and equations.shape(found["shift"]) != per_row:
        return total, Softmax(exp.invars[0], [], axes, [], (exp, *sums[0]))
    shifts = (found["shift"],) if "shift" in found else ()
    softmax = Softmax(found["logits"], [], axes, [], (*found["steps"], *sums[0]), shifts)
    return (total, softmax) if found["logits"].aval == terms.aval else None


def _match(view: View, out: Atom) -> Softmax | None:
    """Matches a softmax that is written out, and checks every shape and axis of it."""
    if (found := match(view, out, _SOFTMAX)) is None:
        return None
    logits, shape = found["logits"], equations.shape(out)
    axes = tuple(map(int, found["sum"].params["axes"]))
    per_row = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
    masks = [found["mask"]] if "mask" in found else []
    is_softmax = (
        isinstance(logits, Var)
        and logits.aval == out.aval
        and ("shift" not in found or equations.shape(found["shift"]) == per_row)
        and found["broadcast"].params["shape"] == per_row
        and tuple(found["broadcast"].params["broadcast_dimensions"]) == kept
        and ("upcast" not in found or equations.is_upcast(found["upcast"]))
        and found["sum"].params.get("reduction_order") is None
        and all(equations.shape(x) == shape and equations.dtype(x).kind == "b" for x in masks)
        and all(view.constant(found[name]) == 0 for name in ("fill", "skipped") if masks)
    )
    shifts = (found["shift"],) if "shift" in found else ()
    return Softmax(logits, masks, axes, [], found["steps"], shifts) if is_softmax else None


def _half_softmax(
    platform: str, logits: Array, *where: Array, axes: Axes, half: DType, rounds_logits: bool
) -> Array:
    half = format_of(half)
    for mask in where:
        logits = jnp.where(mask, logits, -jnp.inf)
    shifted = logits - jnp.max(logits, axes, keepdims=True, initial=-jnp.inf)
    # On a TPU, XLA stores one array from which it computes the weights. Rounding makes it half.
    if platform == "tpu" and rounds_logits:
        shifted = as_stored(to(shifted, half))
    weights = jnp.exp(shifted)
    weights = weights / jnp.sum(weights, axes, keepdims=True)
    for mask in where:
        weights = jnp.where(mask, weights, 0)
    return to(weights, half)


def _softmax_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, axes: Axes, half: DType, **params: Any
) -> tuple[Array, Array]:
    stored = half_softmax_p.bind(*primals, axes=axes, half=half, **params)
    tangent = _jacobian_p.bind(stored, ad.instantiate_zeros(tangents[0]), axes=axes)
    return stored, to(tangent, tangent_dtype(half))


def _jacobian(platform: str, stored: Array, vector: Array, *, axes: Axes) -> Array:
    """The softmax's Jacobian times a vector, computed from its stored half result."""
    # Rounded weights do not sum to one, and that error would swamp the gradient of a saturated row.
    # So they are normalised again.
    weights = as_stored(stored)
    total = jnp.sum(weights, axes, keepdims=True) + 1e-12  # `where=` may mask a whole row
    if platform == "tpu":  # each back end gets the same value in the form that it fuses best
        return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True) / total)
    if platform == "cpu":
        # This changes no value. Without it, XLA 0.10 with excess precision off would fuse the
        # preceding cast into the sum below, and a row's gradients would no longer cancel.
        vector = jax.lax.reduce_precision(vector, 8, 23)
    weights = weights / total
    return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True))


def _jacobian_jvp(stored_tangent: Array, stored: Array, vector: Array, *, axes: Axes) -> Array:
    """The derivative of `_jacobian` with respect to the stored result."""

    def product(stored: Array) -> Array:
        weights = to(stored, FLOAT32)
        total = jnp.sum(weights, axes, keepdims=True)
        # In a row that is masked whole, the derivative of a tiny divisor would overflow.
        weights = weights / jnp.where(total == 0, 1, total)
        return weights * (vector - jnp.sum(weights * vector, axes, keepdims=True))

    return jax.jvp(product, (stored,), (stored_tangent,))[1]


# `half_softmax(logits, *mask)` is a softmax that is rounded to half. A mask has the logits' shape.
half_softmax_p = define("half_softmax", _half_softmax, in_half)
_jacobian_p = define("softmax_jacobian", _jacobian, lambda _, vector, axes: vector)
ad.primitive_jvps[half_softmax_p] = _softmax_jvp
batch_in_front(half_softmax_p)
symmetric(_jacobian_p, _jacobian_jvp)
