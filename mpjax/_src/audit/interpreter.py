"""Evaluating a jaxpr op by op, counting the turns of its loops and noting its choices.

Calls are inlined. Loops, branches and `shard_map` are traced again, so a subclass may change
types and add effects inside them.

Cutting a program into checkpoints, so that differentiating it op by op takes little memory.

Op by op nothing fuses, and every intermediate would be a residual. With n equations in about
sqrt(n) checkpoints, only the values between them are, and those of one checkpoint at a time.
"""

import collections
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from mpjax._src.audit.program import Location, Run, locate
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import calls, equations, evaluation, kinds
from mpjax._src.ir.calls import Body
from mpjax._src.ir.equations import Readers
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region

T = TypeVar("T")
Fn: TypeAlias = Callable[..., list[Array]]
State: TypeAlias = tuple[Array, Array, list[Array]]  # of a loop: its turns, its test and its carry
Turn: TypeAlias = Callable[[State], State]

lock = threading.Lock()  # callbacks come from XLA's threads
_PRINTS = frozenset({"debug_callback", "debug_print"})
_CHOICES = frozenset({"approx_top_k", "argmax", "argmin", "top_k"})


class Scope(NamedTuple):
    """Where a jaxpr stands in the program."""

    region: Region = Region()
    caller: JaxprEqn | None = None  # of a helper of JAX's, whose own lines lead to its first caller
    axes: tuple[Hashable, ...] = ()  # of the `shard_map`s around it

    def locate(self, eqn: JaxprEqn) -> Location:
        return locate(self.caller or eqn, self.region.at(eqn))

    def inside(self, eqn: JaxprEqn, body: Body) -> "Scope":
        caller = (self.caller or eqn) if jax_internals.is_from_jax(body.jaxpr) else None
        return self._replace(region=self.region.at(eqn), caller=caller)


@dataclasses.dataclass
class Turns:
    name: str
    total: int = 0
    most: int = 0  # in one run of the loop
    was_stopped: bool = False


class Log:
    """Keyed by the user's line, which is the same however the program was converted."""

    def __init__(self) -> None:
        self.turns: dict[str, Turns] = {}
        self.names: dict[Hashable, str] = {}
        self.choices: dict[tuple[Any, ...], list[np.ndarray]] = collections.defaultdict(list)


class Interpreter:
    """Call it on a run, for that run's results. The user's prints are left out.

    Args:
      log: gets the turns and choices, if they are wanted.
      reference: the turns in fp32. A loop that takes far more is stopped, for it may never end.
    """

    def __init__(
        self, log: Log | None = None, reference: Mapping[str, Turns] | None = None
    ) -> None:
        self._log, self._reference = log, reference

    def __call__(self, run: Run) -> list[Array]:
        consts = jax_internals.consts_of(run.jaxpr)
        private = [jax.new_ref(c[...]) if isinstance(c, jax.Ref) else c for c in consts]
        outputs = self.evaluate(run.jaxpr, run.args, Scope(), private)
        if jax_internals.is_eager():
            jax.block_until_ready(outputs)
            jax.effects_barrier()
        return [outputs[n] for n in run.results]

    def evaluate(
        self,
        jaxpr: AnyJaxpr,
        args: Sequence[object],
        scope: Scope,
        consts: Sequence[object] | None = None,
    ) -> list[Array]:
        def apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            if eqn.primitive.name in _PRINTS:
                return []
            return self.apply(eqn, list(map(self.admit, eqn.invars, operands)), scope)

        outputs = evaluation.evaluate(jaxpr, args, apply, consts)
        return list(map(self.admit, jax_internals.body_of(jaxpr).outvars, outputs))

    def admit(self, atom: Atom, value: Array) -> Array:
        """A value as equations are to see it."""
        return value

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        """Runs an equation that is not entered."""
        return jax_internals.apply_equation(eqn, operands)

    def repeated(self, body: Callable[..., T]) -> Callable[..., T]:
        """Goes around the body of a scan or of a checkpoint."""
        return body

    def apply(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if not enters(eqn):
            results = self.bind(eqn, operands, scope)
            if self._log and eqn.primitive.name in _CHOICES and equations.is_inexact(eqn.invars[0]):
                _note_choices(self._log, eqn, results[-1], scope)
            return results
        if eqn.primitive.name == "shard_map":
            scope = scope._replace(axes=(*scope.axes, *eqn.params["newly_manual_axes"]))

        def run(body: Body, *given: Array) -> list[Array]:
            args = [given[n] for n in body.operands or ()]
            return self.evaluate(body.jaxpr, args, scope.inside(eqn, body))

        bodies = sorted(calls.bodies(eqn), key=lambda body: not body.gives_results)
        functions = [functools.partial(run, body) for body in bodies]
        with eqn.ctx.manager:
            match eqn.primitive.name:
                case "cond":
                    branches = [functools.partial(fn, *operands) for fn in functions]
                    return lax.switch(operands[0], branches)
                case "scan":
                    turn = functions[0] if eqn.effects else self.repeated(functions[0])
                    return evaluation.scan(eqn, turn, operands)
                case "while":
                    return self._while(eqn, functions[0], functions[1], operands, scope.locate(eqn))
                case "shard_map":
                    return _shard_map(eqn, functions[0])(*operands)
            is_checkpoint = kinds.is_a(eqn, Kind.REMAT) and not eqn.effects
            return (self.repeated(functions[0]) if is_checkpoint else functions[0])(*operands)

    def loop(
        self, goes_on: Callable[[State], Array], turn: Turn, state: State, at: Location
    ) -> State:
        return lax.while_loop(goes_on, turn, state)

    def _while(
        self, eqn: JaxprEqn, body: Fn, test: Fn, operands: list[Array], at: Location
    ) -> list[Array]:
        count = len(operands) - len(eqn.outvars)
        fixed, first, limit = operands[:count], operands[count:], self._limit(at.line)

        def turn(state: State) -> State:
            turns, unfinished, old = state
            new = body(*fixed, *old)
            if jnp.ndim(unfinished):  # under `vmap`, each example has its own end
                new = [_select_rows(unfinished, *pair) for pair in zip(new, old, strict=True)]
            return turns + 1, test(*fixed, *new)[0], new

        def goes_on(state: State) -> Array:
            return jnp.any(state[1]) & (state[0] < limit)

        start = jnp.int32(0), test(*fixed, *first)[0], first
        turns, unfinished, last = self.loop(goes_on, turn, start, at)
        if self._log:
            record = self._log.turns.setdefault(at.line, Turns(at.name))
            jax.debug.callback(functools.partial(_count, record), turns, jnp.any(unfinished))
        return last

    def _limit(self, line: str) -> int:
        largest = np.iinfo(np.int32).max
        if self._reference is None:
            return largest
        known = [self._reference[line]] if line in self._reference else self._reference.values()
        most = max((turns.most for turns in known), default=0)
        return min(200 * max(most, 5), 10 * most + 5000, largest)


def enters(eqn: JaxprEqn) -> bool:
    if not kinds.is_a(eqn, Kind.CALL) or eqn.primitive.name == "run_state":
        return False
    bodies = list(calls.bodies(eqn))
    is_known = all(body.operands is not None for body in bodies)
    return is_known and any(body.gives_results for body in bodies)


def _shard_map(eqn: JaxprEqn, body: Fn) -> Fn:
    own = {name: eqn.params[name] for name in ("mesh", "in_specs", "check_vma")}
    axes, out_specs = eqn.params["newly_manual_axes"], list(eqn.params["out_specs"])
    return jax.jit(jax.shard_map(body, axis_names=axes, out_specs=out_specs, **own))


def _select_rows(rows: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, jnp.shape(new), range(rows.ndim)), new, old)


