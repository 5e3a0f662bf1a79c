"""Rewriting one jaxpr so that its matmuls read and write half values."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpjax._engine import equations, matmuls, sharing, softmax, streams
from mpjax._engine.half_matmul import Matmul, half_matmul_p
from mpjax._engine.walk import Place


def round_at_matmuls(jaxpr: Jaxpr, place: Place, activations: set[Var]) -> Jaxpr:
    """Every variable keeps its type: half values are widened at once, and XLA fuses the casts."""
    halves = {
        eqn: region.compute
        for eqn in jaxpr.eqns
        if matmuls.is_matmul(eqn) and matmuls.converts(eqn, region := place.region.of(eqn))
    }
    if not halves:
        return jaxpr
    program = _Program()
    shared: dict[JaxprEqn, Any] = {}
    softmaxes: dict[JaxprEqn, softmax.Softmax] = {}
    carried: dict[Var, JaxprEqn] = {}
    if not place.in_derivative_rule:
        readers = equations.readers(jaxpr.eqns, jaxpr.outvars)
        shared = sharing.stored_in_half(jaxpr, place.region, halves, readers)
        carried = streams.find(jaxpr, place.region, halves, readers)
        softmaxes = softmax.read_only_by_matmuls(jaxpr, halves, readers)
    for eqn in jaxpr.eqns:
        if eqn in halves:
            program.add_matmul(eqn, halves[eqn], matmuls.weight_operands(eqn, activations))
        elif eqn in shared:
            program.add_selection(eqn, shared[eqn])
        elif eqn in softmaxes:
            program.add_softmax(eqn, softmaxes[eqn])
        elif carried and len(eqn.outvars) == 1:
            program.add_near_streams(eqn, carried)
        else:
            program.add(eqn)
    return jaxpr.replace(eqns=program.eqns)


class _Program:
    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self._copies: dict[tuple[Any, Any], Var] = {}

    def add(self, eqn: JaxprEqn) -> None:
        self.eqns.append(eqn)
        if equations.is_conversion(eqn) and isinstance(source := eqn.invars[0], Var):
            self._copies[eqn.outvars[0], equations.dtype(source)] = source

    def add_matmul(self, eqn: JaxprEqn, half: Any, weights: tuple[bool, bool]) -> None:
        lhs, rhs, *others = eqn.invars
        operands = [lhs, rhs, self._half(eqn, lhs, half), self._half(eqn, rhs, half), *others]
        result = equations.retyped(eqn.outvars[0], half)
        matmul = Matmul.of(eqn, half, weights)
        self.add(equations.beside(eqn, half_matmul_p, operands, result, matmul=matmul))
        self.add(equations.conversion(eqn, result, eqn.outvars[0]))

    def add_selection(self, eqn: JaxprEqn, half: Any) -> None:
        operands = [self._half(eqn, atom, half) for atom in eqn.invars]
        result = equations.retyped(eqn.outvars[0], half)
        self.add(sharing.in_half(eqn, operands, result))
        self.add(equations.conversion(eqn, result, eqn.outvars[0]))

    def add_near_streams(self, eqn: JaxprEqn, carried: dict[Var, JaxprEqn]) -> None:
        terms, out = list(eqn.invars), eqn.outvars[0]
        for index, term in enumerate(terms):
            is_skip = isinstance(term, Var) and carried.get(term) is eqn
            if is_skip and (stored := self._copies.get((term, streams.BFLOAT16))) is not None:
                # Its own cast, so that what passes from block to block is the half value.
                terms[index] = widened = Var(term.aval)
                self.add(equations.conversion(eqn, stored, widened))
        if out not in carried:
            self.add(eqn.replace(invars=terms))
            return
        exact, stored = Var(out.aval), equations.retyped(out, streams.BFLOAT16)
        self.add(eqn.replace(invars=terms, outvars=[exact]))
        # XLA would undo a plain cast to half and back.
        rounded = self._half(eqn, exact, streams.BFLOAT16)
        bits = {"exponent_bits": 8, "mantissa_bits": 7}
        self.add(equations.beside(eqn, lax.reduce_precision_p, [rounded], stored, **bits))
        self.add(equations.conversion(eqn, stored, out))

    def add_softmax(self, eqn: JaxprEqn, found: softmax.Softmax) -> None:
        out = eqn.outvars[0]
        stored = self._copies[out, found.half] = equations.retyped(out, found.half)
        params = {"axes": found.axes, "half": found.half}
        call = equations.beside(eqn, softmax.half_softmax_p, [found.logits], out, **params)
        self.add(call.replace(outvars=[out, stored]))

    def _half(self, eqn: JaxprEqn, atom: Any, half: Any) -> Any:
        if equations.dtype(atom) == half:
            return atom
        copy = equations.retyped(atom, half)
        if isinstance(atom, Literal):
            return Literal(np.asarray(atom.val).astype(half), copy.aval)
        if (atom, half) not in self._copies:
            self._copies[atom, half] = copy
            self.eqns.append(equations.conversion(eqn, atom, copy))
        return self._copies[atom, half]
