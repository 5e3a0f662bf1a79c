"""Partially evaluates a traced model, with expressions in place of its weights.

An equation whose operands are all constant is not run, but builds a new expression. Any other
equation is run, on arrays that an `Evaluator` computes from the stored ones. Without an evaluator
the run is a dry run on zeros, which records the BatchNorms, embedding tables and expressions that
the model uses.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from mpjax._src.compat import jax_internals
from mpjax._src.fp8 import quantization
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.inference import expressions, folding
from mpjax._src.inference.expressions import Evaluator, Expression, Scan
from mpjax._src.ir import analysis, equations, evaluation, normal_form
from mpjax._src.ir.calls import Body, bodies
from mpjax._src.ir.graph import Graph, Place, Role
from mpjax._src.ir.regions import MINIMAL, Origin, as_parameters, under_policy
from mpjax._src.util.dtypes import FLOAT32, HALF, DType

Value: TypeAlias = Expression | Array


class Plan(NamedTuple):
    """The choices that depend on the weights' values, as (expression key, dtype) pairs."""

    folded: frozenset[tuple[str, DType | None]] = frozenset()  # kernels that absorb a norm
    # Kernels that absorb only a power of two of the norm's scale.
    rebalanced: frozenset[tuple[str, DType | None]] = frozenset()
    half_tables: frozenset[tuple[str, DType | None]] = frozenset()  # embeddings stored in half


class Usage:
    """The BatchNorms, tables and expressions that a run has met, from which a `Plan` is made."""

    def __init__(self) -> None:
        # Each BatchNorm, with its layer's kernel and the dtype in which the kernel is stored.
        self.norms: list[tuple[folding.Norm, Expression | None, DType | None]] = []
        self.tables: list[tuple[Expression, DType]] = []
        # For each kernel, the scales that it is used with; `None` for a use without one.
        self.uses: dict[str, set[str | None]] = collections.defaultdict(set)
        self.needed: list[Expression] = []  # the expressions that other equations read


class _Values(evaluation.Environment):
    def literal(self, atom: Literal) -> Expression:
        return expressions.constant(atom.val, atom)


