"""Finds the operation in which a NaN or inf that reaches the results first arises.

Masks hold -inf, and `where` discards NaN, so the first non-finite value in the program may be
harmless. One run therefore records the data flow, and the search goes back from the results through
values that are not finite.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.audit.comparison import Comparison, is_finite
from mpjax._src.audit.interpreter import Interpreter, Log, Scope, can_enter
from mpjax._src.audit.program import Program, Run
from mpjax._src.audit.reference import Float32
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import plain
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.util.dtypes import HALF, is_inexact

_FINITE, _INF, _NAN = range(3)  # the state of a group of values, from best to worst
READS_HALF = (
    "The fp32 run reads the same half-precision parameters or inputs, so it cannot show the effect "
    "of rounding them. For that, compare with the fp32 originals."
)


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or inf that reaches the outputs or gradients first arises.

    Attributes:
      value: `"NaN"` or `"inf"`.
      operation: the JAX primitive's name.
      module: the module's path, or `None`.
      line: `file:line` in your code.
      direction: `"forward"` or `"backward"`.
      in_float32: whether the fp32 run has it too.
      is_given: whether it comes from an argument or a constant.
      reads_half: whether both runs read half-precision arrays. If not, `in_float32` rules out
        precision as the cause.
    """

    value: str
    operation: str
    module: str | None
    line: str
    direction: str
    in_float32: bool
    is_given: bool
    reads_half: bool = False

    def __str__(self) -> str:
        what = "A NaN" if self.value == "NaN" else "An inf"
        how = "comes in with an argument or a constant" if self.is_given else "first arises"
        where = f"{self.line}, in the module {self.module}" if self.module else self.line
        event = f"{what} {how} in the {self.direction} pass, in `{self.operation}` at {where}."
        if self.in_float32:
            cause = f". {READS_HALF}" if self.reads_half else ", so precision is not the cause."
            return f"{event} It is not finite in fp32 either{cause}"
        return f"{event} In fp32 it is finite."


def find_non_finite(comparisons: Sequence[Comparison], program: Program) -> NonFinite | None:
    """Searches the outputs and then the gradients, both under the policy and in fp32."""
    for found in comparisons:
        if found.is_finite and found.error != math.inf:
            continue
        reference = found.reference
        direction = "forward" if found.measure == "output" else "backward"
        # Outputs may hold a mask's -inf, but a loss and its gradients may not.
        has_bad_loss = program.has_loss and not is_finite(reference.results[:1])
        allows_masks = direction == "forward" and not has_bad_loss
        own = _Tracker(reference.log).search(found.run, direction, allows_masks)
        usual = _Float32Tracker(reference.log).search(reference.run, direction, allows_masks)
        if first := own or usual:
            is_usual, is_half = bool(usual and usual.line == first.line), reads_half(program)
            return dataclasses.replace(first, in_float32=is_usual, reads_half=is_half)
    return None


def reads_half(program: Program) -> bool:
    """Whether a program reads an array that was half before the call began."""
    eqns = list(calls.at_any_depth(jax_internals.body_of(program.jaxpr).eqns))
    jaxprs = program.jaxpr, *(body.jaxpr for eqn in eqns for body in calls.bodies(eqn))
    literals = (
        x.val for eqn in eqns for x in eqn.invars if isinstance(x, Literal) and equations.rank(x)
    )
    consts = (x for jaxpr in jaxprs for x in jax_internals.consts_of(jaxpr))
    return any(getattr(x, "dtype", None) in HALF for x in (*consts, *literals))


@dataclasses.dataclass(eq=False)
class _Node:
    """An equation in the data flow, or a value that crosses the boundary of a call."""

    parents: list["_Node"]
    # For each run with non-finite results: the worst state of the operands, and of the results.
    events: set[tuple[int, int]] = dataclasses.field(default_factory=set)


