"""Running a traced model on stored values, in place of its weights."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.fp8 import quantization
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.inference import expressions, folding
from mpjax._src.inference.expressions import Evaluator, Known, Scan
from mpjax._src.inference.folding import Norm
from mpjax._src.ir import analysis, calls, dots, equations, evaluation, normal_form
from mpjax._src.ir.graph import Graph, Place, Role
from mpjax._src.ir.regions import MINIMAL, Origin, as_parameters, under_policy
from mpjax._src.util.dtypes import FLOAT32, HALF, DType

Value: TypeAlias = Known | Array


class Plan(NamedTuple):
    """The choices that depend on the values of the weights, each for a key and a half dtype."""

    folded: frozenset[tuple[str, DType | None]] = frozenset()  # scaled kernels
    rebalanced: frozenset[tuple[str, DType | None]] = frozenset()  # those that do not fit
    half_tables: frozenset[tuple[str, DType | None]] = frozenset()


class Survey:
    """What a run met and needed."""

    def __init__(self) -> None:
        self.norms: list[tuple[Norm, Known | None, DType | None]] = []
        self.tables: list[tuple[Known, DType]] = []
        # For each kernel, the scales that it is used with; `None` for a use without one.
        self.uses: dict[str, set[str | None]] = collections.defaultdict(set)
        self.needed: list[Known] = []


@dataclasses.dataclass(frozen=True)
class Runner:
    """Without an evaluator it only surveys, and runs on zeros."""

    plan: Plan
    evaluator: Evaluator | None
    survey: Survey = dataclasses.field(default_factory=Survey)
    depth: int = 0

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value], place: Place) -> list[Array]:
        form = normal_form.normalize_uncached(
            jaxpr, place.region, normal_form.is_plain_when_not_differentiated
        )
        graph = analysis.analyze(form, place)
        frame = _Frame(self.plan, self.evaluator, self.survey, self.depth, graph=graph)
        return frame.evaluate(jax_internals.consts_of(jaxpr), inputs)


class _Values(evaluation.Environment):
    def literal(self, atom: Literal) -> Known:
        return expressions.constant(atom.val, atom)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Frame(Runner):
    """The run of one jaxpr. The engine's graph says which of its matmuls will be converted."""

    graph: Graph

    def evaluate(self, consts: Sequence[object], inputs: Sequence[Value]) -> list[Array]:
        flat = self.graph.original
        values = _Values(flat.invars, inputs)
        for var, const in zip(flat.constvars, consts, strict=True):
            is_live = isinstance(const, jax.core.Tracer | jax.Ref)
            values[var] = const if is_live else expressions.constant(const, var)
        varying = []
        for eqn in flat.eqns:
            is_known = (isinstance(values.get(v), Known) for v in equations.variables(eqn.invars))
            if _is_pure(eqn) and all(is_known):
                values.run([eqn], self._known_results)
            else:
                varying.append(eqn)
        norms = {}
        for norm in folding.find_norms(self.graph, varying, values):
            if any(map(self.graph.is_minimal, filter(None, (*norm.eqns, norm.matmul)))):
                self.survey.norms.append((dataclasses.replace(norm, obstacle=MINIMAL), None, None))
            else:
                norms[norm.eqns[-1]] = norm
        absorbed = {eqn for norm in norms.values() for eqn in (*norm.eqns, norm.matmul)}
        for eqn in varying:
            if eqn in norms:
                values[eqn.outvars[0]] = self._normalise(norms[eqn], values)
            elif eqn not in absorbed:
                values.run([eqn], self._apply)
        return list(map(self._array, values.read(flat.outvars)))

    def _array(self, value: Value) -> Array:
        if not isinstance(value, Known):
            return value
        if self.evaluator is not None:
            return self.evaluator(value)
        if not value.weights:
            return Evaluator({})(value)
        self.survey.needed.append(value)
        return jnp.zeros(value.shape, value.dtype)

    def _known_results(self, eqn: JaxprEqn, operands: list[Known]) -> list[Known]:
        if (table := self._half_table(eqn, operands)) is None:
            return expressions.results_of(eqn, operands)
        (rows,) = expressions.results_of(eqn, [table, *operands[1:]])
        rows = dataclasses.replace(rows, dtype=table.dtype)
        wide = expressions.derived(
            "widen", (), lambda x: x.astype(FLOAT32), [rows], rows.shape, FLOAT32
        )
        return [wide]

    def _half_table(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Known | None:
        """The half copy of an embedding table, if the equation looks up rows in one."""
        if eqn.primitive.name != "gather" or not _has_weights(table := operands[0]):
            return None
        region = self.graph.region(eqn)
        sizes = tuple(eqn.params["slice_sizes"])
        takes_rows = len(table.shape) == 2 and sizes == (1, table.shape[1])
        if not (takes_rows and region.is_half and table.dtype == FLOAT32) or region.is_minimal:
            return None
        half = region.compute
        if not _is_exact(eqn.params["fill_value"], half):
            return None
        self.survey.tables.append((table, half))
        return (
            expressions.in_dtype(table, half)
            if (table.key, half) in self.plan.half_tables
            else None
        )

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        if _can_enter(eqn) and any(map(_has_weights, operands)):
            enter = {"cond": self._cond, "scan": self._scan, "while": self._while}
            with jax_internals.context_of(eqn):
                return enter[eqn.primitive.name](eqn, operands)
        for operand in filter(_has_weights, operands):
            self.survey.uses[operand.without_layout().key].add(None)
        if (table := self._half_table(eqn, operands)) is not None:
            arrays = [self._array(each) for each in (table, *operands[1:])]
            return [jax_internals.apply_equation(eqn, arrays)[0].astype(FLOAT32)]
        return self._call(eqn, operands)

    def _call(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        quantized, half = self._quantized_weight(eqn, operands), self._half_of(eqn)

        def array(index: int, operand: Value) -> Array:
            if index < 2 and _has_weights(operand) and operand.dtype in (*HALF, FLOAT32):
                if index == quantized:
                    return as_parameters(self._dequantized(eqn, index, operand))
                if half is not None:  # the engine takes the half array back out of this cast
                    kernel = self._array(expressions.in_dtype(operand, half))
                    return as_parameters(kernel.astype(operand.dtype))
            return self._array(operand)

        arrays, region = [array(*each) for each in enumerate(operands)], self.graph.region(eqn)
        if half and region.policy.format and quantized is None and any(map(_has_weights, operands)):
            # Once it is stored, the engine could not tell that the kernel was made from several.
            policy = dataclasses.replace(region.policy, format=None)
            eqn = under_policy(eqn, policy, Origin.INFERENCE)
        return jax_internals.apply_equation(eqn, arrays)

    def _quantized_weight(self, eqn: JaxprEqn, operands: Sequence[Value]) -> int | None:
        """The graph may not know which operand is a parameter, but the engine will."""
        if not (self.graph.treatment(eqn) and self.graph.region(eqn).policy.format):
            return None
        roles = [
            (Role.PARAMETERS if _has_weights(each) else Role.DATA)
            | self.graph.role(atom) & Role.COMBINED
            for each, atom in zip(operands, eqn.invars, strict=True)
        ]
        return fp8_rewrite.choose(self.graph, eqn, roles).weight

    def _dequantized(self, eqn: JaxprEqn, side: int, kernel: Known) -> Array:
        """It is stored with its summed axes last, or XLA would transpose it for every call."""
        dimensions, rank = dots.dot_dimensions(eqn), len(kernel.shape)
        order = (*(n for n in range(rank) if n not in dimensions[0][side]), *dimensions[0][side])
        quantizer = quantization.operand_quantizer(eqn, side, is_weight=True)
        parts = map(self._array, expressions.quantized(kernel, order, quantizer))
        back = (each.transpose(np.argsort(order)) for each in parts)
        return quantization.dequantize_p.bind(*back, dtype=kernel.dtype)

    def _half_of(self, eqn: JaxprEqn) -> DType | None:
        treatment = self.graph.treatment(eqn)
        return treatment.half if treatment else None

    def _normalise(self, norm: Norm, values: _Values) -> Array:
        scale: Known | None = norm.scale
        if norm.matmul is None:
            self.survey.norms.append((norm, None, None))
            (result,) = values.read([norm.source])
        else:
            operands = values.read(norm.matmul.invars)
            kernel, half = operands[norm.side], self._half_of(norm.matmul)
            if self._quantized_weight(norm.matmul, operands) is not None:
                half = quantization.OPERANDS.dtype
            self.survey.norms.append((norm, kernel, half))
            self.survey.uses[kernel.without_layout().key].add(norm.scale.key)
            folded = folding.scaled(kernel, norm.kernel_axis, norm.scale)
            if (folded.key, half) in self.plan.folded:
                operands[norm.side], scale = folded, None
            elif (folded.key, half) in self.plan.rebalanced:
                power, scale = folding.split_scale(kernel, norm.kernel_axis, norm.scale)
                operands[norm.side] = folding.scaled(kernel, norm.kernel_axis, power)
            (result,) = self._call(norm.matmul, operands)
        shape = [-1 if axis == norm.axis else 1 for axis in range(-result.ndim, 0)]
        with jax_internals.context_of(norm.eqns[-1]):
            if scale is not None:
                result = result * self._array(scale).reshape(shape)
            result = result + self._array(norm.shift).reshape(shape)
        for eqn in norm.moves:
            (result,) = jax_internals.apply_equation(eqn, [result])
        return result

    def _run_body(
        self, eqn: JaxprEqn, jaxpr: AnyJaxpr, inputs: list[Value], steps: Mapping[Scan, Array]
    ) -> list[Array]:
        body = next(body for body in calls.bodies(eqn) if body.jaxpr is jaxpr)
        evaluator = self.evaluator and self.evaluator.inside(steps)
        inner = Runner(self.plan, evaluator, self.survey, self.depth + 1)
        return inner.run(jaxpr, inputs, analysis.place_inside(self.graph, eqn, body))

    def _scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        fixed, carried = jax_internals.scan_operand_counts(eqn)
        first, loop = fixed + carried, Scan(self.depth, eqn.params["length"])

        def body(*given: Array) -> list[Array]:
            step, *sliced = given[first:]
            pairs = zip(operands[first:], sliced, strict=True)
            items = [expressions.step_of(x, loop) if _has_weights(x) else item for x, item in pairs]
            return self._run_body(eqn, eqn.params["jaxpr"], [*given[:first], *items], {loop: step})

        start = [self._array(each) for each in operands[fixed:first]]
        xs = [None if _has_weights(x) else self._array(x) for x in operands[first:]]
        return evaluation.scan(eqn, body, [*operands[:fixed], *start, jnp.arange(loop.length), *xs])

    def _while(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        params, first = eqn.params, eqn.params["cond_nconsts"]
        second = first + params["body_nconsts"]
        return lax.while_loop(
            lambda x: self._run_body(eqn, params["cond_jaxpr"], [*operands[:first], *x], {})[0],
            lambda x: self._run_body(eqn, params["body_jaxpr"], [*operands[first:second], *x], {}),
            [self._array(each) for each in operands[second:]],
        )

    def _cond(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        branches = [
            lambda branch=branch: self._run_body(eqn, branch, operands[1:], {})
            for branch in eqn.params["branches"]
        ]
        if (platforms := eqn.params.get("branches_platforms")) is None:
            return lax.switch(self._array(operands[0]), branches)
        # A switch would lower every branch, also those that this platform cannot.
        pairs = zip(platforms, branches, strict=True)
        return lax.platform_dependent(
            **{name: branch for names, branch in pairs for name in names or ["default"]}
        )


def _can_enter(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "while":
        # Under `vmap` each example has its own condition, which `lax.while_loop` does not take.
        return not eqn.params["cond_jaxpr"].out_avals[0].shape
    return eqn.primitive.name in ("scan", "cond")


def _is_exact(fill_value: float | None, half: DType) -> bool:
    if fill_value is None or math.isnan(fill_value):
        return True
    with np.errstate(over="ignore"):
        return float(np.array(fill_value).astype(half)) == float(fill_value)


def _has_weights(value: Value) -> TypeGuard[Known]:
    return isinstance(value, Known) and bool(value.weights)


def _is_pure(eqn: JaxprEqn) -> bool:
    return (
        all(map(equations.is_array, eqn.outvars))
        and not eqn.effects
        and expressions.can_be_known(eqn)
    )
