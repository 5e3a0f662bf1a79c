"""The runs that `audit` and `rules_for` make of one call."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

from mpjax._src import pipeline
from mpjax._src.audit import blame, comparison, interpreter, non_finite, probes
from mpjax._src.audit.blame import Blame, Limits
from mpjax._src.audit.comparison import Comparison, Judgement, Part, Reference
from mpjax._src.audit.non_finite import NonFinite
from mpjax._src.audit.program import Program, Subject
from mpjax._src.audit.sites import loss_scales
from mpjax._src.compat import jax_internals
from mpjax._src.ir import normal_form
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.regions import Region
from mpjax._src.passes import bodies
from mpjax._src.rewrite.editor import Editor, Pass
from mpjax._src.util.dtypes import FLOAT16

Measure = Literal["output", "gradient"]
_LARGEST_SCALE = 2.0**24  # as in `with_loss_scaling`


def errors_of(found: dict[Measure, Comparison]) -> dict[Measure, float]:
    return {measure: each.error for measure, each in found.items() if each.error is not None}


class Study:
    """Whatever needs values is computed when it is first asked for."""

    def __init__(self, subject: Subject) -> None:
        self._program = program = subject.marked
        self.notes = program.rewritten(pipeline.PASSES).notes
        self.why_no_gradients: str | None = None
        self._probes = probes.Probes(probes.fused_scores(self.notes))
        watching = program.with_passes(_at_every_depth(self._probes.watch))
        watched = list(probes.watched(watching.jaxpr))
        if subject.is_abstract:
            for site, runs in watched:
                site.runs += runs
        else:
            Reference(watching.forward())
        self.sites = list(dict.fromkeys(site for site, _ in watched if site.runs))
        self.overflows = list(dict.fromkeys(s.name for s in self.sites if s.headroom < 1))

    @functools.cached_property
    def references(self) -> dict[Measure, Reference]:
        marked = self._program.with_passes(_at_every_depth(self._probes.mark))
        found: dict[Measure, Reference] = {"output": Reference(marked.forward())}
        if marked.has_loss and marked.weights:
            form = normal_form.normalize(marked.jaxpr, Region())
            inlined = jax_internals.with_body(marked.jaxpr, form.jaxpr)
            try:
                run = dataclasses.replace(
                    marked, jaxpr=interpreter.checkpointed(inlined)
                ).backward()
            except (ValueError, NotImplementedError) as error:
                self.why_no_gradients = str(error).partition("\n")[0]
            else:
                found["gradient"] = Reference(run)
        return found

    @property
    def loss_scales(self) -> tuple[float, float] | None:
        is_measured = "gradient" in self.references
        return loss_scales(self._probes.everywhere()) if is_measured else None

    def compare(self, real: Program) -> dict[Measure, Comparison]:
        found: dict[Measure, Comparison] = {}
        found["output"] = comparison.compare(real.forward(), self.references["output"])
        if reference := self.references.get("gradient"):
            # Dynamic scaling settles just below the largest scale that fits.
            needs_scale = any(source.dtype == FLOAT16 for source in reference.sources)
            highest = self.loss_scales[1] if needs_scale and self.loss_scales else 1
            scale = min(max(highest / 2, 1), _LARGEST_SCALE)
            found["gradient"] = comparison.compare_scaled(real.backward(), reference, scale)
        return found

    def limits(self, measure: Measure) -> Limits:
        reference = self.references[measure]
        limits = Limits.of(list(reference.sources), is_gradient=measure == "gradient")
        # One number may be near zero by chance, and then its relative error says little.
        is_lone = measure == "output" and len(reference.results) == 1
        return Limits(0.25, 0.25) if is_lone and "gradient" in self.references else limits

    def worst(self, found: dict[Measure, Comparison]) -> Measure:
        """The error to explain: the gradients', unless the outputs' is further beyond its limit."""

        def excess(measure: Measure) -> float:
            return (found[measure].error or 0) / self.limits(measure).smooth

        is_gradient = "gradient" in found and excess("output") <= max(excess("gradient"), 1)
        return "gradient" if is_gradient else "output"

    def blame(self, measure: Measure, found: Comparison) -> Blame:
        reference, error = self.references[measure], found.error or 0
        return blame.find(reference, found.run.args, error, self.limits(measure))

    def judge(self, measure: Measure, found: Comparison) -> Judgement:
        return Judgement(found, self.references[measure], is_gradient=measure == "gradient")

    def blame_for(self, measure: Measure, found: Comparison, part: Part) -> Blame:
        narrowed = copy.copy(self.references[measure])
        narrowed.part = part
        limit = min(part.error, 1) / 4
        return blame.find(narrowed, found.run.args, part.error, Limits(limit, limit))

    def first_non_finite(self, found: dict[Measure, Comparison]) -> NonFinite | None:
        for measure, each in found.items():
            if each.is_finite and each.error != math.inf:
                continue
            reference, is_forward = self.references[measure], measure == "output"
            is_loss = self._program.has_loss and not comparison.is_finite(reference.results[:1])
            direction = "forward" if is_forward else "backward"
            counts_masks = is_loss or not is_forward
            if first := non_finite.find(each.run, reference, direction, counts_masks=counts_masks):
                return first
        return None


def _at_every_depth(probe: Callable[[Graph, Editor], None]) -> list[Pass]:
    return [Pass("bodies", bodies.run, is_essential=True), Pass("probe", probe, is_essential=True)]