@dataclasses.dataclass(frozen=True)
class PartialEvaluator:
    """Runs one jaxpr. Each loop body and branch in it gets an instance of its own."""

    jaxpr: jax_internals.AnyJaxpr
    plan: Plan
    evaluator: Evaluator | None = None
    usage: Usage = dataclasses.field(default_factory=Usage)
    place: Place = dataclasses.field(default_factory=Place)
    depth: int = 0

    @functools.cached_property
    def graph(self) -> Graph:
        """The jaxpr with its calls inlined, and with the dtype that each matmul will get."""
        inlines = normal_form.is_plain_when_not_differentiated
        form = normal_form.normalize_uncached(self.jaxpr, self.place.region, inlines)
        return analysis.analyze(form, self.place)

    def __call__(self, inputs: Sequence[Value]) -> list[Array]:
        flat, consts = self.graph.original, jax_internals.consts_of(self.jaxpr)
        values = _Values(flat.invars, inputs)
        for var, const in zip(flat.constvars, consts, strict=True):
            is_live = isinstance(const, jax.core.Tracer | jax.Ref)
            values[var] = const if is_live else expressions.constant(const, var)
        varying = []
        for eqn in flat.eqns:
            operands = [values.get(var) for var in equations.variables(eqn.invars)]
            if all(isinstance(x, Expression) for x in operands) and _is_pure(eqn):
                values.run([eqn], self._constant_results)
            else:
                varying.append(eqn)
        norms = {}
        for norm in folding.find_norms(self.graph, varying, values):
            if any(map(self.graph.is_minimal, filter(None, (*norm.eqns, norm.matmul)))):
                self.usage.norms.append((dataclasses.replace(norm, obstacle=MINIMAL), None, None))
            else:
                norms[norm.eqns[-1]] = norm
        absorbed = {eqn for norm in norms.values() for eqn in (*norm.eqns, norm.matmul)}
        for eqn in varying:
            if eqn in norms:
                values[eqn.outvars[0]] = self._normalise(norms[eqn], values)
            elif eqn not in absorbed:
                values.run([eqn], self._apply)
        return list(map(self._to_array, values.read(flat.outvars)))

    def _to_array(self, value: Value) -> Array:
        """Turns a value into an array, for an equation that runs at every call."""
        if not isinstance(value, Expression):
            return value
        if self.evaluator is not None:
            return self.evaluator(value)
        if not value.weights:
            return Evaluator({})(value)
        self.usage.needed.append(value)
        return jnp.zeros(value.shape, value.dtype)

    def _constant_results(self, eqn: JaxprEqn, operands: list[Expression]) -> list[Expression]:
        if (table := self._half_table(eqn, operands)) is None:
            return expressions.equation_results(eqn, operands)
        (rows,) = expressions.equation_results(eqn, [table, *operands[1:]])
        rows = dataclasses.replace(rows, dtype=table.dtype)
        return [expressions.derived("widen", (), lambda x: x.astype(FLOAT32), [rows], rows.shape)]

    def _half_table(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Expression | None:
        """The half copy of an embedding table, if the equation looks up rows in one."""
        if eqn.primitive.name != "gather" or not _has_weights(table := operands[0]):
            return None
        region, sizes = self.graph.region(eqn), tuple(eqn.params["slice_sizes"])
        takes_rows = len(table.shape) == 2 and sizes == (1, table.shape[1])
        if not (takes_rows and region.is_half and table.dtype == FLOAT32) or region.is_minimal:
            return None
        if not _is_exact(eqn.params["fill_value"], half := region.compute):
            return None
        self.usage.tables.append((table, half))
        is_planned = (table.key, half) in self.plan.half_tables
        return expressions.in_dtype(table, half) if is_planned else None

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        """Runs an equation that depends on the input."""
        if _can_enter(eqn) and any(map(_has_weights, operands)):
            enter = {"cond": self._cond, "scan": self._scan, "while": self._while}
            with jax_internals.context_of(eqn):
                return enter[eqn.primitive.name](eqn, operands)
        for operand in filter(_has_weights, operands):
            self.usage.uses[operand.without_layout().key].add(None)
        if (table := self._half_table(eqn, operands)) is not None:
            arrays = [self._to_array(each) for each in (table, *operands[1:])]
            return [jax_internals.apply_equation(eqn, arrays)[0].astype(FLOAT32)]
        return self._call(eqn, operands)

    def _call(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        """Binds an equation. A matmul gets its kernel from the half or fp8 copy."""
        quantized, half = self._quantized_weight(eqn, operands), self._half_dtype(eqn)

        def array(index: int, operand: Value) -> Array:
            if index < 2 and _has_weights(operand) and operand.dtype in (*HALF, FLOAT32):
                if index == quantized:
                    return as_parameters(self._dequantized(eqn, index, operand))
                if half is not None:  # the rewrite cancels this upcast against its own cast
                    kernel = self._to_array(expressions.in_dtype(operand, half))
                    return as_parameters(kernel.astype(operand.dtype))
            return self._to_array(operand)

        arrays, region = [array(*each) for each in enumerate(operands)], self.graph.region(eqn)
        if half and region.policy.format and quantized is None and any(map(_has_weights, operands)):
            # Turn fp8 off here. Once the kernel is stored, the rewrite could not tell that it was
            # computed from several weights, and would quantise it.
            policy = dataclasses.replace(region.policy, format=None)
            eqn = under_policy(eqn, policy, Origin.INFERENCE)
        return jax_internals.apply_equation(eqn, arrays)

    def _quantized_weight(self, eqn: JaxprEqn, operands: Sequence[Value]) -> int | None:
        """The index of the operand that the rewrite will quantise as a weight, if any."""
        if not (self.graph.treatment(eqn) and self.graph.region(eqn).policy.format):
            return None
        # The graph may not know which operand is a parameter, but the expressions do.
        roles = [
            (Role.PARAMETERS if _has_weights(each) else Role.DATA)
            | self.graph.role(atom) & Role.COMBINED
            for each, atom in zip(operands, eqn.invars, strict=True)
        ]
        return fp8_rewrite.choose(self.graph, eqn, roles).weight

    def _dequantized(self, eqn: JaxprEqn, side: int, kernel: Expression) -> Array:
        """Returns the dequantised value of a kernel that is stored in fp8.

        Its contracted axes are stored last, because otherwise XLA would transpose it.
        """
        summed = equations.dot_dimensions(eqn)[0][side]
        order = (*(n for n in range(len(kernel.shape)) if n not in summed), *summed)
        quantizer = quantization.operand_quantizer(eqn, side, is_weight=True)
        parts = map(self._to_array, expressions.quantized(kernel, order, quantizer))
        back = (each.transpose(np.argsort(order)) for each in parts)
        return quantization.dequantize_p.bind(*back, dtype=kernel.dtype)

    def _half_dtype(self, eqn: JaxprEqn) -> DType | None:
        """The dtype in which the policy runs an equation, if it is a matmul that it converts."""
        treatment = self.graph.treatment(eqn)
        return treatment.half if treatment else None

    def _normalise(self, norm: folding.Norm, values: _Values) -> Array:
        """Runs a BatchNorm together with its layer, folded as far as the plan says."""
        scale: Expression | None = norm.scale
        if norm.matmul is None:
            self.usage.norms.append((norm, None, None))
            (result,) = values.read([norm.source])
        else:
            operands = values.read(norm.matmul.invars)
            kernel, half = operands[norm.side], self._half_dtype(norm.matmul)
            if self._quantized_weight(norm.matmul, operands) is not None:
                half = quantization.OPERANDS.dtype
            self.usage.norms.append((norm, kernel, half))
            self.usage.uses[kernel.without_layout().key].add(norm.scale.key)
            folded = folding.scaled_kernel(kernel, norm.kernel_axis, norm.scale)
            if (folded.key, half) in self.plan.folded:
                operands[norm.side], scale = folded, None
            elif (folded.key, half) in self.plan.rebalanced:
                power, scale = folding.split_scale(kernel, norm.kernel_axis, norm.scale)
                operands[norm.side] = folding.scaled_kernel(kernel, norm.kernel_axis, power)
            (result,) = self._call(norm.matmul, operands)
        shape = [-1 if axis == norm.axis else 1 for axis in range(-result.ndim, 0)]
        with jax_internals.context_of(norm.eqns[-1]):
            if scale is not None:
                result = result * self._to_array(scale).reshape(shape)
            result = result + self._to_array(norm.shift).reshape(shape)
        for eqn in norm.moves:
            (result,) = jax_internals.apply_equation(eqn, [result])
        return result

    def _run_body(
        self, eqn: JaxprEqn, body: Body, operands: list[Value], *steps: tuple[Scan, Array]
    ) -> list[Array]:
        """Runs one of an equation's jaxprs, on those of `operands` that it takes."""
        evaluator = self.evaluator and self.evaluator.inside(dict(steps))
        place = analysis.place_inside(self.graph, eqn, body)
        run = PartialEvaluator(body.jaxpr, self.plan, evaluator, self.usage, place, self.depth + 1)
        return run([operands[n] for n in body.operands or ()])

    def _scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        """Scans over an index in place of stacked weights, so their slices stay expressions."""
        fixed, carried = jax_internals.scan_operand_counts(eqn)
        first, loop = fixed + carried, Scan(self.depth, eqn.params["length"])

        def body(*given: Array) -> list[Array]:
            step, *sliced = given[first:]
            pairs = zip(operands[first:], sliced, strict=True)
            items = [expressions.scan_slice(x, loop) if _has_weights(x) else y for x, y in pairs]
            return self._run_body(eqn, next(bodies(eqn)), [*given[:first], *items], (loop, step))

        start = [self._to_array(each) for each in operands[fixed:first]]
        xs = [None if _has_weights(x) else self._to_array(x) for x in operands[first:]]
        return evaluation.scan(eqn, body, [*operands[:fixed], *start, jnp.arange(loop.length), *xs])

    def _while(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        test, body = sorted(bodies(eqn), key=lambda each: each.gives_results)
        count = len(operands) - len(eqn.outvars)
        return lax.while_loop(
            lambda carry: self._run_body(eqn, test, [*operands[:count], *carry])[0],
            lambda carry: self._run_body(eqn, body, [*operands[:count], *carry]),
            [self._to_array(each) for each in operands[count:]],
        )

    def _cond(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        branches = [functools.partial(self._run_body, eqn, body, operands) for body in bodies(eqn)]
        if (platforms := eqn.params.get("branches_platforms")) is None:
            return lax.switch(self._to_array(operands[0]), branches)
        # `lax.switch` would lower every branch, including those that this platform cannot lower.
        pairs = zip(platforms, branches, strict=True)
        by_platform = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(**by_platform)


def _can_enter(eqn: JaxprEqn) -> bool:
    """Whether an equation is control flow that can be rebuilt around new bodies."""
    if eqn.primitive.name == "while":
        # Under `vmap` each example has its own condition, which `lax.while_loop` does not take.
        return not eqn.params["cond_jaxpr"].out_avals[0].shape
    return eqn.primitive.name in ("scan", "cond")


def _is_exact(fill_value: float | None, half: DType) -> bool:
    """Whether a gather's fill value is the same in `half`."""
    if fill_value is None or math.isnan(fill_value):
        return True
    with np.errstate(over="ignore"):
        return float(np.array(fill_value).astype(half)) == float(fill_value)


def _has_weights(value: Value) -> TypeGuard[Expression]:
    return isinstance(value, Expression) and bool(value.weights)


def _is_pure(eqn: JaxprEqn) -> bool:
    """Whether an equation may be computed once, ahead of time."""
    gives_arrays = all(map(equations.is_array, eqn.outvars))
    return gives_arrays and not eqn.effects and expressions.can_be_folded(eqn)
