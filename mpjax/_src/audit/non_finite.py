"""Finding the operation in which a NaN or inf that reaches the results first arises.

Masks hold -inf, and `where` discards NaN, so the first such value in the program may be harmless.
The search goes back from the results, through values that are not finite.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from mpjax._src.audit import comparison, interpreter
from mpjax._src.audit.interpreter import Interpreter, Scope, Turns
from mpjax._src.audit.program import Run
from mpjax._src.audit.reference import Float32
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import is_array

_FINITE, _INF, _NAN = range(3)


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or inf that reaches the results or the gradients first arises.

    Attributes:
      value: `"NaN"` or `"inf"`.
      operation: the name of the JAX primitive.
      module: the path of the module, or `None` outside modules.
      line: `file:line` in the user's own code.
      direction: `"forward"`, or `"backward"` if only the gradients are not finite.
      in_float32: whether fp32 has it too, so that precision is not the cause.
      is_given: whether the operation only reads it, from an argument or a constant.
    """

    value: str
    operation: str
    module: str | None
    line: str
    direction: str
    in_float32: bool
    is_given: bool

    def __str__(self) -> str:
        what = "A NaN" if self.value == "NaN" else "An inf"
        how = "comes in with an argument or a constant" if self.is_given else "first arises"
        where = f"{self.line}, in the module {self.module}" if self.module else self.line
        cause = (
            "It is not finite in fp32 either, so precision is not the cause"
            if self.in_float32
            else "In fp32 it is finite"
        )
        return (
            f"{what} {how} in the {self.direction} pass, in `{self.operation}` at {where}. {cause}."
        )


class _Event(enum.Enum):
    MAKES_INF = _FINITE, _INF
    MAKES_NAN = _FINITE, _NAN
    TURNS_INF_TO_NAN = _INF, _NAN
    PASSES_INF = _INF, _INF
    PASSES_NAN = _NAN, _NAN


@dataclasses.dataclass(eq=False)
class _Ancestor:
    """An equation, or the boundary of a call."""

    parents: list["_Ancestor"]
    events: set[_Event] = dataclasses.field(default_factory=set)


class _Found(NamedTuple):
    eqn: JaxprEqn
    scope: Scope
    value: str
    is_given: bool

    @property
    def line(self) -> str:
        return self.scope.locate(self.eqn).line


class _Finder(Interpreter):
    def __init__(self, reference: Mapping[str, Turns]) -> None:
        super().__init__(None, reference)
        self.steps: dict[_Ancestor, tuple[JaxprEqn, Scope]] = {}
        self._makers: dict[Var, _Ancestor] = {}

    def makers(self, atoms: Iterable[Atom]) -> list[_Ancestor]:
        return [self._makers[var] for var in equations.variables(atoms) if var in self._makers]

    def apply(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if interpreter.enters(eqn):
            return self._enter(eqn, operands, scope)
        results = super().apply(eqn, operands, scope)
        step = _Ancestor(self.makers(eqn.invars))
        self.steps[step] = eqn, scope
        self._makers.update(dict.fromkeys(eqn.outvars, step))
        with eqn.ctx.manager:
            _observe(step, operands, results)
        return results

    def _enter(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        inputs = [_Ancestor(self.makers([atom])) for atom in eqn.invars]
        bodies = [(jax_internals.body_of(body.jaxpr), body) for body in calls.bodies(eqn)]
        for jaxpr, body in bodies:
            given = (inputs[n] for n in body.operands or ())
            self._makers.update(zip(jaxpr.invars, given, strict=True))
        results = super().apply(eqn, operands, scope)
        for n, var in enumerate(eqn.outvars):
            made = (jaxpr.outvars[n] for jaxpr, body in bodies if body.gives_results)
            self._makers[var] = _Ancestor(self.makers(made))
        for operand, result in calls.carries(eqn):
            inputs[operand].parents.append(last := self._makers[eqn.outvars[result]])
            last.parents.append(inputs[operand])
        return results


class _Float32Finder(_Finder, Float32):
    pass


def find(
    real: Run, reference: comparison.Reference, direction: str, *, counts_masks: bool
) -> NonFinite | None:
    """`counts_masks` if even a mask's -inf has no place in the results."""
    turns = reference.log.turns
    own = _search(_Finder(turns), real, counts_masks)
    usual = _search(_Float32Finder(turns), reference.run, counts_masks)
    if (found := own or usual) is None:
        return None
    eqn = found.eqn
    matmul = eqn.params.get("matmul")
    return NonFinite(
        value=found.value,
        operation=matmul.op.name if matmul else kinds.name_of(eqn).removeprefix("half_"),
        module=found.scope.region.at(eqn).path or None,
        line=found.line,
        direction=direction,
        in_float32=usual is not None and usual.line == found.line,
        is_given=found.is_given,
    )


def _search(finder: _Finder, run: Run, counts_masks: bool) -> _Found | None:
    outvars = jax_internals.body_of(run.jaxpr).outvars
    results = zip(run.results, finder(run), strict=True)
    todo = finder.makers(outvars[n] for n, result in results if _worst([result]) != _FINITE)
    reached = set()
    while todo:
        if (last := todo.pop()) not in reached and (last.events or last not in finder.steps):
            reached.add(last)
            todo += last.parents
    chain = [step for step in finder.steps if step in reached]

    def first(*events: _Event) -> _Ancestor | None:
        return next((step for step in chain if step.events.intersection(events)), None)

    if step := first(_Event.MAKES_INF, _Event.MAKES_NAN):
        return _Found(
            *finder.steps[step], "inf" if _Event.MAKES_INF in step.events else "NaN", False
        )
    # What is left was given. An inf may be a mask's, unless a matmul reads it.
    infinite = [step for step in chain if step.events - {_Event.PASSES_NAN}]
    may_be_mask = not any(_is_matmul(finder.steps[step][0]) for step in infinite)
    if may_be_mask and (step := first(_Event.TURNS_INF_TO_NAN)):
        return _Found(*finder.steps[step], "NaN", False)
    if not chain or (may_be_mask and not counts_masks and not first(_Event.PASSES_NAN)):
        return None
    return _Found(*finder.steps[chain[0]], "inf" if chain[0] in infinite else "NaN", True)


def _is_matmul(eqn: JaxprEqn) -> bool:
    return kinds.is_a(eqn, Kind.MATMUL) or "matmul" in eqn.params


def _observe(step: _Ancestor, operands: Sequence[Array], results: Sequence[Array]) -> None:
    def record(before: Array | int, after: Array | int) -> None:
        step.events.add(_Event((min(int(before), int(after)), int(after))))

    after = _worst(results)
    if isinstance(after, jax.core.Tracer):
        lax.cond(
            after > _FINITE,
            lambda: jax.debug.callback(record, _worst(operands), after),
            lambda: None,
        )
    elif after != _FINITE:
        record(_worst(operands), after)


def _worst(values: Sequence[Array]) -> Array | int:
    numbers = (x for x in values if is_array(x) or hasattr(x, "__array__") or isinstance(x, float))
    states = [_state(x) for x in numbers if not isinstance(x, jax.Ref) and comparison.is_inexact(x)]
    return functools.reduce(jnp.maximum, states) if states else _FINITE


@jax.jit
def _state(value: Array) -> Array:
    return jnp.where(jnp.isnan(value).any(), _NAN, jnp.where(jnp.isinf(value).any(), _INF, _FINITE))
