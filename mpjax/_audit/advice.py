"""Saying what the figures mean: one verdict, and what to change, worst first."""

import math
import re
from collections.abc import Iterator, Sequence

from mpjax._audit import suggest
from mpjax._audit.blame import NOT_FINITE, Blame
from mpjax._audit.comparison import Comparison, Loop
from mpjax._audit.non_finite import NonFinite
from mpjax._audit.sites import Cause, Site, Source
from mpjax._audit.study import Measure, Study, errors_of
from mpjax._text import percent

_FEW = 8  # kinds of place, where like layers count once
_MOST_FROM_FLIPS = 0.5  # an untrained ResNet's gradients are off by a fifth, also by hand
_NO_POLICY = "Nothing runs in half precision, so there is no conversion to judge."


def verdict(
    study: Study,
    found: dict[Measure, Comparison],
    blame: Blame,
    culprits: Sequence[str],
    first: NonFinite | None,
) -> str:
    loops = [loop for each in found.values() for loop in each.loops if loop.is_far_longer]
    errors = errors_of(found)
    off = " and ".join(f"its {measure}s by {percent(error)}" for measure, error in errors.items())
    off = f"It differs from fp32: {off}." if off else ""
    if study.why_no_gradients:
        off += f" (The backward pass was not measured: {study.why_no_gradients})"
    if first and (first.in_float32 or not study.overflows):
        return " ".join([f"Do not trust this run. {first}", *culprits[:1]])
    if study.overflows:
        cure = "Use the rules below" if suggest.against_overflow(study.sites) else "See the advice"
        return f"Do not trust this conversion: values overflow. {cure}, or use bfloat16."
    if not any(reference.sources for reference in study.references.values()):
        repair = "The table says why." if study.notes else "Give the model a policy first."
        return f"{_NO_POLICY} {repair}"
    if culprits or loops:
        return f"Check this conversion. {off} {culprits[0] if culprits else on_loop(loops[0])}"
    beyond = [measure for measure, error in errors.items() if error > study.limits(measure).rough]
    kind = "That is ordinary rounding."
    is_smooth = beyond != ["gradient"] or blame.first_order > study.limits("gradient").rough
    if not is_smooth and errors["gradient"] < _MOST_FROM_FLIPS:
        kind = "Most of that comes from units, such as ReLUs, that any rounding flips."
    elif beyond:
        return (
            f"Check this conversion. {off} That is more than usual, but many places share it. "
            "report.rules_for(tolerance) finds the modules that need more precision."
        )
    if not errors:
        changed = [each.changed_share for each in found["output"].choices if each.is_of_results]
        which = (
            f"{percent(changed[0])} of its integers differ from fp32's" if changed else "no arrays"
        )
        return f"The function returns no floating values to judge: {which}. Audit its logits."
    is_scaled = "gradient" in found and found["gradient"].run.args[0] > 1
    if is_scaled and study.loss_scales and study.loss_scales[0] > 1:
        kind += " Those gradients need loss scaling: use with_loss_scaling and mpjax.grad."
    return f"This conversion looks sound. {off} {kind}"


def on_culprits(blame: Blame, what: str, sites: Sequence[Site]) -> list[str]:
    """Nothing, unless a few places cause most of the error."""
    kinds: dict[tuple[str, str, Cause], list[Source]] = {}
    for source in blame.culprits:
        family = re.sub(r"\d+", "", source.name) if source.is_module else ""
        kinds.setdefault((family, source.line, source.cause), []).append(source)
    shares = blame.shares()
    if len(kinds) > _FEW or sum(shares[source] for source in blame.culprits) < 0.5:
        return []
    texts = []
    for group in kinds.values():
        error = math.hypot(*(blame.errors[source] for source in group))
        is_finite = error < NOT_FINITE
        effect = f"puts {what} off by {percent(error)}" if is_finite else "leads to a NaN or inf"
        texts.append((-error, f"{described(group)} {effect}. {repair(group, sites)}"))
    return [text for _, text in sorted(texts)]


def described(group: Sequence[Source]) -> str:
    first, others = group[0], len({source.name for source in group}) - 1
    what = {
        Cause.MATMUL: "Rounding the matmul",
        Cause.STORAGE: "Storing the value",
        Cause.MODEL: f"Working in {first.dtype.name}",
    }[first.cause]
    modules = f"{first.name} and {others} like it" if others else first.name
    # Outside modules, the name also has the line in a library that the user's line leads to.
    place = first.name if first.name.startswith(first.line) else first.line
    return (
        f"{what} at {place}, in the module {modules}," if first.is_module else f"{what} at {place}"
    )


def repair(group: Sequence[Source], sites: Sequence[Site]) -> str:
    first = group[0]
    if takes_a_rule(first, sites):
        return f"Give the whole model's with_policy the rules {suggest.moving(group, sites)}."
    if first.cause is Cause.MODEL:
        return "That comes from the model's `dtype` or the policy's output dtype: make it float32."
    if first.is_quantized:
        return "Wrap it in mpjax.autocast with the policy 'mixed_bfloat16'."
    if first.cause is Cause.STORAGE and first.policy.half_activations:
        return "Wrap it in mpjax.full_precision, or leave out activations=half."
    return "Wrap it in mpjax.full_precision."


def takes_a_rule(source: Source, sites: Sequence[Site]) -> bool:
    if source.cause is Cause.MODEL:
        return any(s.name == source.name and s.is_half_as_stored and s.takes_a_rule for s in sites)
    return source.is_module


def on_overflows(sites: Sequence[Site]) -> Iterator[str]:
    """What to do where no suggested rule helps."""
    for site in suggest.at_risk(sites):
        if site.takes_a_rule:
            continue
        if site.source.cause is Cause.MATMUL or site.is_half_as_stored:
            yield f"Wrap the matmul at {site.line} in mpjax.full_precision."
        elif site.source.cause is Cause.STORAGE:
            yield (
                f"activations=half stores the value at {site.line} in float16: leave the option "
                "out, or use bfloat16."
            )
        else:
            yield (
                f"The cast to {site.dtype.name} at {site.line} comes from the model's `dtype` or "
                "the policy's output dtype: make that float32."
            )


def on_non_finite(first: NonFinite) -> str:
    if first.in_float32:
        return f"{first} Check {'the batch and the weights' if first.is_given else 'that step'}."
    return f"{first} Run that step under mpjax.full_precision or an fp32 rule."


def on_loop(loop: Loop) -> str:
    turns = f"had not ended after {loop.turns:,}" if loop.was_stopped else f"takes {loop.turns:,}"
    return (
        f"The loop at {loop.line} {turns} turns, and takes {loop.turns_in_float32:,} in fp32. Its "
        "tolerance may be finer than rounding: loosen it, or wrap the loop in mpjax.full_precision."
    )
