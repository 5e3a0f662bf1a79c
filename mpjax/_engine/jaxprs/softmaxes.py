"""Recognising a softmax, whether it is JAX's call or written out."""

from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._engine.jaxprs import equations, inlining, patterns
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.patterns import Either, Op, Pattern
from mpjax._engine.jaxprs.view import View

_EXP = Either(Op("exp", Op("sub", "logits", "shift"), bind="exp"), Op("exp", "logits", bind="exp"))


def _normalised(terms: Pattern) -> Op:
    def total(terms: Pattern) -> Op:
        return Op("broadcast_in_dim", Op("reduce_sum", terms, bind="sum"), bind="broadcast")

    # JAX sums half terms in fp32.
    widened = Op("convert_element_type", terms, bind="widening")
    return Op("div", _EXP, Either(total(terms), Op("convert_element_type", total(widened))))


_SOFTMAX = Either(
    _normalised(_EXP),
    # `jax.nn.softmax(where=mask)`
    Op("select_n", "mask", "fill", _normalised(Op("select_n", "mask", "skipped", _EXP))),
)


class Softmax(NamedTuple):
    logits: Atom
    masks: list[Atom]  # its `where`, if it has one
    axes: tuple[int, ...]
    body: list[JaxprEqn]  # of a call; they make the logits and the mask from its operands
    steps: tuple[JaxprEqn, ...] = ()  # in the graph
    shifts: tuple[Atom, ...] = ()  # taken from each row's logits, which changes no weight


def is_call(eqn: JaxprEqn) -> bool:
    """From JAX 0.12 it has a derivative rule. Under `vmap` its body may begin with a transpose."""
    return jax_internals.is_jax_function(eqn, "_softmax")


def ending_in(view: View, eqn: JaxprEqn) -> Softmax | None:
    if is_call(eqn):
        expanded = inlining.expand(eqn, eqn.params["call_jaxpr"])
        eqns, outvars = inlining.inline(*expanded, inlining.is_plain)
        found = _match(View(eqns, outvars), outvars[0])
        return found and found._replace(body=eqns, steps=(eqn,), shifts=())
    return _match(view, eqn.outvars[0]) if eqn.primitive.name in ("div", "select_n") else None


def undivided(view: View, exp: JaxprEqn) -> tuple[JaxprEqn, Softmax] | None:
    """The sum of these terms, and the softmax that a division by it would complete."""
    terms = exp.outvars[0]
    widenings = [eqn for eqn in view.readers(terms) if eqn and equations.is_widening(eqn)]
    sums = [
        (*steps, eqn)
        for steps in ([], *([each] for each in widenings))
        for eqn in view.readers((exp, *steps)[-1].outvars[0])
        if eqn and eqn.primitive.name == "reduce_sum" and eqn.params.get("reduction_order") is None
    ]
    if len(sums) != 1:
        return None
    total, shape = sums[0][-1], equations.shape(terms)
    axes = tuple(map(int, total.params["axes"]))
    per_row = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    found = patterns.match(view, terms, _EXP) or {}
    if "shift" in found and equations.shape(found["shift"]) != per_row:  # it is a bias
        return total, Softmax(exp.invars[0], [], axes, [], (exp, *sums[0]))
    shifts = (found["shift"],) if "shift" in found else ()
    softmax = Softmax(found["logits"], [], axes, [], (*found["steps"], *sums[0]), shifts)
    return (total, softmax) if found["logits"].aval == terms.aval else None


def _match(view: View, out: Atom) -> Softmax | None:
    if (found := patterns.match(view, out, _SOFTMAX)) is None:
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
        and ("widening" not in found or equations.is_widening(found["widening"]))
        and found["sum"].params.get("reduction_order") is None
        and all(
            equations.shape(mask) == shape and equations.dtype(mask).kind == "b" for mask in masks
        )
        and all(view.constant(found[name]) == 0 for name in ("fill", "skipped") if masks)
    )
    shifts = (found["shift"],) if "shift" in found else ()
    return Softmax(logits, masks, axes, [], found["steps"], shifts) if is_softmax else None
