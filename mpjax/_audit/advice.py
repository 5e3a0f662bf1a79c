"""Saying what to change, worst first."""

import math
import re
from collections.abc import Iterator, Sequence

from mpjax._audit import suggest
from mpjax._audit.blame import NOT_FINITE, Blame
from mpjax._audit.comparison import Loop
from mpjax._audit.non_finite import NonFinite
from mpjax._audit.parts import Part
from mpjax._audit.sites import Cause, Site, Source
from mpjax._text import percent

_FEW = 8  # kinds of place, where like layers count once
_CAST = "Whether a cast, the model's `dtype` or the policy's output dtype asks for that dtype,"


def on_part(part: Part, name: str) -> str:
    if part.over_typical is not None:
        fault = f"is near zero in fp32, and off by {percent(part.over_typical)} of a typical one"
    elif part.is_flushed:
        fault = "is zero, and in fp32 it is not"
    else:
        fault = f"is off by {percent(part.error)}"
    return f"{name[0].upper()}{name[1:]} {fault}."


def how_to_narrow_down(sites: Sequence[Site]) -> str:
    """Where no culprit is known."""
    policies = {site.region.policy for site in sites if site.region.is_half}
    rewrites = {
        "attention=fused": any(policy.fused_attention for policy in policies),
        "loss=fused": any(policy.fused_loss for policy in policies),
        "gradients=scaled": any(policy.scaled_gradients for policy in policies),
    }
    if options := [option for option, is_on in rewrites.items() if is_on]:
        trial = f"{' and '.join(options)} left out"
    elif all(policy.minimal_passes for policy in policies):
        trial = "parts of it under mpjax.full_precision"
    else:
        trial = "passes=minimal"
    return f"To narrow it down, audit it with {trial}."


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
        return f"{_CAST} make it float32."
    if first.is_quantized:
        return "Wrap it in mpjax.autocast with the policy 'mixed_bfloat16'."
    if first.cause is Cause.STORAGE:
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
                f"The value at {site.line} does not fit in {site.dtype.name}. {_CAST} make that "
                "float32."
            )


def on_non_finite(first: NonFinite) -> str:
    if first.in_float32:
        return f"{first} Check {'the batch and the weights' if first.is_given else 'that step'}."
    return f"{first} Try that step, and those that feed it, under mpjax.full_precision."


def on_loop(loop: Loop) -> str:
    turns = f"had not ended after {loop.turns:,}" if loop.was_stopped else f"takes {loop.turns:,}"
    return (
        f"The loop at {loop.line} {turns} turns, and takes {loop.turns_in_float32:,} in fp32. "
        "Loosen its tolerance if it has one, or wrap the loop in mpjax.full_precision."
    )
