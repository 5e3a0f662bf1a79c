"""Computing the gradient of a recurrent weight as one matmul after the loop.

    h = scan[h -> tanh (half_matmul h w)] w h   ->   h = custom_jvp_call[the same scan] w h

Autodiff would add each iteration's product into an fp32 sum, and so read and write an array of the
weight's size every time. But if each iteration computes `y = x @ w`, a change of `w` acts as an
offset `x @ dw` added to each `y`. So the custom rule linearizes the loop in such offsets, and
computes all of them in one matmul, whose transpose is one matmul too. If the loop scans over `x`,
then `dx @ w` is part of the offset as well.

This method saves values for each iteration, as reverse mode must do anyway. Forward mode need not
save them, so it computes its tangents in the usual way, and XLA drops the offsets.

It applies where each iteration's result is no larger than the weight, and the body has only matmuls
and plain arithmetic. To make room for the stacked cotangents, a body that has no other matmuls
saves only its inputs, and runs again in the backward pass.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives
from jax.interpreters import ad, batching

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, tangent_dtype
from mpjax._src.fp16 import Scaler, scaler
from mpjax._src.ir import calls, equations, evaluation, kinds
from mpjax._src.ir.define import computed_as, define, nonzero, to
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.passes import half_matmul
from mpjax._src.passes.half_matmul import half_matmul_p
from mpjax._src.passes.remat import remat_barrier_p
from mpjax._src.passes.softmax import half_softmax_p
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, DType

Numbered: TypeAlias = dict[int, Any]  # keyed by the index of a product or an operand

_FIT_KINDS = Kind.MATMUL | Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION | Kind.DECISION
_FIT_PRIMITIVES = half_matmul_p, half_softmax_p, remat_barrier_p


class Product(NamedTuple):
    """A matmul in a scan's body whose weight is the same in every iteration."""

    eqn: JaxprEqn  # a `half_matmul` in the body
    side: int  # the index of the weight among the matmul's operands
    scanned: int | None  # the index of the scanned input that is the other operand, if there is one

    @property
    def half(self) -> DType:
        return equations.aval(self.eqn.invars[2]).dtype

    def stacked_tangent(self, side: int, weight: Array, others: Array) -> Array:
        """The tangents of this matmul's result in all iterations, stacked.

        The operand at `side` is a tangent, and `others` stacks the non-weight operand.
        """

        def in_one_iteration(other: Array) -> Array:
            tangent, known = (weight, other) if side == self.side else (other, weight)
            matmul, copy = self.eqn.params["matmul"], to(known, self.half)
            original = known if matmul.shared[1 - side] else copy
            return half_matmul.tangent_of(matmul, side, tangent, original, copy)

        return jax.vmap(in_one_iteration)(others)


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if eqn.primitive.name != "scan":
            continue
        body = jax_internals.body_of(eqn.params["jaxpr"])
        consts, carried = jax_internals.scan_operand_counts(eqn)
        invariant = _invariant(body, consts)
        scanned = {id(var): n for n, var in enumerate(body.invars) if n >= consts + carried}
        products = [
            Product(step, side, scanned.get(id(step.invars[3 - side])))
            for step in body.eqns
            for side in (0, 1)
            if _is_recurrent(step, side, invariant)
        ]
        if not products:
            continue
        if reason := _obstacle(eqn, body):
            edit.note(eqn, reason)
        elif not (products := [each for each in products if _pays(each)]):
            edit.note(eqn, "each iteration's output is larger than the weight")
        else:
            _defer(edit, eqn, body, products)


def _invariant(body: Jaxpr, consts: int) -> set[Var]:
    """The variables of a scan's body that are the same in every iteration."""
    invariant = set(body.invars[:consts])
    for eqn in body.eqns:
        if not eqn.effects and invariant.issuperset(equations.variables(eqn.invars)):
            invariant.update(eqn.outvars)
    return invariant


def _is_recurrent(eqn: JaxprEqn, side: int, invariant: set[Var]) -> bool:
    """Whether an equation multiplies a changing value by an invariant weight at `side`."""
    if eqn.primitive is not half_matmul_p or len(eqn.invars) != 4:
        return False
    weight, other = eqn.invars[side], eqn.invars[1 - side]
    return (
        isinstance(weight, Var)
        and isinstance(other, Var)
        and weight in invariant
        and other not in invariant
        and eqn.params["matmul"].op.name == "dot_general"
        and eqn.params["matmul"].weights[side]
    )


def _obstacle(eqn: JaxprEqn, body: Jaxpr) -> str | None:
    """Why a scan must keep JAX's own derivative, if it must."""
    if eqn.effects or body.is_high or body.constvars:
        return "the loop has side effects, or holds hijax values"
    if jax.export.is_symbolic_dim(length := eqn.params["length"]) or length < 2:
        return "the loop has a symbolic length, or fewer than two iterations"
    if any(jax_internals.has_typed_sharding(atom.aval) for atom in eqn.invars):
        return "its shardings are explicit, or it is under shard_map"
    if step := next(filter(None, map(_unfit_step, body.eqns)), None):
        return f"the loop's body contains {kinds.name_of(step)}"
    return None


