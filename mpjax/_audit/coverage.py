"""Saying so when much of the work has stayed in fp32."""

import collections
from collections.abc import Sequence

from mpjax._audit import findings
from mpjax._audit.sites import Site
from mpjax._text import percent

_LOW_SHARE = 0.5
_NOTABLE = 0.1  # of the FLOPs


def shortfall(sites: Sequence[Site]) -> str | None:
    share = findings.half_share(sites)
    if share >= _LOW_SHARE or not any(site.flops for site in sites):
        return None
    return f"Only {percent(share)} of its matmul FLOPs run in half precision."


def why_none(sites: Sequence[Site]) -> str:
    if not sites:
        return "It runs no matmul for a policy to convert."
    has_policy = any(site.region.origin is not None for site in sites)
    return "The table says why." if has_policy else "Give the model a half policy first."


def advice(sites: Sequence[Site]) -> list[str]:
    """On kernels, and if the share is low, on all else that no rule has put in fp32."""
    total, is_low = sum(site.flops for site in sites), shortfall(sites) is not None
    kernels, others = (collections.Counter[tuple[str, str | None]]() for _ in range(2))
    has_policy = any(site.region.is_half for site in sites)
    for site in sites:
        if site.is_narrow or not site.flops:
            continue
        if site.is_given_float32 and site.region.is_half:
            kernels[site.line, site.region.compute.name] += site.flops
        elif is_low and has_policy and (site.region.is_half or site.region.origin is None):
            others[site.line, site.reason] += site.flops
    texts = [
        f"The kernel at {line} gets fp32 operands, so {percent(flops / total)} of the matmul FLOPs "
        f"stay in fp32: a policy does not enter a kernel. Cast its operands to {dtype} just before "
        "the call, or keep the cast that the model had there."
        for (line, dtype), flops in kernels.most_common()
        if is_low or flops >= _NOTABLE * total
    ]
    return texts + [
        f"{percent(flops / total)} of the matmul FLOPs, at {line}, are not in half: {reason}."
        for rank, ((line, reason), flops) in enumerate(others.most_common())
        if flops >= _NOTABLE * total or not (rank or texts)
    ]
