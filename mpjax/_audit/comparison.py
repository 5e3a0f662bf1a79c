"""Comparing what a policy really computes with fp32: values, turns of loops, and choices."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpjax._audit.interpreter import Interpreter, Log
from mpjax._audit.parts import Part, on_host
from mpjax._audit.program import Run
from mpjax._audit.reference import Float32, Simulation
from mpjax._dtypes import FLOAT32

_MASK = 1e9  # a value as large, and the same in both runs, is a mask's fill: it would hide the rest
_BACKOFF = 16


class Loop(NamedTuple):
    """A `while_loop` that takes another number of turns than in fp32."""

    name: str  # the module's path, or the source line
    line: str
    turns: int
    turns_in_float32: int
    was_stopped: bool  # it had not ended by then

    @property
    def is_far_longer(self) -> bool:
        return self.turns > 2 * self.turns_in_float32 + 4


class Choices(NamedTuple):
    """The indices that a `top_k`, `argmax` or `argmin` picks, or the function's integer results."""

    name: str
    operation: str
    total: int
    changed_share: float

    @property
    def is_of_results(self) -> bool:
        return self.operation == "integer"


class Reference:
    """One run in fp32."""

    def __init__(self, run: Run) -> None:
        self.run, self.log = run, Log()
        interpreter = Float32(self.log)
        self.results = interpreter(run)
        self.sources, self.decides = interpreter.sources, interpreter.decides
        self.is_finite = distance(self.results, self.results) != math.inf
        self.part: Part | None = None

    def simulated(self, kind: type[Simulation], run: Run, switches: Array) -> list[Array]:
        """The results of its run, perhaps on other arguments, if some of its sources round."""
        return kind(self.sources, switches, self.log.turns)(run)

    def counted(self, results: Sequence[Array]) -> list[Array]:
        """What errors are measured on."""
        if self.part is None:
            return list(filter(is_inexact, results))
        return [jnp.where(self.part.counts, results[self.part.place], 0)]


class Comparison(NamedTuple):
    run: Run  # with the loss scale that it had
    error: float | None  # `None` if no result is floating
    is_finite: bool  # with no exception for masks
    loops: list[Loop]
    choices: list[Choices]
    results: list[Array]


def compare(run: Run, reference: Reference) -> Comparison:
    results = Interpreter(log := Log(), reference.log.turns)(run)
    error = distance(results, reference.results)
    loops = list(_loops(log, reference.log))
    choices = [*_choices(log, reference.log), *_integers(results, reference.results)]
    return Comparison(run, error, is_finite(results), loops, choices, results)


def compare_scaled(run: Run, reference: Reference, scale: float) -> Comparison:
    """For gradients. As in training, the scale falls while they overflow, down to 1."""
    while True:
        found = compare(run._replace(args=[FLOAT32.type(scale)]), reference)
        if found.is_finite or scale == 1 or not reference.is_finite:
            return found
        scale = max(scale / _BACKOFF, 1)


def distance(actual: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float | None:
    """The relative L2 error over all floating arrays; infinite if it is not a number."""
    pairs = [pair for pair in zip(actual, expected, strict=True) if is_inexact(pair[1])]
    if not pairs:
        return None
    error, size = np.sum([_squares(*map(_on_host, pair)) for pair in pairs], axis=0)
    if not math.isfinite(error + size):
        return math.inf
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def norm(arrays: Sequence[ArrayLike]) -> float:
    return math.sqrt(sum(_squares(x, x)[1] for x in map(_on_host, filter(is_inexact, arrays))))


def is_finite(arrays: Sequence[ArrayLike]) -> bool:
    return all(np.isfinite(_on_host(x)).all() for x in filter(is_inexact, arrays))


def is_inexact(value: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _on_host(value: ArrayLike) -> np.ndarray:
    return on_host(value).ravel()


def _squares(actual: np.ndarray, expected: np.ndarray) -> list[float]:
    if not np.abs(expected).max(initial=0) < _MASK:
        is_mask = (np.abs(expected) >= _MASK) & (actual == expected)
        actual, expected = actual[~is_mask], expected[~is_mask]
    with np.errstate(all="ignore"):
        sizes = np.abs(actual - expected), np.abs(expected)
    return [float(np.einsum("i,i", x, x, dtype=np.float64)) for x in sizes]


def _loops(log: Log, reference: Log) -> Iterator[Loop]:
    for line, turns in log.turns.items():
        if (usual := reference.turns.get(line)) and usual.total != turns.total:
            yield Loop(usual.name, line, turns.total, usual.total, turns.was_stopped)


def _choices(log: Log, reference: Log) -> Iterator[Choices]:
    totals, changes = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    for key, runs in reference.choices.items():
        for expected, actual in zip(runs, log.choices.get(key, ()), strict=False):
            # Their order within a row does not count. An index that both chose stands twice.
            both = np.sort(np.concatenate([expected, actual], -1))
            place = reference.names[key[0]], key[0][1]
            totals[place] += expected.size
            changes[place] += expected.size - int((both[..., 1:] == both[..., :-1]).sum())
    for (name, operation), total in (+totals).items():
        yield Choices(name, operation, total, changes[name, operation] / total)


def _integers(actual: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> Iterator[Choices]:
    pairs = zip(actual, expected, strict=True)
    differ = [np.asarray(a) != np.asarray(b) for a, b in pairs if not is_inexact(b)]
    if total := sum(each.size for each in differ):
        yield Choices("the results", "integer", total, int(sum(map(np.sum, differ))) / total)