def _unfit_step(eqn: JaxprEqn) -> JaxprEqn | None:
    """Returns `eqn` or an equation inside it that cannot be linearized before `vmap` batches it."""
    if calls.has_own_rule(eqn):
        return eqn
    if kinds.is_a(eqn, Kind.PLAIN | Kind.REMAT) or eqn.primitive.name == "custom_jvp_call":
        return next(filter(None, map(_unfit_step, calls.held_by(eqn))), None)
    is_fit = kinds.is_a(eqn, _FIT_KINDS) or eqn.primitive in _FIT_PRIMITIVES
    return None if is_fit or not any(map(equations.is_inexact, eqn.invars)) else eqn


def _pays(product: Product) -> bool:
    """Whether one iteration's cotangent is no larger than the weight, and so cheaper to store."""
    eqn = product.eqn
    return equations.size(eqn.outvars[0]) <= equations.size(eqn.invars[product.side])


def _defer(edit: Editor, eqn: JaxprEqn, body: Jaxpr, products: Sequence[Product]) -> None:
    """Replaces a scan with its `Recurrence`."""
    weights = [product.eqn.invars[product.side] for product in products]
    hoisted = equations.ancestors(body.eqns, weights)
    # Recomputing the body is cheap only if it has no matmuls other than `products`.
    cell = set(body.eqns).difference(hoisted)
    steps = (step for each in cell for step in calls.steps(each))
    count = sum(x.primitive is half_matmul_p or kinds.is_a(x, Kind.MATMUL) for x in steps)
    call = Recurrence(eqn, body, hoisted, products, recomputes=count == len(products))
    edit.replace(eqn).call(calls.with_our_rule(call), eqn.invars, eqn.outvars)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A function that computes the equation `scan`, with the rule in the module's docstring."""

    scan: JaxprEqn
    body: Jaxpr
    hoisted: Sequence[JaxprEqn]  # the body's equations that make the weights
    products: Sequence[Product]
    # Whether the backward pass recomputes the body, to make room for the stacked cotangents.
    recomputes: bool

    @jax_internals.transparent_higher_order_primitives()
    def __call__(self, *operands: Array) -> list[Array]:
        values = evaluation.Environment(self.body.invars, operands)
        values.run(self.hoisted)

        @jax.custom_jvp
        def recurrence(weights: list[Array], inputs: list[Array]) -> list[Array]:
            return self._loop(weights, inputs, inputs, {})[0]

        recurrence.defjvp(self._jvp, symbolic_zeros=True)
        weights = values.read(each.eqn.invars[each.side] for each in self.products)
        return recurrence(weights, values.read(self._inputs))

    @property
    def _inputs(self) -> list[Var]:
        return [*self.body.invars, *(var for eqn in self.hoisted for var in eqn.outvars)]

    @jax_internals.transparent_higher_order_primitives()
    def _loop(
        self,
        weights: Sequence[Array],
        unperturbed: Sequence[Array],
        inputs: Sequence[Array],
        offsets: Numbered,
    ) -> tuple[list[Array], Numbered]:
        """Runs the scan, with the offsets added to the results of their matmuls.

        Returns the scan's results, and the stacked non-weight operand of each of those matmuls,
        unless that operand is a scanned input.
        """
        count = len(self.body.invars)
        numbers = {each.eqn: n for n, each in enumerate(self.products)}
        hoisted = set(self.hoisted)
        copies = [to(w, each.half) for w, each in zip(weights, self.products, strict=True)]
        recurrent = [each for each in self.products if each.scanned is None]
        recomputes = bool(offsets) and self.recomputes

        def cell(*args: Any) -> list[Any]:
            (*sliced, given, offset), others = args, {}

            def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
                if (n := numbers.get(eqn)) is None:
                    return (_inlined if recomputes else jax_internals.apply_equation)(eqn, operands)
                side, scanned = self.products[n][1:]
                operands[side], operands[side + 2] = weights[n], copies[n]
                if scanned is not None:
                    operands[1 - side] = operands[3 - side] = given[scanned]
                elif n in offset:
                    others[n] = operands[3 - side]
                if recurrent == [self.products[n]] and self.products[n].half is STORED_FLOAT16:
                    # This matmul's input gradient becomes the fp32 carry of the backward loop. It
                    # is computed in fp32, since a cast would be a kernel of its own.
                    wide = dataclasses.replace(eqn.params["matmul"], weights=(True, True))
                    eqn = eqn.replace(params={"matmul": wide})
                results = jax_internals.apply_equation(eqn, operands)
                return [_plus_zeros(results[0], offset[n])] if n in offset else results

            values = evaluation.Environment(self._inputs, (*sliced, *inputs[count:]))
            values.run((eqn for eqn in self.body.eqns if eqn not in hoisted), apply)
            return [*values.read(self.body.outvars), others]

        given = {p.scanned: unperturbed[p.scanned] for p in self.products if p.scanned is not None}
        body = jax.checkpoint(cell, prevent_cse=False) if recomputes else cell
        *results, others = evaluation.scan(self.scan, body, [*inputs[:count], given, offsets])
        return results, others

    def _jvp(
        self, primals: Sequence[list[Array]], tangents: Sequence[list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        weights, inputs = primals
        weight_changes, changes = map(nonzero, tangents)
        zeros = {
            n: [jnp.zeros((self.scan.params["length"], *out.shape), x) for x in _stacked(out.dtype)]
            for n, each in enumerate(self.products)
            for out in [equations.aval(each.eqn.outvars[0])]
            if n in weight_changes or each.scanned in changes
        }

        def perturbed(active: Numbered, offsets: Numbered) -> tuple[list[Array], Numbered]:
            moved = [active.get(n, value) for n, value in enumerate(inputs)]
            return self._loop(weights, inputs, moved, offsets)

        start = {n: inputs[n] for n in changes}
        results, linear, others = jax.linearize(perturbed, start, zeros, has_aux=True)
        # Each tangent is upcast once, so that the cotangents from all its products are summed in
        # fp32.
        wide = functools.cache(lambda n: changes[n].astype(FLOAT32))
        offsets = {}
        for n in zeros:
            product, terms = self.products[n], []
            if n in weight_changes:
                operand = others[n] if product.scanned is None else inputs[product.scanned]
                terms.append(product.stacked_tangent(product.side, weight_changes[n], operand))
            if product.scanned in changes:
                change = wide(product.scanned)
                terms.append(product.stacked_tangent(1 - product.side, weights[n], change))
            offset = functools.reduce(operator.add, terms)
            gated = _gated([offset] * len(zeros[n]))
            offsets[n] = [to(x, z.dtype) for x, z in zip(gated, zeros[n], strict=True)]
        given, tree = jax.tree.flatten((weights, inputs, weight_changes, changes))
        forward_mode = functools.partial(self._forward_mode, tree)
        return results, computed_as(forward_mode, linear(changes, offsets), *given)

    def _forward_mode(self, tree: Any, *given: Array) -> list[Array]:
        """The same tangents as `_jvp` gives, with nothing saved for each iteration."""
        weights, inputs, *changes = jax.tree.unflatten(tree, given)

        def perturbed(*active: Numbered) -> list[Array]:
            new_weights, moved = (
                [given.get(n, x) for n, x in enumerate(values)]
                for given, values in zip(active, (weights, inputs), strict=True)
            )
            return self._loop(new_weights, moved, moved, {})[0]

        start = {n: weights[n] for n in changes[0]}, {n: inputs[n] for n in changes[1]}
        return jax.jvp(perturbed, start, tuple(changes))[1]


def _stacked(result: DType) -> list[DType]:
    """The dtypes of an offset, in which the backward pass will keep each iteration's cotangent.

    In fp16 the right dtype depends on whether the loss will be scaled, which is not yet known. So
    there is an fp32 and an fp16 offset, and XLA drops the unused one.
    """
    may_be_scaled = result is STORED_FLOAT16 and scaler.value is Scaler.NONE
    return [tangent_dtype(result), *([FLOAT16] if may_be_scaled else [])]


def _gated(offsets: list[Array]) -> list[Array]:
    """Routes the cotangent to the fp16 offset under a loss scale, and else to the fp32 one."""
    if len(offsets) == 1:
        return offsets
    return [gate_p.bind(to(x, FLOAT32), is_scaled=bool(n)) for n, x in enumerate(offsets)]


def _gate(x: Array, is_scaled: bool) -> Array:
    return lax.full_like(x, 0) if is_scaled else x


# With `is_scaled`, passes a cotangent only under a loss scale, and without it, only under none.
# Primal values and tangents pass only through a gate without `is_scaled`.
gate_p = define("gate", lambda _, x, is_scaled: _gate(x, is_scaled))
ad.defjvp(gate_p, lambda tangent, _, is_scaled: _gate(tangent, is_scaled))
ad.primitive_transposes[gate_p] = lambda cotangent, _, is_scaled: [
    cotangent if is_scaled == (scaler.value is Scaler.LOSS) else None
]
batching.defvectorized(gate_p)


@jax.custom_jvp
def _plus_zeros(value: Array, _zeros: list[Array]) -> Array:
    """Returns `value`, and adds the tangents of `_zeros` to its tangent.

    The zeros themselves are never read, so they are never allocated.
    """
    return value


_plus_zeros.defjvp(lambda primals, tangents: (primals[0], sum(_gated(tangents[1]), tangents[0])))


def _inlined(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """Applies an equation without its checkpoints and barriers, for a cell that is rerun whole."""
    if eqn.primitive is primitives.remat_p:
        return evaluation.evaluate(eqn.params["jaxpr"], operands, _inlined)
    is_barrier = eqn.primitive is remat_barrier_p
    return operands if is_barrier else jax_internals.apply_equation(eqn, operands)
