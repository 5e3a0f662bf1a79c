"""Turning what the probes saw into figures: one row for each module, and loss scales."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from mpjax._audit.sites import Site, Source


@dataclasses.dataclass(frozen=True)
class Row:
    """One module's own matmuls, or those on one source line."""

    name: str
    dtype: str
    flops: int
    half_share: float
    reasons: tuple[str, ...]  # why matmuls stayed out of half, or out of fp8 under `mixed_float8`
    smallest: float  # of the magnitudes that are not zero
    typical: float  # root mean square
    largest: float
    headroom: float  # the dtype's limit over `largest`: below 1, it overflows
    underflow_share: float  # of the values that are not zero, but would round to it
    rounding_error: float  # relative L2, of the worst matmul
    largest_gradient: float | None  # with a loss scale of 1
    error_share: float | None = None  # of the squared error that the report's `blamed` names


def rows(sites: Sequence[Site], shares: Mapping[Source, float]) -> list[Row]:
    by_name: dict[str, list[Site]] = {}
    for site in sites:
        by_name.setdefault(site.name, []).append(site)
    blame: dict[str, float] = collections.defaultdict(float)
    for source, share in shares.items():
        blame[source.name] += share
    return [_row(name, group, blame[name] if shares else None) for name, group in by_name.items()]


def half_share(sites: Sequence[Site]) -> float:
    return _flops([site for site in sites if site.is_narrow]) / (_flops(sites) or 1)


def float8_share(sites: Sequence[Site]) -> float:
    return _flops([site for site in sites if _is_float8(site)]) / (_flops(sites) or 1)


def underflows(sites: Sequence[Site]) -> tuple[int, int]:
    """How many quantised values become zero, and how many were not zero before."""
    operands = [each for site in sites if site.quantizers for each in site.values[1:]]
    return int(sum(x.underflowing for x in operands)), int(sum(x.nonzero for x in operands))


def _is_float8(site: Site) -> bool:
    return jnp.issubdtype(site.dtype, jnp.floating) and site.dtype.itemsize == 1


def _flops(sites: Sequence[Site]) -> int:
    return sum(site.flops for site in sites)


def _row(name: str, sites: list[Site], error_share: float | None) -> Row:
    values = [each for site in sites for each in site.values]
    nonzero = sum(each.nonzero for each in values) or 1
    gradients = [each.largest for site in sites for each in site.gradients if each.nonzero]
    reasons = (site.why_not_quantized if site.is_narrow else site.reason for site in sites)
    return Row(
        name=name,
        dtype="+".join(dict.fromkeys(site.dtype.name for site in sites)),
        flops=_flops(sites),
        half_share=half_share(sites),
        reasons=tuple(dict.fromkeys(filter(None, reasons))),
        smallest=min((each.smallest for each in values if each.nonzero), default=0.0),
        typical=math.sqrt(sum(each.sum_of_squares for each in values) / nonzero),
        largest=max(site.largest for site in sites),
        headroom=min(site.headroom for site in sites),
        underflow_share=sum(each.underflowing for each in values) / nonzero,
        rounding_error=max(site.rounding_error for site in sites),
        largest_gradient=max(gradients, default=None),
        error_share=error_share,
    )


def loss_scales(sites: Sequence[Site]) -> tuple[float, float] | None:
    """Powers of two: from where typical gradients are normal numbers, to where none overflows."""
    bounds = [
        (float(limits.smallest_normal) / each.typical, float(limits.max) / each.largest)
        for site in sites
        for each in site.gradients
        if each.nonzero and (limits := jnp.finfo(site.dtype))
    ]
    if not bounds:
        return None
    lowest, highest = max(low for low, _ in bounds), min(high for _, high in bounds)
    low, high = math.ceil(math.log2(lowest)), math.floor(math.log2(highest))
    return 2.0 ** max(low, -126), 2.0 ** min(high, 126)
