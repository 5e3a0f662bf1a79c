"""Puts probes into an fp32 program, wherever its policies would round.

There are two kinds of probe, and both are primitives that return their operand. A `watch` records
the statistics of a site's values. A `mark` does nothing by itself: it tells the interpreters in
`reference` where to simulate rounding, and its transpose marks the cotangent in the backward pass.

The notes of the policy's own passes are read here too, since they say which matmuls are fused.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching

from mpjax._src.audit import sites
from mpjax._src.audit.sites import Magnitudes, Site, Source
from mpjax._src.compat import jax_internals
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.fp8.quantization import Quantizer
from mpjax._src.ir import calls, equations
from mpjax._src.ir.define import as_stored, define
from mpjax._src.ir.graph import Graph, Treatment
from mpjax._src.ir.regions import Region
from mpjax._src.passes import half_matmul
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.rewrite.editor import Editor, Note, Replacement
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, HALF, DType


class PassOutcome(NamedTuple):
    """The places where one pass ran, or where it declined for one reason."""

    name: str  # the name of the pass
    reason: str | None  # why it declined, or `None` if it ran
    places: tuple[str, ...]  # module paths, or source lines


class _NameAndReason(NamedTuple):
    name: str  # the module's path, or the source line
    reason: str | None  # why it is not fused


class AttentionOutcome(_NameAndReason):
    """Whether one attention is fused. It unpacks as its name and reason alone."""

    form: str | None = None  # the form of the kernel's mask, such as "causal + key padding"
    devices: tuple[str, ...] = ()  # when auditing on a CPU, the kinds of device that would fuse it


def pass_outcomes(notes: Sequence[Note]) -> list[PassOutcome]:
    places: dict[tuple[str, str | None], dict[str, None]] = collections.defaultdict(dict)
    for note in notes:
        places[note.name, note.reason][_place(note)] = None
    return [PassOutcome(*outcome, tuple(names)) for outcome, names in places.items()]


def attention_outcomes(notes: Sequence[Note]) -> Iterator[AttentionOutcome]:
    found = ((_place(x), x.reason, x.details) for x in notes if x.name == "attention")
    for name, reason, details in dict.fromkeys(found):
        outcome = AttentionOutcome(name, reason)
        if reason is None:
            outcome.form, outcome.devices = details[0], details[1:]
        yield outcome


def _place(note: Note) -> str:
    return note.region.path or sites.locate(note.eqn, note.region).name


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """Says how the policy would round one value and its cotangent."""

    source: Source
    rounds_value: bool = True
    rounds_cotangent: bool = True
    gradients: Magnitudes | None = None  # where to record the statistics of the cotangent
    prescale: float = 1.0  # a factor on the value while it is rounded
    quantizer: Quantizer | None = None  # for a scaled tensor, in place of a plain cast


class Probes:
    """The two passes `watch` and `mark`, which share their sites.

    Attributes:
      sites: the matmuls and casts that either pass has met, including those in derivative rules.
    """

    def __init__(self, notes: Sequence[Note]) -> None:
        fused = (x for x in notes if x.name in ("attention", "loss") and x.reason is None)
        self._fused = {_matmul_key(note.eqn, note.region) for note in fused}
        self.sites: dict[Hashable, Site] = {}

    def watch(self, graph: Graph, edit: Editor) -> None:
        """Adds a `watch` after each matmul, each opaque call, and all else that may overflow."""
        stored = sites.storage_sites(graph)
        for eqn in graph.eqns:
            if graph.treatment(eqn) or sites.is_cast_to_float16(eqn):
                site, operands = self._site(graph, eqn), eqn.invars
            elif eqn in stored and stored[eqn].dtype == FLOAT16:
                site, operands = stored[eqn], []
            elif found := sites.opaque_call_site(graph, eqn):
                site, operands = found, eqn.invars[: found.grid_operands]
            else:
                continue
            _probe_result(edit.replace(eqn), eqn, watch_p, *operands, site=site)

    def mark(self, graph: Graph, edit: Editor) -> None:
        """Adds `mark`s around each half or fp8 matmul, and after each stored activation."""
        stored = sites.storage_sites(graph)
        for eqn in graph.eqns:
            treatment = graph.treatment(eqn)
            if treatment and ((site := self._site(graph, eqn)).quantizers or site.dtype in HALF):
                _mark_matmul(edit.replace(eqn), eqn, site, treatment)
            elif eqn in stored:
                mark = Mark(stored[eqn].source)
                _probe_result(edit.replace(eqn), eqn, mark_p, mark=mark, is_cotangent=False)

    def _site(self, graph: Graph, eqn: JaxprEqn) -> Site:
        region = graph.region(eqn)
        key = eqn.outvars[0], region, graph.treatment(eqn), fp8_rewrite.choose(graph, eqn)
        if key not in self.sites:
            is_fused = _matmul_key(eqn, region) in self._fused
            self.sites[key] = sites.matmul_or_cast_site(graph, eqn, is_fused)
        return self.sites[key]


def _matmul_key(eqn: JaxprEqn, region: Region) -> Hashable:
    """Identifies a matmul across rewrites of the program, which may copy its equation."""
    numbers = eqn.params.get("dimension_numbers")
    return id(eqn.source_info.traceback), region, eqn.outvars[0].aval, numbers


def _mark_matmul(new: Replacement, eqn: JaxprEqn, site: Site, treatment: Treatment) -> None:
    """Marks the operands and the result of a matmul."""
    # A matmul that the model itself runs in half rounds by its dtypes, and not at its marks.
    is_converted, operands = treatment.half is not None, list(eqn.invars)
    half_mark = functools.partial(Mark, quantizer=sites.FITTED if site.is_scaled else None)
    for side, is_weight in enumerate(treatment.weights):
        if site.quantizers:
            mark = Mark(site.source, rounds_cotangent=False, quantizer=site.quantizers[side + 1])
        elif isinstance(operands[side], Var) and equations.is_inexact(operands[side]):
            has_half_gradient = not is_weight or equations.is_convolution(eqn)
            gradients = site.gradients[side + 1] if has_half_gradient else None
            mark = half_mark(
                site.source, is_converted, is_converted and has_half_gradient, gradients
            )
        else:
            continue
        operands[side] = marked = new.like(eqn.invars[side])
        new.emit(mark_p, [eqn.invars[side]], marked, mark=mark, is_cotangent=False)
    is_cotangent = site.region.backward and not site.quantizers
    if site.quantizers:  # next to fp8's rounding, that of the bf16 result is negligible
        mark = Mark(site.source, rounds_value=False, quantizer=site.quantizers[0])
    else:
        rounds = is_converted and not site.has_wider_result
        rounds_cotangent = rounds if is_cotangent else is_converted
        mark = half_mark(site.source, rounds, rounds_cotangent, site.gradients[0], site.prescale)
    _probe_result(new, eqn.replace(invars=operands), mark_p, mark=mark, is_cotangent=is_cotangent)


def _probe_result(
    new: Replacement, eqn: JaxprEqn, probe: Primitive, *others: jax_internals.Atom, **params: object
) -> None:
    """Emits the equation, followed by a probe on its first result."""
    out, *rest = eqn.outvars
    new.add(eqn.replace(outvars=[raw := new.like(out), *rest]))
    new.emit(probe, [raw, *others], out, **params)


def watched_sites(jaxpr: jax_internals.AnyJaxpr) -> Iterator[tuple[Site, int]]:
    """Yields each site in program order, with the number of times that it runs.

    The count assumes that each branch and each `while` body runs once.
    """
    for eqn in jax_internals.body_of(jaxpr).eqns:
        if eqn.primitive is watch_p:
            yield eqn.params["site"], eqn.params["site"].runs_by_estimate
        times = equations.count([eqn.params["length"]]) if eqn.primitive.name == "scan" else 1
        if eqn.primitive.name == "shard_map":
            times = math.prod(eqn.params["mesh"].shape[n] for n in eqn.params["newly_manual_axes"])
        for body in calls.bodies(eqn):
            yield from ((site, times * runs) for site, runs in watched_sites(body.jaxpr))


def _watch(_platform: str, result: Array, *operands: Array, site: Site) -> Array:
    """Records one run of a site: the magnitudes of its tensors, and its own rounding error."""
    tensors, error = [result] if site.reason == sites.STORED else list(operands[:2]), jnp.zeros(())
    quantizers = (sites.FITTED,) * 2 if site.is_scaled else site.quantizers[1:]
    if site.is_kernel or not jnp.issubdtype(site.dtype, jnp.floating):
        tensors = []
    elif site.matmul is not None:
        exact = result
        if site.dtype in HALF or site.quantizers:
            static = site.matmul, site.dtype, site.prescale, quantizers
            exact, error = _exact_result_and_error(*static, result, *operands)
        tensors.insert(0, exact if site.prescale == 1 else exact * site.prescale)

    def record(summaries: list[Array], error: Array, runs: Array) -> None:
        for magnitudes, summary in zip(site.values, summaries, strict=False):
            magnitudes.add(summary)
        found = math.inf if math.isnan(error) else float(error)
        with sites.lock:
            site.runs += int(runs)
            site.rounding_error = max(site.rounding_error, found)

    result_dtype = FLOAT32 if site.has_wider_result or site.is_scaled else site.dtype
    formats = result_dtype, *(quantizers or [site.dtype] * 2)
    summaries = list(map(sites.summarise, tensors, formats))
    jax.debug.callback(record, summaries, error, math.prod(operands[: site.grid_operands]))
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _exact_result_and_error(
    matmul: Matmul, half: DType, prescale: float, quantizers: tuple[Quantizer, ...], *arrays: Array
) -> tuple[Array, Array]:
    """Returns a matmul's fp32 result, and the relative error of computing it in `half` or fp8.

    `quantizers` are those of the operands, if they are scaled. `arrays` are the traced result,
    followed by the operands.
    """
    result, lhs, rhs, *others = arrays
    if lhs.dtype in HALF and rhs.dtype in HALF:  # the model's own half matmul may have overflowed
        wide = lhs.astype(FLOAT32), rhs.astype(FLOAT32)
        result = matmul.op.bind(*wide, *others, **matmul.params_for(FLOAT32))
    if quantizers:
        pair = quantizers[0].rounded(lhs), quantizers[1].rounded(rhs)
        rounded = matmul.op.bind(*pair, *others, **matmul.params_for(FLOAT32))
    else:
        scaled = lhs if prescale == 1 else lhs * prescale
        rounded = half_matmul.bind(matmul, half, scaled, rhs, *others)
    result = result.astype(FLOAT32)
    unit = jnp.maximum(jnp.abs(result).max(initial=0), 1e-30)
    difference = (as_stored(rounded) / prescale - result) / unit
    size = jnp.maximum(jnp.square(result / unit).sum(), 1)
    return result, jnp.sqrt(jnp.square(difference).sum() / size)


watch_p = define("watch", _watch, lambda x, *_, site: x)
mark_p = define("mark", lambda _, x, **__: x, lambda x, **_: x)
ad.deflinear2(mark_p, lambda g, _, mark, **__: [mark_p.bind(g, mark=mark, is_cotangent=True)])
batching.defvectorized(mark_p)
