"""Runs a jaxpr op by op, and logs how long its loops run and what its `top_k`s choose.

Calls are inlined. Loops, branches and `shard_map` are traced again, so a subclass may change
types and add effects inside them.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.audit.program import Run
from mpjax._src.audit.sites import Location, locate, lock
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import calls, equations, evaluation, kinds
from mpjax._src.ir.regions import Region
from mpjax._src.util.trees import Function

# The carry of a `while_loop`: the iterations so far, the condition, and the model's own carry.
Carry: TypeAlias = tuple[Array, Array, list[Array]]

_PRINTS = frozenset({"debug_callback", "debug_print"})
_CHOICES = frozenset({"approx_top_k", "argmax", "argmin", "top_k"})


class Scope(NamedTuple):
    """What encloses the jaxpr that is running."""

    region: Region = Region()
    # Inside one of JAX's own jitted functions, this is the equation that called it. The source
    # lines in the cached jaxpr may belong to another caller.
    caller: JaxprEqn | None = None
    axes: tuple[Hashable, ...] = ()  # the axes of the enclosing `shard_map`s

    def locate(self, eqn: JaxprEqn) -> Location:
        return locate(self.caller or eqn, self.region.at(eqn))

    def inside(self, eqn: JaxprEqn, body: AnyJaxpr) -> "Scope":
        caller = (self.caller or eqn) if jax_internals.is_from_jax(body) else None
        axes = eqn.params["newly_manual_axes"] if eqn.primitive.name == "shard_map" else ()
        return Scope(self.region.at(eqn), caller, (*self.axes, *axes))


@dataclasses.dataclass(eq=False)
class Iterations:
    """How long the `while_loop`s on one line have run."""

    name: str
    total: int = 0
    most: int = 0  # the most iterations in one run of the loop
    was_stopped: bool = False

    def add(self, count: Array, is_unfinished: Array) -> None:
        with lock:
            self.total += int(count)
            self.most = max(self.most, int(count))
            self.was_stopped |= bool(is_unfinished)


class Log:
    """The loop counts and chosen indices of one run.

    They are keyed by the user's source line, which is the same with and without a policy.
    """

    def __init__(self) -> None:
        self.loops: dict[str, Iterations] = {}
        self.names: dict[Hashable, str] = {}  # the report's name for each operation that chooses
        self.choices: dict[tuple[Any, ...], list[np.ndarray]] = collections.defaultdict(list)

    def add_choices(self, eqn: JaxprEqn, indices: Array, scope: Scope) -> None:
        """Records the indices that an equation picks, separately for each device."""
        at, axis = scope.locate(eqn), eqn.params.get("axis", eqn.params.get("reduction_dimension"))
        self.names.setdefault(key := (at.line, eqn.primitive.name, indices.shape), at.name)

        def record(indices: Array, *device: Array) -> None:
            chosen = np.array(indices)
            rows = chosen[..., None] if axis is None else np.moveaxis(chosen, axis, -1)
            with lock:
                self.choices[key, *map(int, device)].append(rows)

        jax.debug.callback(record, indices, *map(lax.axis_index, scope.axes))

    def iteration_limit(self, line: str) -> int:
        """Returns the iteration count at which another run should stop the loop on this line.

        The limit is far above the count in this log. Without it, a rounded loop might never end.
        """
        loops = [self.loops[line]] if line in self.loops else self.loops.values()
        most = max((each.most for each in loops), default=0)
        return min(200 * max(most, 5), 10 * most + 5000, np.iinfo(np.int32).max)


@dataclasses.dataclass(eq=False, kw_only=True)
class Interpreter:
    """Evaluates a `Run` op by op when called, and skips the user's debug prints.

    Subclasses override the hooks `coerce`, `bind`, `wrap_body` and `while_loop`.
    """

    log: Log | None = None  # receives the loops and choices, if they are wanted
    float32_log: Log | None = None  # the fp32 run's log, which limits how long loops may run

    def __call__(self, run: Run) -> list[Array]:
        consts = jax_internals.consts_of(run.jaxpr)
        private = [jax.new_ref(c[...]) if isinstance(c, jax.Ref) else c for c in consts]
        outputs = self.evaluate(run.jaxpr, run.args, Scope(), private)
        if jax_internals.is_eager():
            jax.block_until_ready(outputs)
            jax.effects_barrier()
        return [jnp.asarray(outputs[n]) for n in run.results]

    def coerce(self, atom: Atom, value: Array) -> Array:
        """Adjusts a value before an equation reads it or a jaxpr returns it."""
        return value

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        """Runs an equation that the interpreter does not enter."""
        return jax_internals.apply_equation(eqn, operands)

    def wrap_body(self, body: Function) -> Function:
        """Wraps the body of a scan or a checkpoint that has no effects."""
        return body

    def while_loop(self, goes_on: Function, step: Function, start: Carry, at: Location) -> Carry:
        return lax.while_loop(goes_on, step, start)

    def evaluate(
        self, jaxpr: AnyJaxpr, args: Sequence[Any], scope: Scope, consts: list[Any] | None = None
    ) -> list[Array]:
        def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            if eqn.primitive.name in _PRINTS:
                return []
            return self.apply(eqn, list(map(self.coerce, eqn.invars, operands)), scope)

        outputs = evaluation.evaluate(jaxpr, args, apply, consts)
        return list(map(self.coerce, jax_internals.body_of(jaxpr).outvars, outputs))

    def apply(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        """Runs any equation, entering calls and control flow."""
        if not can_enter(eqn):
            results = self.bind(eqn, operands, scope)
            if self.log and eqn.primitive.name in _CHOICES and equations.is_inexact(eqn.invars[0]):
                self.log.add_choices(eqn, results[-1], scope)
            return results

        def run(body: calls.Body, *given: Array) -> list[Array]:
            args = [given[n] for n in body.operands or ()]
            return self.evaluate(body.jaxpr, args, scope.inside(eqn, body.jaxpr))

        bodies = sorted(calls.bodies(eqn), key=lambda body: not body.gives_results)
        first, *others = (functools.partial(run, body) for body in bodies)
        wrapped = first if eqn.effects else self.wrap_body(first)
        with eqn.ctx.manager:
            match eqn.primitive.name:
                case "cond":
                    branches = [functools.partial(fn, *operands) for fn in (first, *others)]
                    return lax.switch(operands[0], branches)
                case "scan":
                    return evaluation.scan(eqn, wrapped, operands)
                case "while":
                    return self._while(eqn, first, others[0], operands, scope.locate(eqn))
                case "shard_map":
                    return _shard_map(eqn, first)(*operands)
            return (wrapped if kinds.is_a(eqn, kinds.Kind.REMAT) else first)(*operands)

    def _while(
        self, eqn: JaxprEqn, body: Function, test: Function, operands: list[Array], at: Location
    ) -> list[Array]:
        """Runs a `while` with a counter of its iterations, and a limit on them."""
        count, log = len(operands) - len(eqn.outvars), self.float32_log
        consts, init = operands[:count], operands[count:]
        limit = log.iteration_limit(at.line) if log else np.iinfo(np.int32).max

        def step(carry: Carry) -> Carry:
            iterations, unfinished, old = carry
            new = body(*consts, *old)
            if jnp.ndim(unfinished):  # under `vmap`, each example has its own end
                new = [_select_rows(unfinished, *pair) for pair in zip(new, old, strict=True)]
            return iterations + 1, test(*consts, *new)[0], new

        def goes_on(carry: Carry) -> Array:
            return jnp.any(carry[1]) & (carry[0] < limit)

        start = jnp.int32(0), test(*consts, *init)[0], init
        iterations, unfinished, last = self.while_loop(goes_on, step, start, at)
        if self.log:
            record = self.log.loops.setdefault(at.line, Iterations(at.name))
            jax.debug.callback(record.add, iterations, jnp.any(unfinished))
        return last


def can_enter(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call, loop or branch whose jaxprs the interpreter can run."""
    if not kinds.is_a(eqn, kinds.Kind.CALL) or eqn.primitive.name == "run_state":
        return False
    bodies = list(calls.bodies(eqn))
    return all(x.operands is not None for x in bodies) and any(x.gives_results for x in bodies)


def _shard_map(eqn: JaxprEqn, body: Function) -> Function:
    own = {name: eqn.params[name] for name in ("mesh", "in_specs", "check_vma")}
    axes, out_specs = eqn.params["newly_manual_axes"], list(eqn.params["out_specs"])
    return jax.jit(jax.shard_map(body, axis_names=axes, out_specs=out_specs, **own))


def _select_rows(rows: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, jnp.shape(new), range(rows.ndim)), new, old)
