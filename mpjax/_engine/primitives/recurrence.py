"""A scan whose derivative with respect to some weights is taken outside the loop.

If each turn computes `y = x @ w`, a change of `w` acts as an offset `x @ dw` added to each `y`. So
the rule linearizes the loop in such offsets, and computes all of them in one matmul, whose
transpose is one matmul too. If the loop scans over `x`, then `dx @ w` joins the offset.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, DType
from mpjax._engine.primitives import half_matmul


class Product(NamedTuple):
    eqn: JaxprEqn  # a `half_matmul` in the body
    side: int  # its operand that is the same in every turn
    scanned: int | None  # the scan's operand whose slices are its other operand, if there is one

    @property
    def half(self) -> DType:
        return _type_of(self.eqn.invars[2]).dtype

    def in_every_turn(self, weight: Array, others: Array) -> Array:
        def in_one_turn(other: Array) -> Array:
            operands = (other, weight) if self.side else (weight, other)
            return half_matmul.bind(self.eqn.params["matmul"], self.half, *operands)

        return jax.vmap(in_one_turn)(others)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A function equal to `scan`, on the same operands."""

    scan: JaxprEqn
    hoisted: Sequence[JaxprEqn]  # the body's equations that make the weights
    products: Sequence[Product]
    # Whether the backward pass runs each turn again, which makes room for the turns' cotangents.
    recomputes: bool

    @jax_internals.transparent_higher_order_primitives()
    def __call__(self, *operands: Array) -> list[Array]:
        values = dict(zip(self._body.invars, operands, strict=True))
        for eqn in self.hoisted:
            results = jax_internals.apply_equation(eqn, _read(values, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))

        @jax.custom_jvp
        def recurrence(weights: list[Array], inputs: list[Array]) -> list[Array]:
            return self._loop(weights, inputs, inputs, {})[0]

        recurrence.defjvp(self._jvp, symbolic_zeros=True)
        weights = _read(values, [each.eqn.invars[each.side] for each in self.products])
        return recurrence(weights, _read(values, self._inputs))

    @property
    def _body(self) -> Any:
        return jax_internals.body_of(self.scan.params["jaxpr"])

    @property
    def _inputs(self) -> list[Any]:
        return [*self._body.invars, *(var for eqn in self.hoisted for var in eqn.outvars)]

    @jax_internals.transparent_higher_order_primitives()
    def _loop(
        self,
        weights: Sequence[Array],
        unperturbed: Sequence[Array],
        inputs: Sequence[Array],
        offsets: dict[int, Array],
    ) -> tuple[list[Array], dict[int, Array]]:
        """The scan's results, and each turn's other operand of the products with an offset."""
        consts, carried = jax_internals.scan_operand_counts(self.scan)
        first_scanned, count = consts + carried, len(self._body.invars)
        numbers = {each.eqn: n for n, each in enumerate(self.products)}
        hoisted = set(self.hoisted)
        copies = [w.astype(each.half) for w, each in zip(weights, self.products, strict=True)]

        def turn(carry: list[Array], sliced: Any) -> Any:
            xs, given, offset = sliced
            known = *inputs[:consts], *carry, *xs, *inputs[count:]
            values, others = dict(zip(self._inputs, known, strict=True)), {}
            for eqn in (eqn for eqn in self._body.eqns if eqn not in hoisted):
                operands = _read(values, eqn.invars)
                if (n := numbers.get(eqn)) is not None:
                    side, scanned = self.products[n][1:]
                    operands[side], operands[side + 2] = weights[n], copies[n]
                    if scanned is not None:
                        operands[1 - side] = operands[3 - side] = given[scanned]
                    elif n in offset:
                        others[n] = operands[3 - side]
                results = jax_internals.apply_equation(eqn, operands)
                results = [_plus_zeros(results[0], offset[n])] if n in offset else results
                values.update(zip(eqn.outvars, results, strict=True))
            outputs = _read(values, self._body.outvars)
            return outputs[:carried], (outputs[carried:], others)

        given = {p.scanned: unperturbed[p.scanned] for p in self.products if p.scanned is not None}
        carry, (ys, others) = lax.scan(
            jax.checkpoint(turn, prevent_cse=False) if offsets and self.recomputes else turn,
            list(inputs[consts:first_scanned]),
            (list(inputs[first_scanned:count]), given, offsets),
            **{name: self.scan.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *ys], others

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        weights, inputs = primals
        weight_changes, changes = (
            {n: tangent for n, tangent in enumerate(group) if not isinstance(tangent, SymbolicZero)}
            for group in tangents
        )
        zeros = {
            n: jnp.zeros((self.scan.params["length"], *out.shape), out.dtype)
            for n, each in enumerate(self.products)
            for out in [_type_of(each.eqn.outvars[0])]
            if n in weight_changes or each.scanned in changes
        }

        def perturbed(moving: dict[int, Array], offsets: dict[int, Array]) -> Any:
            moved = [moving.get(n, value) for n, value in enumerate(inputs)]
            return self._loop(weights, inputs, moved, offsets)

        start = {n: inputs[n] for n in changes}
        results, linear, others = jax.linearize(perturbed, start, zeros, has_aux=True)
        # Widened once, so that the cotangents from all its products are summed in fp32.
        widened = functools.cache(lambda n: changes[n].astype(FLOAT32))
        offsets = {}
        for n in zeros:
            product, terms = self.products[n], []
            if n in weight_changes:
                operand = others[n] if product.scanned is None else inputs[product.scanned]
                terms.append(product.in_every_turn(weight_changes[n], operand))
            if product.scanned in changes:
                terms.append(product.in_every_turn(weights[n], widened(product.scanned)))
            offsets[n] = functools.reduce(operator.add, terms)
        return results, linear(changes, offsets)


@jax.custom_jvp
def _plus_zeros(value: Array, _zeros: Array) -> Array:
    """It reads only their tangent, so the zeros are never made or saved."""
    return value


_plus_zeros.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _type_of(atom: Any) -> ShapedArray:
    return atom.aval


def _read(values: dict[Any, Array], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]
