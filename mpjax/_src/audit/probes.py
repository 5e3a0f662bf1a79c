"""What each of the engine's passes does in a program, or declines to do.

Probes at each place where a policy would round an fp32 program.
"""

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

from mpjax._src.audit import sites as sites_lib
from mpjax._src.audit.interpreter import lock
from mpjax._src.audit.program import locate
from mpjax._src.audit.sites import (
    STORED,
    Magnitudes,
    Site,
    Source,
    narrows,
    of,
    out_of_reach,
    summarise,
)
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.fp8.primitives import exponent_of_product
from mpjax._src.fp8.quantization import Quantizer, rescaled
from mpjax._src.ir import calls, dots, equations
from mpjax._src.ir.define import as_stored, define
from mpjax._src.ir.graph import Graph, Treatment
from mpjax._src.ir.regions import Region
from mpjax._src.passes import half_matmul
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.rewrite.editor import Editor, Note
from mpjax._src.rewrite.replacement import Replacement
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, HALF, DType


class PassOutcome(NamedTuple):
    name: str  # of the pass
    reason: str | None  # why it declined, or `None` if it fired
    places: tuple[str, ...]  # module paths, or source lines


class _NameAndReason(NamedTuple):
    name: str  # the module's path, or the source line
    reason: str | None  # why it is not fused


class AttentionOutcome(_NameAndReason):
    """It unpacks as its name and reason. Reports that were pickled earlier have only those."""

    form: str | None = None  # of the mask that the kernel gets, such as "causal + key padding"
    devices: tuple[str, ...] = ()  # on a CPU, the kinds that would fuse it


def of_passes(notes: Sequence[Note]) -> list[PassOutcome]:
    places: dict[tuple[str, str | None], dict[str, None]] = {}
    for note in notes:
        places.setdefault((note.name, note.reason), {})[_name(note)] = None
    return [PassOutcome(*outcome, tuple(names)) for outcome, names in places.items()]


def of_attention(notes: Sequence[Note]) -> list[AttentionOutcome]:
    found = ((_name(n), n.reason, n.details) for n in notes if n.name == "attention")
    return [_attention(*each) for each in dict.fromkeys(found)]


def _attention(name: str, reason: str | None, details: tuple[str, ...]) -> AttentionOutcome:
    outcome = AttentionOutcome(name, reason)
    if reason is None:
        outcome.form, outcome.devices = details[0], details[1:]
    return outcome


def fused_scores(notes: Sequence[Note]) -> set[Hashable]:
    """The keys of the matmuls whose results a kernel or a chunk never rounds."""
    fused = (note for note in notes if note.name in ("attention", "loss") and note.reason is None)
    return {key_of(note.eqn, note.region) for note in fused}


def key_of(eqn: JaxprEqn, region: Region) -> Hashable:
    """The same for a matmul in each walk over the program, which may copy its equation."""
    numbers = eqn.params.get("dimension_numbers")
    return id(eqn.source_info.traceback), region, eqn.outvars[0].aval, numbers


def _name(note: Note) -> str:
    return note.region.path or locate(note.eqn, note.region).name


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """One value that would be rounded, or whose cotangent would."""

    source: Source
    rounds_value: bool
    rounds_cotangent: bool
    gradients: Magnitudes | None = None  # where to measure that cotangent
    prescale: float = 1.0
    quantizer: Quantizer | None = None


class Probes:
    """Two passes that share their sites: `watch` measures values, and `mark` only marks them."""

    def __init__(self, fused: set[Hashable]) -> None:
        self._fused = fused
        self._sites: dict[Hashable, Site] = {}

    def watch(self, graph: Graph, edit: Editor) -> None:
        stored = sites_lib.stored(graph)
        for eqn in graph.eqns:
            if graph.treatment(eqn) or narrows(eqn):
                site, operands = self._site(graph, eqn), eqn.invars
            elif eqn in stored and stored[eqn].dtype == FLOAT16:
                site, operands = stored[eqn], []
            elif found := out_of_reach(graph, eqn):
                site, operands = found, eqn.invars[: found.grid_operands]
            else:
                continue
            _then(edit.replace(eqn), eqn, watch_p, operands, site=site)

    def mark(self, graph: Graph, edit: Editor) -> None:
        stored = sites_lib.stored(graph)
        for eqn in graph.eqns:
            treatment = graph.treatment(eqn)
            if treatment and (site := self._site(graph, eqn)).quantizers:
                _mark_quantized_matmul(edit.replace(eqn), eqn, site)
            elif treatment and site.dtype in HALF:
                _mark_matmul(edit.replace(eqn), eqn, site, treatment)
            elif eqn in stored:
                mark = Mark(stored[eqn].source, rounds_value=True, rounds_cotangent=True)
                _then(edit.replace(eqn), eqn, mark_p, [], mark=mark, is_cotangent=False)

    def everywhere(self) -> list[Site]:
        """The matmuls and casts, those in derivative rules too."""
        return list(self._sites.values())

    def _site(self, graph: Graph, eqn: JaxprEqn) -> Site:
        key = (
            eqn.outvars[0],
            graph.region(eqn),
            graph.treatment(eqn),
            fp8_rewrite.choose(graph, eqn),
        )
        if key not in self._sites:
            self._sites[key] = of(graph, eqn, key_of(eqn, key[1]) in self._fused)
        return self._sites[key]


