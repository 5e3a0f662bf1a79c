"""Summaries of the magnitudes in a tensor: a few numbers, however large it is.

The places that `audit` watches, and what it has seen at each.

Turning what the probes saw into figures: one row for each module, and loss scales.
"""

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._src.audit.interpreter import lock
from mpjax._src.audit.program import Location, locate
from mpjax._src.fp8 import quantization
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.fp8.primitives import cotangent_quantizer
from mpjax._src.fp8.quantization import Quantizer
from mpjax._src.ir import calls, dots, equations, kinds, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region
from mpjax._src.ir.treatments import ALREADY_HALF
from mpjax._src.passes import boundaries, streams
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.policy import PolicyWithOptions
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, HALF, DType


@functools.partial(jax.jit, static_argnums=1)
def summarise(values: jax.Array, stored: DType | Quantizer) -> jax.Array:
    """The input of `Magnitudes.add`, for values that are to be stored in that way."""
    sizes = jnp.abs(values).astype(jnp.float32)
    sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
    largest = sizes.max(initial=0)
    if isinstance(stored, Quantizer):
        vanishes = stored.rounded(sizes) == 0
    else:
        vanishes = sizes <= float(jnp.finfo(stored).smallest_subnormal) / 2
    counts = sizes > 0, (sizes > 0) & vanishes
    return jnp.stack([
        largest,
        sizes.min(initial=jnp.inf, where=sizes > 0),
        jnp.square(sizes / jnp.where(largest > 0, largest, 1)).sum(),  # scaled, not to overflow
        *(count.sum(dtype=jnp.float32) for count in counts),
    ])  # fmt: skip


@dataclasses.dataclass
class Magnitudes:
    """Accumulates over the runs of one operation. Zeros and non-finite values are set aside."""

    largest: float = 0.0
    smallest: float = math.inf
    sum_of_squares: float = 0.0
    nonzero: float = 0.0
    underflowing: float = 0.0

    def add(self, summary: jax.Array) -> None:
        largest, smallest, squares, nonzero, underflowing = summary.tolist()
        with lock:
            self.largest = max(self.largest, largest)
            self.smallest = min(self.smallest, smallest)
            self.sum_of_squares += squares * largest**2
            self.nonzero += nonzero
            self.underflowing += underflowing

    @property
    def typical(self) -> float:
        """The root mean square."""
        return math.sqrt(self.sum_of_squares / self.nonzero) if self.nonzero else 0.0


STORED = "activations=half stores it"
UNCOUNTED = ", whose FLOPs are not known"


class Cause(enum.Enum):
    """Why values are rounded."""

    MATMUL = enum.auto()  # the policy converts one
    STORAGE = enum.auto()  # the policy stores an activation
    MODEL = enum.auto()  # a cast, and the half arithmetic after it


class Source(NamedTuple):
    """Some rounding, as finely as a user could change it."""

    name: str
    line: str
    dtype: DType
    cause: Cause
    policy: PolicyWithOptions
    is_module: bool  # so that a rule can name it

    @property
    def is_quantized(self) -> bool:
        """Whether it is a rounding to fp8."""
        return self.cause is Cause.MATMUL and self.dtype not in HALF


def source(at: Location, region: Region, dtype: DType, cause: Cause) -> Source:
    is_module = bool(region.path) and not region.from_function
    return Source(*at, dtype, cause, region.policy, is_module)


def _three() -> list[Magnitudes]:
    return [Magnitudes() for _ in range(3)]


@dataclasses.dataclass(eq=False)
class Site:
    """A matmul, a cast to fp16 that the program itself makes, or a value stored in fp16."""

    region: Region
    at: Location
    dtype: DType
    reason: str | None  # why the policy leaves it alone
    matmul: Matmul | None
    flops_per_run: int = 0
    prescale: float = 1.0
    is_half_as_stored: bool = False  # under `params=keep`, with no cast of the model's own
    why_not_quantized: str | None = None
    # If the policy quantises it: for the result's cotangent, then for the operands.
    quantizers: tuple[Quantizer, ...] = ()
    is_kernel: bool = False
    is_given_float32: bool = False  # of a kernel, among its operands
    # If operands give the size of a kernel's grid, each step along those axes counts as a run.
    grid_operands: int = 0
    runs_by_estimate: int = 1  # how many such steps its author expects
    runs: int = 0
    rounding_error: float = 0.0
    # The result, then the operands.
    values: list[Magnitudes] = dataclasses.field(default_factory=_three)
    gradients: list[Magnitudes] = dataclasses.field(default_factory=_three)

    @property
    def name(self) -> str:
        return self.at.name

    @property
    def line(self) -> str:
        return self.at.line

    @property
    def flops(self) -> int:
        return self.flops_per_run * self.runs

    @property
    def is_narrow(self) -> bool:
        """Whether it works in half or in less."""
        is_float = jnp.issubdtype(self.dtype, jnp.floating)
        return bool(self.quantizers) or (is_float and self.dtype.itemsize <= 2)

    @property
    def source(self) -> Source:
        cause = {None: Cause.MATMUL, STORED: Cause.STORAGE}.get(self.reason, Cause.MODEL)
        return source(self.at, self.region, self.dtype, cause)

    @property
    def largest(self) -> float:
        return max(each.largest for each in self.values[self.has_wider_result :])

    @property
    def has_wider_result(self) -> bool:
        """Then only its operands can overflow. A GPU rounds the result of every convolution."""
        if self.matmul is None or self.matmul.op is lax.conv_general_dilated_p:
            return False
        return self.matmul.result.itemsize > self.dtype.itemsize

    @property
    def headroom(self) -> float:
        # An 8-bit operand is scaled to fit, by us or by the model.
        if not self.largest or self.dtype.itemsize == 1:
            return math.inf
        return float(jnp.finfo(self.dtype).max) / self.largest

    @property
    def takes_a_rule(self) -> bool:
        is_ours = self.reason is None or self.is_half_as_stored
        return is_ours and self.source.is_module