def _count(record: Turns, turns: Array, is_unfinished: Array) -> None:
    with lock:
        record.total += int(turns)
        record.most = max(record.most, int(turns))
        record.was_stopped |= bool(is_unfinished)


def _note_choices(log: Log, eqn: JaxprEqn, indices: Array, scope: Scope) -> None:
    at, params = scope.locate(eqn), eqn.params
    log.names.setdefault(key := (at.line, eqn.primitive.name, indices.shape), at.name)
    axis = params.get("axis", params.get("reduction_dimension"))

    def record(indices: Array, *device: Array) -> None:
        chosen = np.array(indices)
        with lock:
            rows = chosen[..., None] if axis is None else np.moveaxis(chosen, axis, -1)
            log.choices[key, *map(int, device)].append(rows)

    jax.debug.callback(record, indices, *map(lax.axis_index, scope.axes))


def checkpointed(jaxpr: AnyJaxpr) -> AnyJaxpr:
    body = jax_internals.body_of(jaxpr)
    readers = equations.readers(body.eqns, body.outvars)
    eqns = [
        equations.checkpoint(segment, readers, body) if len(segment) > 1 else segment[0]
        for segment in _segments(_hoisted(body.eqns, readers), 2 * math.isqrt(len(body.eqns)))
    ]
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns))


def _hoisted(eqns: Sequence[JaxprEqn], readers: Readers) -> list[JaxprEqn]:
    """A step that uses a value up comes right after that value, or all gradients would wait."""
    chains: dict[Var, list[JaxprEqn]] = {}
    ordered: list[list[JaxprEqn]] = []
    for eqn in eqns:
        made = [var for var in equations.variables(eqn.invars) if var in chains]
        uses_up = len(made) == 1 and readers[made[0]] == [eqn] and not eqn.effects
        if uses_up and sum(map(equations.size, eqn.outvars)) <= equations.size(made[0]):
            chain = chains[made[0]]
        else:
            ordered.append(chain := [])
        chain.append(eqn)
        chains.update(dict.fromkeys(eqn.outvars, chain))
    return [eqn for chain in ordered for eqn in chain]


def _segments(eqns: Sequence[JaxprEqn], length: int) -> Iterator[list[JaxprEqn]]:
    for is_alone, group in itertools.groupby(eqns, _stays_alone):
        while segment := list(itertools.islice(group, 1 if is_alone else length)):
            yield segment


def _stays_alone(eqn: JaxprEqn) -> bool:
    return bool(eqn.effects) or kinds.is_a(eqn, Kind.REMAT) or jax_internals.is_hijax(eqn)
