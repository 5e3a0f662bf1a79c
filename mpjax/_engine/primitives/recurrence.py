"""A scan whose derivative with respect to some weights is taken outside the loop.

If each turn computes `y = x @ w`, a change of `w` acts as an offset `x @ dw` added to each `y`. So
the rule linearizes the loop in such offsets, and computes all of them in one matmul, whose
transpose is one matmul too. If the loop scans over `x`, then `dx @ w` joins the offset.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, DType
from mpjax._engine.environment import Environment, evaluate
from mpjax._engine.primitives import half_matmul
from mpjax._engine.primitives.identities import remat_barrier_p

Numbered: TypeAlias = dict[int, Array]  # by the index of a product or an operand
Turn: TypeAlias = tuple[list[Array], tuple[list[Array], Numbered]]


class Product(NamedTuple):
    eqn: JaxprEqn  # a `half_matmul` in the body
    side: int  # its operand that is the same in every turn
    scanned: int | None  # the scan's operand whose slices are its other operand, if there is one

    @property
    def half(self) -> DType:
        return cast(ShapedArray, self.eqn.invars[2].aval).dtype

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
        values = Environment(self._body.invars, operands)
        values.run(self.hoisted)

        @jax.custom_jvp
        def recurrence(weights: list[Array], inputs: list[Array]) -> list[Array]:
            return self._loop(weights, inputs, inputs, {})[0]

        recurrence.defjvp(self._jvp, symbolic_zeros=True)
        weights = values.read(each.eqn.invars[each.side] for each in self.products)
        return recurrence(weights, values.read(self._inputs))

    @property
    def _body(self) -> Jaxpr:
        return jax_internals.body_of(self.scan.params["jaxpr"])

    @property
    def _inputs(self) -> list[Var]:
        return [*self._body.invars, *(var for eqn in self.hoisted for var in eqn.outvars)]

    @jax_internals.transparent_higher_order_primitives()
    def _loop(
        self,
        weights: Sequence[Array],
        unperturbed: Sequence[Array],
        inputs: Sequence[Array],
        offsets: Numbered,
    ) -> tuple[list[Array], Numbered]:
        """The scan's results, and each turn's other operand of the products with an offset."""
        consts, carried = jax_internals.scan_operand_counts(self.scan)
        first_scanned, count = consts + carried, len(self._body.invars)
        numbers = {each.eqn: n for n, each in enumerate(self.products)}
        hoisted = set(self.hoisted)
        copies = [w.astype(each.half) for w, each in zip(weights, self.products, strict=True)]
        recomputes = bool(offsets) and self.recomputes

        def turn(carry: list[Array], sliced: tuple[list[Array], Numbered, Numbered]) -> Turn:
            (xs, given, offset), others = sliced, {}

            def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
                if (n := numbers.get(eqn)) is None:
                    return (_inlined if recomputes else jax_internals.apply_equation)(eqn, operands)
                side, scanned = self.products[n][1:]
                operands[side], operands[side + 2] = weights[n], copies[n]
                if scanned is not None:
                    operands[1 - side] = operands[3 - side] = given[scanned]
                elif n in offset:
                    others[n] = operands[3 - side]
                results = jax_internals.apply_equation(eqn, operands)
                return [_plus_zeros(results[0], offset[n])] if n in offset else results

            values = Environment(self._inputs, (*inputs[:consts], *carry, *xs, *inputs[count:]))
            values.run((eqn for eqn in self._body.eqns if eqn not in hoisted), apply)
            outputs = values.read(self._body.outvars)
            return outputs[:carried], (outputs[carried:], others)

        given = {p.scanned: unperturbed[p.scanned] for p in self.products if p.scanned is not None}
        scanned: Turn = lax.scan(
            jax.checkpoint(turn, prevent_cse=False) if recomputes else turn,
            list(inputs[consts:first_scanned]),
            (list(inputs[first_scanned:count]), given, offsets),
            **{name: self.scan.params[name] for name in ("length", "reverse", "unroll")},
        )
        carry, (ys, others) = scanned
        return [*carry, *ys], others

    def _jvp(
        self, primals: Sequence[list[Array]], tangents: Sequence[list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        weights, inputs = primals
        weight_changes, changes = (
            {n: tangent for n, tangent in enumerate(group) if not isinstance(tangent, SymbolicZero)}
            for group in tangents
        )
        zeros = {
            n: jnp.zeros((self.scan.params["length"], *out.shape), out.dtype)
            for n, each in enumerate(self.products)
            for out in [cast(ShapedArray, each.eqn.outvars[0].aval)]
            if n in weight_changes or each.scanned in changes
        }

        def perturbed(moving: Numbered, offsets: Numbered) -> tuple[list[Array], Numbered]:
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


def _inlined(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """In a turn that runs again whole, checkpoints save nothing and barriers split kernels."""
    if eqn.primitive is primitives.remat_p:
        return evaluate(eqn.params["jaxpr"], operands, _inlined)
    is_barrier = eqn.primitive is remat_barrier_p
    return operands if is_barrier else jax_internals.apply_equation(eqn, operands)