def narrows(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "convert_element_type"
        and equations.dtype(eqn.invars[0]) == FLOAT32
        and equations.dtype(eqn.outvars[0]) == FLOAT16
    )


def stored(graph: Graph) -> dict[JaxprEqn, Site]:
    """What makes an activation that the policy stores in half."""
    found = [(eqn, region) for eqn, region, obstacle in streams.find(graph) if not obstacle]
    crossing = [x for x in graph.outvars if rounding.is_activation(x, graph.role(x))]
    for eqn in graph.eqns:
        crossing += [eqn.invars[n] for n in boundaries.choose(graph, eqn, lambda *_: None)[0]]
    for value in crossing:
        if (made := graph.producer(value)) is None or made.outvars[0] is not value:
            continue
        if not rounding.why_not_half(
            graph.role(value), graph.use(value), region := graph.region(made)
        ):
            found.append((made, region))
    return {
        eqn: Site(graph.region(eqn), locate(eqn, graph.region(eqn)), region.compute, STORED, None)
        for eqn, region in found
        if region.compute in HALF
    }


def _widest_operand(matmul: JaxprEqn) -> DType:
    return max(map(equations.dtype, matmul.invars[:2]), key=lambda dtype: dtype.itemsize)


def of(graph: Graph, eqn: JaxprEqn, gives_fused_scores: bool) -> Site:
    region, treatment = graph.region(eqn), graph.treatment(eqn)
    at = locate(eqn, region)
    if treatment is None:
        return Site(region, at, FLOAT16, "it is a cast", None)
    dtype, result = _widest_operand(eqn), equations.dtype(eqn.outvars[0])
    if treatment.half is not None:
        dtype, result = treatment.half, FLOAT32 if treatment.has_float32_result else treatment.half
    quantizers: tuple[Quantizer, ...] = ()
    weight, why_not_quantized = fp8_rewrite.choose(graph, eqn)
    if weight is not None:
        dtype, result = quantization.OPERANDS.dtype, region.compute
        treatment = treatment._replace(reason=None)
        own = (
            quantization.operand_quantizer(eqn, side, is_weight=side == weight) for side in (0, 1)
        )
        quantizers = cotangent_quantizer(eqn, weight), *own
    if gives_fused_scores:
        result, treatment = FLOAT32, treatment._replace(prescale=1.0)
    matmul, flops = Matmul.from_eqn(eqn, result, (False, False)), dots.flops(eqn)
    site = Site(region, at, dtype, treatment.reason, matmul, flops, treatment.prescale)
    site.why_not_quantized, site.quantizers = why_not_quantized, quantizers
    if treatment.reason == ALREADY_HALF and region.policy.param_dtype is None:
        makers = (graph.producer(graph.source(operand)) for operand in eqn.invars[:2])
        site.is_half_as_stored = not any(made and narrows(made) for made in makers)
    return site


def out_of_reach(graph: Graph, eqn: JaxprEqn) -> Site | None:
    """One site for all the matmuls of a kernel or the like. Their values cannot be watched."""
    if not calls.is_closed(eqn) or not eqn.outvars:
        return None
    region, reason = graph.region(eqn), f"it is inside {kinds.name_of(eqn)}"
    if found := list(calls.matmuls_out_of_reach(eqn)):
        dtype = max((_widest_operand(each) for each, _ in found), key=lambda dtype: dtype.itemsize)
        flops = sum(dots.flops(matmul) * runs for matmul, runs in found)
        site = Site(region, locate(eqn, region), dtype, reason, None, flops)
        return _as_kernel(site, eqn) if kinds.is_a(eqn, Kind.KERNEL) else site
    if calls.reason_out_of_reach(eqn):
        return Site(region, locate(eqn, region), FLOAT32, reason + UNCOUNTED, None)
    return None


def _as_kernel(site: Site, eqn: JaxprEqn) -> Site:
    site.is_kernel = True
    # What it makes of half operands is its author's choice, which no cast outside can change.
    given = {equations.dtype(x) for x in eqn.invars if equations.is_inexact(x)}
    site.is_given_float32 = FLOAT32 in given
    if given and given.issubset(HALF):
        site.dtype = min(given, key=str)
    grid = getattr(eqn.params.get("grid_mapping"), "grid", ())
    if dynamic := [size for size in grid if not isinstance(size, int | np.integer)]:
        site.flops_per_run //= equations.count(dynamic)
        site.grid_operands = eqn.params["grid_mapping"].num_dynamic_grid_bounds
        if (cost := eqn.params.get("cost_estimate")) and site.flops_per_run:
            site.runs_by_estimate = max(cost.flops // site.flops_per_run, 1)
    return site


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
