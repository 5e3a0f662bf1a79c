"""Whether a derivative rule gives a scaled gradient for a scaled cotangent.

Kernels and other closed calls are taken to be linear, as a true gradient is.
"""

import enum
import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.jaxprs import calls, equations, kinds
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind


class _Terms(enum.Flag):
    """What a value is a sum of."""

    ZERO = 0
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = CONSTANT | LINEAR


_CLOSED_CALLS = "ffi_call", "io_callback", "pure_callback"


def pullback_of(eqn: JaxprEqn) -> AnyJaxpr:
    """From the operands of a call with a rule, and the cotangents, to the gradients."""
    first, count = eqn.params.get("num_consts", 0), len(eqn.invars)
    moving = [n for n in range(first, count) if equations.is_inexact(eqn.invars[n])]
    moved = [n for n, x in enumerate(eqn.outvars) if equations.is_inexact(x)]

    def gradients(*arrays: Array) -> list[Array]:
        def call(given: dict[int, Array]) -> list[Array]:
            operands = [given.get(n, x) for n, x in enumerate(arrays[:count])]
            results = jax_internals.apply_equation(eqn, operands)
            return [results[n] for n in moved]

        primals = {n: arrays[n] for n in moving}
        if eqn.primitive.name == "custom_jvp_call":
            jax.jvp(call, [primals], [primals])  # for its effects: `vjp` drops one that is mapped
        _, pullback = jax.vjp(call, primals)
        return jax.tree.leaves(pullback(list(arrays[count:])))

    types = [x.aval for x in (*eqn.invars, *(eqn.outvars[n] for n in moved))]
    with jax_internals.as_when_traced(eqn):
        return jax.make_jaxpr(gradients)(*types)


def is_linear(pullback: AnyJaxpr, primals: int) -> bool:
    cotangents = len(jax_internals.body_of(pullback).invars) - primals
    found = _of_jaxpr(pullback, [_Terms.CONSTANT] * primals + [_Terms.LINEAR] * cotangents)
    return not any(_Terms.CONSTANT in terms for terms in found)


def _of_jaxpr(jaxpr: AnyJaxpr, inputs: Sequence[_Terms]) -> list[_Terms]:
    body = jax_internals.body_of(jaxpr)
    known: dict[Var, _Terms] = dict(zip(body.invars, inputs, strict=True))

    def read(atom: Atom) -> _Terms:
        if isinstance(atom, Literal):
            return _Terms.CONSTANT if np.any(atom.val) else _Terms.ZERO
        return known.get(atom, _Terms.CONSTANT)

    for eqn in body.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "optimization_barrier":
            found = operands
        elif kinds.is_a(eqn, Kind.CALL) and all(x.operands for x in calls.bodies(eqn)):
            found = _of_call(eqn, operands)
        else:
            found = [_of_step(eqn, operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, found, strict=True))
    return list(map(read, body.outvars))


def _of_call(eqn: JaxprEqn, operands: list[_Terms]) -> list[_Terms]:
    results, before = [_Terms.ZERO] * len(eqn.outvars), None
    while before != operands:
        before = list(operands)
        for body in calls.bodies(eqn):
            found = _of_jaxpr(body.jaxpr, [operands[n] for n in body.operands or ()])
            if body.gives_results:
                results = [old | new for old, new in zip(results, found, strict=True)]
            elif any(_Terms.LINEAR in terms for terms in found):  # it decides when a loop ends
                return [_Terms.OTHER] * len(results)
        for operand, result in calls.carries(eqn):
            operands[operand] |= results[result]
    is_chosen = eqn.primitive.name == "cond" and _Terms.LINEAR in operands[0]
    return [_Terms.OTHER] * len(results) if is_chosen else results


def _of_step(eqn: JaxprEqn, operands: list[_Terms]) -> _Terms:
    name = eqn.primitive.name
    values = [x for x, atom in zip(operands, eqn.invars, strict=True) if equations.is_inexact(atom)]
    moves = [_Terms.LINEAR in terms for terms in operands]
    if _Terms.OTHER in operands or (any(moves) and not all(map(equations.is_inexact, eqn.outvars))):
        return _Terms.OTHER
    if name in ("convert_element_type", "broadcast_in_dim"):
        return operands[0]
    if kinds.is_a(eqn, Kind.PRODUCT | Kind.MATMUL) or name == "half_matmul":
        if moves[1] and (moves[0] or name == "div"):
            return _Terms.OTHER
        if _Terms.ZERO in operands[: 1 if name == "div" else 2]:
            return _Terms.ZERO
    elif values and (kinds.moves(eqn) or kinds.is_a(eqn, Kind.LINEAR) or name == "scatter-add"):
        return functools.reduce(operator.or_, values)
    elif any(moves) and not _may_be_linear(eqn):
        return _Terms.OTHER
    return _Terms.LINEAR if any(moves) else _Terms.CONSTANT


def _may_be_linear(eqn: JaxprEqn) -> bool:
    is_closed = kinds.is_a(eqn, Kind.KERNEL | Kind.OPAQUE) or eqn.primitive.name in _CLOSED_CALLS
    return is_closed or jax_internals.has_transpose(eqn)