def _mark_matmul(new: Replacement, eqn: JaxprEqn, site: Site, treatment: Treatment) -> None:
    # What the model itself runs in half is known by its dtypes.
    is_ours, operands = treatment.half is not None, list(eqn.invars)
    for side, is_weight in enumerate(treatment.weights):
        if isinstance(operand := operands[side], Var) and equations.is_inexact(operand):
            is_half = not is_weight or dots.is_convolution(eqn)
            gradients = site.gradients[side + 1] if is_half else None
            mark = Mark(site.source, is_ours, is_ours and is_half, gradients)
            operands[side] = marked = new.like(operand)
            new.emit(mark_p, [operand], marked, mark=mark, is_cotangent=False)
    rounds, is_gradient = is_ours and not site.has_wider_result, site.region.backward
    rounds_cotangent = rounds if is_gradient else is_ours
    mark = Mark(site.source, rounds, rounds_cotangent, site.gradients[0], site.prescale)
    _then(new, eqn.replace(invars=operands), mark_p, [], mark=mark, is_cotangent=is_gradient)


def _mark_quantized_matmul(new: Replacement, eqn: JaxprEqn, site: Site) -> None:
    """Beside fp8's rounding, that of the bf16 results does not count."""
    of_cotangent, *own = site.quantizers
    marks = (Mark(site.source, True, False, quantizer=each) for each in own)
    operands: list[Atom] = [
        new.emit(mark_p, [operand], new.like(operand), mark=mark, is_cotangent=False)
        for operand, mark in zip(eqn.invars, marks, strict=True)
    ]
    mark = Mark(site.source, rounds_value=False, rounds_cotangent=True, quantizer=of_cotangent)
    _then(new, eqn.replace(invars=operands), mark_p, [], mark=mark, is_cotangent=False)


def _then(
    new: Replacement, eqn: JaxprEqn, probe: Primitive, others: Sequence[Atom], **params: object
) -> None:
    out, *rest = eqn.outvars
    new.add(eqn.replace(outvars=[raw := new.like(out), *rest]))
    new.emit(probe, [raw, *others], out, **params)


def watched(jaxpr: AnyJaxpr) -> Iterator[tuple[Site, int]]:
    """In program order, each with how often it runs if every branch and `while` body runs once."""
    for eqn in jax_internals.body_of(jaxpr).eqns:
        if eqn.primitive is watch_p:
            yield eqn.params["site"], eqn.params["site"].runs_by_estimate
        turns = equations.count([eqn.params["length"]]) if eqn.primitive.name == "scan" else 1
        if eqn.primitive.name == "shard_map":
            turns = math.prod(eqn.params["mesh"].shape[n] for n in eqn.params["newly_manual_axes"])
        for body in calls.bodies(eqn):
            yield from ((site, turns * runs) for site, runs in watched(body.jaxpr))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _exact_and_error(
    matmul: Matmul,
    half: DType,
    prescale: float,
    quantizers: tuple[Quantizer, ...],
    result: Array,
    *operands: Array,
) -> tuple[Array, Array]:
    lhs, rhs, *others = operands
    if lhs.dtype in HALF and rhs.dtype in HALF:  # the model's own half matmul may have overflowed
        wide = lhs.astype(FLOAT32), rhs.astype(FLOAT32)
        result = matmul.op.bind(*wide, *others, **matmul.params_for(FLOAT32))
    if quantizers:
        values, exponents = zip(quantizers[1](lhs), quantizers[2](rhs), strict=True)
        exponent = exponent_of_product(matmul, jax.typeof(result), *exponents)
        rounded = rescaled(matmul(*values), exponent)
    else:
        lhs = lhs if prescale == 1 else lhs * prescale
        rounded = half_matmul.bind(matmul, half, lhs, rhs, *others)
    result = result.astype(FLOAT32)
    unit = jnp.maximum(jnp.abs(result).max(initial=0), 1e-30)
    difference = (as_stored(rounded) / prescale - result) / unit
    size = jnp.maximum(jnp.square(result / unit).sum(), 1)
    return result, jnp.sqrt(jnp.square(difference).sum() / size)


def _watch(_platform: str, result: Array, *operands: Array, site: Site) -> Array:
    tensors, error = [result] if site.reason == STORED else list(operands[:2]), jnp.zeros(())
    runs = math.prod(operands[: site.grid_operands])
    if site.is_kernel or not (site.quantizers or jnp.issubdtype(site.dtype, jnp.floating)):
        tensors = []
    elif site.matmul is not None:
        exact = result
        if site.dtype in HALF or site.quantizers:
            exact, error = _exact_and_error(
                site.matmul, site.dtype, site.prescale, site.quantizers, result, *operands
            )
        tensors.insert(0, exact if site.prescale == 1 else exact * site.prescale)

    def record(summaries: list[Array], error: Array, runs: Array) -> None:
        for magnitudes, summary in zip(site.values, summaries, strict=False):
            magnitudes.add(summary)
        with lock:
            site.runs += int(runs)
            found = math.inf if math.isnan(error) else float(error)
            site.rounding_error = max(site.rounding_error, found)

    dtypes = [
        FLOAT32 if site.has_wider_result else site.dtype,
        *(site.quantizers[1:] or [site.dtype] * 2),
    ]
    jax.debug.callback(record, list(map(summarise, tensors, dtypes)), error, runs)
    return result


def record_gradient(mark: Mark, gradient: Array) -> None:
    if mark.gradients is not None:
        summary = summarise(gradient, mark.source.dtype)
        jax.debug.callback(functools.partial(Magnitudes.add, mark.gradients), summary)


# Each returns its first operand. It is for the interpreters in `reference` to act on a mark.
watch_p = define("watch", _watch, lambda x, *_, site: x)
mark_p = define("mark", lambda _, x, **__: x, lambda x, **_: x)
ad.deflinear2(mark_p, lambda g, _, mark, **__: [mark_p.bind(g, mark=mark, is_cotangent=True)])
batching.defvectorized(mark_p)