class _Tracker(Interpreter):
    """Builds the graph of a run's data flow, and notes where values are not finite."""

    def __init__(self, float32_log: Log) -> None:
        super().__init__(float32_log=float32_log)
        self._equations: dict[_Node, tuple[JaxprEqn, Scope]] = {}  # in program order
        self._producers: dict[Var, _Node] = {}

    def search(self, run: Run, direction: str, allows_masks: bool) -> NonFinite | None:
        """Returns where a run's NaN or inf arises, or `None`. The caller sets `in_float32`."""
        chain = self._non_finite_ancestors(run)

        def having(*events: tuple[int, int]) -> list[_Node]:
            return [node for node in chain if node.events.intersection(events)]

        def described(node: _Node, is_inf: bool, is_given: bool) -> NonFinite:
            eqn, scope = self._equations[node]
            matmul, line = eqn.params.get("matmul"), scope.locate(eqn).line
            operation = matmul.op.name if matmul else kinds.name_of(eqn).removeprefix("half_")
            value, module = "inf" if is_inf else "NaN", scope.region.at(eqn).path or None
            return NonFinite(value, operation, module, line, direction, False, is_given)

        if origins := having((_FINITE, _INF), (_FINITE, _NAN)):
            return described(origins[0], (_FINITE, _INF) in origins[0].events, is_given=False)
        # No equation made a non-finite value from finite ones, so it came in with the inputs. An
        # inf may be a mask's fill value, unless a matmul reads it.
        read_inf = having((_INF, _INF), (_INF, _NAN))
        may_be_mask = not any(_is_matmul(self._equations[node][0]) for node in read_inf)
        if may_be_mask and (origins := having((_INF, _NAN))):
            return described(origins[0], is_inf=False, is_given=False)
        if not chain or (may_be_mask and allows_masks and not having((_NAN, _NAN))):
            return None
        return described(chain[0], chain[0] in read_inf, is_given=True)

    def _non_finite_ancestors(self, run: Run) -> list[_Node]:
        """Executes the run, and returns the equations that carry a NaN or inf to its results."""
        outvars, reached = jax_internals.body_of(run.jaxpr).outvars, set()
        results = zip(run.results, self(run), strict=True)
        todo = self._nodes(outvars[n] for n, result in results if not is_finite([result]))
        while todo:
            if (node := todo.pop()) not in reached and (node.events or node not in self._equations):
                reached.add(node)
                todo += node.parents
        return [node for node in self._equations if node in reached]

    def apply(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if can_enter(eqn):
            return self._enter(eqn, operands, scope)
        results, node = super().apply(eqn, operands, scope), _Node(self._nodes(eqn.invars))
        self._equations[node] = eqn, scope
        self._producers.update(dict.fromkeys(eqn.outvars, node))
        with eqn.ctx.manager:
            _record_event(node, operands, results)
        return results

    def _enter(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        """Runs a call or a loop, and links the variables of its jaxprs to its own."""
        inputs = [_Node(self._nodes([atom])) for atom in eqn.invars]
        bodies = [(jax_internals.body_of(body.jaxpr), body) for body in calls.bodies(eqn)]
        for jaxpr, body in bodies:
            given = (inputs[n] for n in body.operands or ())
            self._producers.update(zip(jaxpr.invars, given, strict=True))
        results = super().apply(eqn, operands, scope)
        for n, var in enumerate(eqn.outvars):
            made = (jaxpr.outvars[n] for jaxpr, body in bodies if body.gives_results)
            self._producers[var] = _Node(self._nodes(made))
        for operand, result in calls.carries(eqn):
            inputs[operand].parents.append(last := self._producers[eqn.outvars[result]])
            last.parents.append(inputs[operand])
        return results

    def _nodes(self, atoms: Iterable[jax_internals.Atom]) -> list[_Node]:
        return [self._producers[x] for x in equations.variables(atoms) if x in self._producers]


class _Float32Tracker(_Tracker, Float32):
    """Tracks the fp32 run."""


def _is_matmul(eqn: JaxprEqn) -> bool:
    return kinds.is_a(eqn, kinds.Kind.MATMUL) or "matmul" in eqn.params


def _record_event(node: _Node, operands: Sequence[Array], results: Sequence[Array]) -> None:
    """Adds an event to `node` if the results are not finite. Traced code uses a callback."""

    def record(before: Array | int, after: Array | int) -> None:
        node.events.add((min(int(before), int(after)), int(after)))

    def record_later() -> None:
        jax.debug.callback(record, _worst(operands), after)

    if isinstance(after := _worst(results), jax.core.Tracer):
        lax.cond(after > _FINITE, record_later, lambda: None)
    elif after != _FINITE:
        record(_worst(operands), after)


def _worst(values: Sequence[Array]) -> Array | int:
    """Returns the worst of `_FINITE`, `_INF` and `_NAN` among the floating values."""
    arrays = (plain(x) for x in values if isinstance(jax.typeof(x), jax.core.ShapedArray))
    states = [_worst_element(x) for x in arrays if is_inexact(jax.typeof(x))]
    return functools.reduce(jnp.maximum, states) if states else _FINITE


@jax.jit
def _worst_element(value: Array) -> Array:
    return jnp.where(jnp.isnan(value).any(), _NAN, jnp.where(jnp.isinf(value).any(), _INF, _FINITE))
