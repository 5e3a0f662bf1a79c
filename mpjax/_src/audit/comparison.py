"""Runs a call in fp32, and measures what its policies really compute against that.

`Baseline` makes the fp32 runs of a call: one that records statistics at each operation that would
round, and a `Reference` each for the outputs and for the gradients. A `Comparison` measures one
real run against its reference.

The overall error is the relative L2 error of all floating results, or of all gradients. It counts
as ordinary rounding up to `Limits.rough`. For outputs that is 3.1% in bf16, 1% in fp16 and 20% in
fp8, and for gradients 18%, 6.2% and 45%. Integer results are only counted, and do not affect the
verdict. The gradients of complex parameters are not taken.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpjax._src import pipeline
from mpjax._src.audit import probes
from mpjax._src.audit.interpreter import Interpreter, Log
from mpjax._src.audit.program import AuditedCall, Program, Run, checkpointed
from mpjax._src.audit.reference import CANNOT_TRANSFORM, Float32, Simulation
from mpjax._src.audit.sites import loss_scale_range
from mpjax._src.compat import jax_internals
from mpjax._src.ir import normal_form
from mpjax._src.ir.graph import Graph, Place
from mpjax._src.ir.regions import Region
from mpjax._src.passes import bodies
from mpjax._src.rewrite.editor import Editor, Pass, Rewriter
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, is_inexact, spacing

Measure: TypeAlias = Literal["output", "gradient"]

INTEGER = "integer"  # the `Choices.operation` of the function's integer results
_LARGEST_SCALE = 2.0**24  # as in `with_loss_scaling`
_BACKOFF = 16
# The largest relative spacing from which error limits are derived. With fp8's own spacing, even a
# result that is half noise would pass.
_COARSEST = 0.05
# A value at least this large that is equal in both runs is taken for a mask's fill value. It is
# left out of the norms, because it would dwarf every other value.
_MASK = 1e9


class Loop(NamedTuple):
    """A `while_loop` that takes a different number of iterations than it does in fp32."""

    name: str  # the module's path, or the source line
    line: str
    turns: int  # its iterations under the policy
    turns_in_float32: int
    was_stopped: bool  # `audit` stopped it before it had ended

    @property
    def is_far_longer(self) -> bool:
        return self.turns > 2 * self.turns_in_float32 + 4


class Choices(NamedTuple):
    """How many of an operation's integer results differ from those in fp32.

    The results are the indices that a `top_k`, `argmax` or `argmin` picks, or the integers that the
    function returns.
    """

    name: str
    operation: str
    total: int
    changed_share: float


class Limits(NamedTuple):
    """The relative errors above which a result is well beyond ordinary rounding."""

    smooth: float  # the limit for an error that grows in proportion to the dtype's spacing
    # The limit for an error that includes jumps. A gradient jumps wherever rounding flips a ReLU,
    # so its error grows as the square root of the spacing. For outputs, this equals `smooth`.
    rough: float


class Reference:
    """The outputs or the gradients in fp32, with the sources of rounding that lead to them."""

    def __init__(self, run: Run, measure: Measure) -> None:
        self.run, self.measure, self.log = run, measure, Log()
        interpreter = Float32(log=self.log)
        self.results = interpreter(run)
        self.sources, self.has_decisions = interpreter.sources, interpreter.has_decisions
        self.has_nan = distance(self.results, self.results) == math.inf
        # The relative spacing (eps) of the coarsest dtype that any source rounds to.
        self.spacing = max((spacing(source.dtype) for source in self.sources), default=0.0)
        step = min(self.spacing, _COARSEST)
        smooth = max(4 * step, 0.01) * (2 if measure == "gradient" else 1)
        self.limits = Limits(smooth, max(smooth, 2 * step**0.5 if measure == "gradient" else 0))


class Comparison:
    """One run of the real program, against its reference.

    Attributes:
      error: the relative L2 error of the floating results, or `None` if there are none.
      is_finite: whether every result is finite. An intended -inf in a mask also makes it false.
    """

    def __init__(self, run: Run, reference: Reference) -> None:
        self.run, self.reference, self.measure, log = run, reference, reference.measure, Log()
        self.results = Interpreter(log=log, float32_log=reference.log)(run)
        self.error = distance(self.results, reference.results)
        self.is_finite = is_finite(self.results)
        self.loops = list(_changed_loops(log, reference.log))
        self.choices = [*_changed_choices(log, reference.log), *_changed_integers(self)]
        self._simulated: dict[type[Simulation], list[Array] | None] = {}

    def simulate(self, switches: Array, kind: type[Simulation]) -> list[Array]:
        """Reruns the reference at this run's loss scale, rounding only at chosen sources.

        `switches` has the shape (sources, 2), and a source rounds if the first number in its row is
        positive. The second column exists only for the gradient that `Linearization` takes.
        """
        reference = self.reference
        simulation = kind(float32_log=reference.log, sources=reference.sources, switches=switches)
        return simulation(reference.run._replace(args=self.run.args))

    def all_rounded(self, kind: type[Simulation]) -> list[Array] | None:
        """The results of a simulation in which all sources round, or `None` if it cannot run."""
        if kind not in self._simulated:
            self._simulated[kind] = None
            with contextlib.suppress(*CANNOT_TRANSFORM):
                switches = jnp.ones((len(self.reference.sources), 2), FLOAT32)
                self._simulated[kind] = self.simulate(switches, kind)
        return self._simulated[kind]


class Baseline:
    """What `audit` learns from the trace in which policies are marked but not applied.

    If the arguments are only shapes, nothing is run.

    Attributes:
      notes: what the policy's passes do, or decline to do.
      sites: the watched operations that ran, in order.
      overflows: the module paths or source lines where a value overflows, in order.
      references: the `Reference` for the outputs, then one for the gradients if there is a loss.
      why_no_gradients: JAX's reason, if there is a loss that it cannot differentiate.
      loss_scales: the lowest and the highest loss scale that fit the gradients.
    """

    def __init__(self, call: AuditedCall) -> None:
        self.call, program = call, call.marked
        self.notes = Rewriter(pipeline.PASSES, program.context)(program.jaxpr, Place()).notes
        self.references: list[Reference] = []
        self.why_no_gradients: str | None = None
        passes = probes.Probes(self.notes)
        watching = _with_probes(program, passes.watch)
        watched = list(probes.watched_sites(watching.jaxpr))
        if call.is_abstract:
            for site, runs in watched:
                site.runs += runs
        else:
            Float32()(watching.forward())
            self._run_references(_with_probes(program, passes.mark))
        self.sites = list(dict.fromkeys(site for site, _ in watched if site.runs))
        self.overflows = list(dict.fromkeys(x.at.name for x in self.sites if x.headroom < 1))
        self.loss_scales = loss_scale_range(passes.sites.values()) if self.references[1:] else None

    def compare(self, real: Program) -> list[Comparison]:
        """Runs a converted trace of the call against each reference."""
        found = [Comparison(real.forward(), self.references[0])]
        return found + [self._compare_gradients(real.backward(), x) for x in self.references[1:]]

    def _run_references(self, marked: Program) -> None:
        self.references.append(outputs := Reference(marked.forward(), "output"))
        if not (marked.has_loss and marked.weights):
            return
        form = normal_form.normalize(marked.jaxpr, Region())
        inlined = jax_internals.with_body(marked.jaxpr, form.jaxpr)
        try:
            run = dataclasses.replace(marked, jaxpr=checkpointed(inlined)).backward()
        except (ValueError, NotImplementedError) as error:
            self.why_no_gradients = str(error).partition("\n")[0]
            return
        self.references.append(Reference(run, "gradient"))
        # A lone scalar loss may be near zero by chance, which inflates its relative error. So allow
        # it 25%, and rely on the gradients.
        if len(outputs.results) == 1:
            outputs.limits = Limits(0.25, 0.25)

    def _compare_gradients(self, run: Run, reference: Reference) -> Comparison:
        """Compares the gradients at a loss scale near the largest that does not overflow."""
        scale = 1.0
        if self.loss_scales and any(source.dtype == FLOAT16 for source in reference.sources):
            scale = min(max(self.loss_scales[1] / 2, 1), _LARGEST_SCALE)
        while True:
            found = Comparison(run._replace(args=[FLOAT32.type(scale)]), reference)
            if found.is_finite or scale == 1 or reference.has_nan:
                return found
            scale = max(scale / _BACKOFF, 1)


def _with_probes(program: Program, probe: Callable[[Graph, Editor], None]) -> Program:
    """Runs a pass on the program, and on the jaxprs inside it."""
    passes = Pass("bodies", bodies.run, is_essential=True), Pass("probe", probe, is_essential=True)
    jaxpr, _ = Rewriter(passes, program.context)(program.jaxpr, Place())
    return dataclasses.replace(program, jaxpr=jaxpr)


def distance(actual: Sequence[Array], expected: Sequence[Array]) -> float | None:
    """Returns the relative L2 error over all floating arrays, or `None` if there are none.

    A NaN gives an infinite error.
    """
    squares = [_squares(a, b) for a, b in zip(actual, expected, strict=True) if is_inexact(b)]
    if not squares:
        return None
    error, size = np.sum(squares, axis=0)
    if not math.isfinite(error + size):
        return math.inf
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def norm(arrays: Sequence[Array]) -> float:
    """Returns the joint L2 norm of floating arrays, leaving out the fill values of masks."""
    return math.sqrt(sum(_squares(x, x)[1] for x in arrays))


def is_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(on_host(x)).all() for x in filter(is_inexact, arrays))


def on_host(value: ArrayLike) -> np.ndarray:
    """Returns a floating array as a NumPy array, upcast to at least fp32."""
    array = np.asarray(value)
    return array.astype(FLOAT32) if array.itemsize < FLOAT32.itemsize else array


def _squares(actual: Array, expected: Array) -> list[float]:
    """Returns the squared norms of the difference and of `expected`, without mask fill values."""
    ours, exact = on_host(actual).ravel(), on_host(expected).ravel()
    if not np.abs(exact).max(initial=0) < _MASK:
        is_mask = (np.abs(exact) >= _MASK) & (ours == exact)
        ours, exact = ours[~is_mask], exact[~is_mask]
    with np.errstate(all="ignore"):
        sizes = np.abs(ours - exact), np.abs(exact)
    return [float(np.einsum("i,i", x, x, dtype=np.float64)) for x in sizes]


def _changed_loops(log: Log, float32_log: Log) -> Iterator[Loop]:
    for line, loop in log.loops.items():
        if (usual := float32_log.loops.get(line)) and usual.total != loop.total:
            yield Loop(usual.name, line, loop.total, usual.total, loop.was_stopped)


def _changed_choices(log: Log, float32_log: Log) -> Iterator[Choices]:
    totals, changes = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    for key, runs in float32_log.choices.items():
        for expected, actual in zip(runs, log.choices.get(key, ()), strict=False):
            # The order of the indices in a row does not count. An index that both runs chose occurs
            # twice here.
            both = np.sort(np.concatenate([expected, actual], -1))
            place = float32_log.names[key[0]], key[0][1]
            totals[place] += expected.size
            changes[place] += expected.size - int((both[..., 1:] == both[..., :-1]).sum())
    for (name, operation), total in (+totals).items():
        yield Choices(name, operation, total, changes[name, operation] / total)


def _changed_integers(found: Comparison) -> Iterator[Choices]:
    pairs = zip(found.results, found.reference.results, strict=True)
    differ = [np.asarray(a) != np.asarray(b) for a, b in pairs if not is_inexact(b)]
    if total := sum(each.size for each in differ):
        yield Choices("the results", INTEGER, total, int(sum(map(np.sum, differ))) / total)
