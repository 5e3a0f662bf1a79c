"""The places where a program rounds, the statistics of their values, and the report's rows.

A `Site` is an operation that `audit` watches: a matmul, a cast or a stored activation. A `Source`
is the rounding on one line of one module, which is the smallest thing that a user can change. A
`Row` sums up the sites of one module.
"""

import collections
import dataclasses
import enum
import functools
import math
import os
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.fp8 import quantization
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.frameworks import interface
from mpjax._src.ir import calls, equations, kinds, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.regions import Region
from mpjax._src.passes import boundaries, streams
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.policy import PolicyWithOptions
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, HALF, DType

STORED = "activations=half stores it"
UNCOUNTED = ", whose FLOPs are not known"
# The rounding of a matmul that scales each operand to fit fp16.
FITTED = quantization.Quantizer(quantization.Encoding(FLOAT16, 2.0**15), axes=())
_MPJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

lock = threading.Lock()  # guards all that callbacks record, since they run on XLA's threads


class Location(NamedTuple):
    """Where an equation comes from, in the user's terms."""

    name: str  # the name of its row in the report: the module's path, or else the source line
    line: str  # the innermost `file:line` that is not in an installed package


def locate(eqn: JaxprEqn, region: Region) -> Location:
    """Finds the module and the user's line that made an equation."""
    frameworks = interface.folders()
    lines = (at for at in jax_internals.source_lines(eqn) if not at[0].startswith(frameworks))
    if (innermost := next(lines, None)) is None:
        # A model of stock layers has no line of the user's, so take the one that called `audit`.
        stack = ((frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(None))
        innermost = _users_line(stack) or ("<unknown>", 0)
    own = _users_line([innermost]) or _users_line(lines) or innermost
    line, library = (f"{os.sep.join(file.split(os.sep)[-2:])}:{n}" for file, n in (own, innermost))
    # Add the library's line, since one line of the user's may call every layer of a library's
    # model.
    return Location(region.path or (line if own is innermost else f"{line} > {library}"), line)


def _users_line(lines: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    return next((at for at in lines if not _is_installed(at[0])), None)


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((_MPJAX, _STANDARD_LIBRARY, "<frozen"))


@dataclasses.dataclass
class Magnitudes:
    """Running statistics of one tensor's absolute values, without zeros and non-finite ones."""

    largest: float = 0.0
    smallest: float = math.inf
    sum_of_squares: float = 0.0
    nonzero: float = 0.0
    underflowing: float = 0.0

    def add(self, summary: jax.Array) -> None:
        """Takes in the result of `summarise` for one run of the operation."""
        largest, smallest, squares, nonzero, underflowing = summary.tolist()
        with lock:
            self.largest = max(self.largest, largest)
            self.smallest = min(self.smallest, smallest)
            self.sum_of_squares += squares * largest**2
            self.nonzero += nonzero
            self.underflowing += underflowing


@functools.partial(jax.jit, static_argnums=1)
def summarise(values: jax.Array, stored: DType | quantization.Quantizer) -> jax.Array:
    """Reduces a tensor to the five numbers of `Magnitudes`. `stored` decides what underflows."""
    sizes = jnp.abs(values).astype(jnp.float32)
    sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
    largest, smallest = sizes.max(initial=0), sizes.min(initial=jnp.inf, where=sizes > 0)
    squares = jnp.square(sizes / jnp.where(largest > 0, largest, 1)).sum()  # scaled not to overflow
    if isinstance(stored, quantization.Quantizer):
        vanishes = stored.rounded(sizes) == 0
    else:
        vanishes = sizes <= float(jnp.finfo(stored).smallest_subnormal) / 2
    counts = [each.sum(dtype=jnp.float32) for each in (sizes > 0, (sizes > 0) & vanishes)]
    return jnp.stack([largest, smallest, squares, *counts])


class Cause(enum.Enum):
    """Why values are rounded."""

    MATMUL = enum.auto()  # the policy converts a matmul
    STORAGE = enum.auto()  # the policy stores an activation in half
    MODEL = enum.auto()  # the model has a cast of its own, and half arithmetic after it


class Source(NamedTuple):
    """A source of rounding error: all that rounds for one cause on one line of one module."""

    name: str
    line: str
    dtype: DType
    cause: Cause
    policy: PolicyWithOptions
    is_module: bool  # whether `name` is a module's path, which a rule can match

    @property
    def is_quantized(self) -> bool:
        """Whether the policy rounds to fp8 here."""
        return self.cause is Cause.MATMUL and self.dtype not in HALF


def source_at(at: Location, region: Region, dtype: DType, cause: Cause) -> Source:
    return Source(*at, dtype, cause, region.policy, bool(region.path) and not region.from_function)


def _per_tensor() -> list[Magnitudes]:
    """Statistics for a matmul's result, then for its two operands."""
    return [Magnitudes() for _ in range(3)]


@dataclasses.dataclass(eq=False)
class Site:
    """A watched operation: a matmul, the model's own cast to fp16, or a value stored in half."""

    region: Region
    at: Location
    dtype: DType  # the dtype that the operation computes in
    reason: str | None  # why the policy does not convert it
    matmul: Matmul | None = None
    flops_per_run: int = 0
    prescale: float = 1.0
    is_half_as_stored: bool = False  # whether `params=keep` makes it half, and not a model's cast
    why_not_quantized: str | None = None
    # For an fp8 matmul: the quantizer of the result's cotangent, then those of the operands.
    quantizers: tuple[quantization.Quantizer, ...] = ()
    is_kernel: bool = False
    is_given_float32: bool = False  # whether a kernel has an fp32 operand
    # How many of a kernel's first operands give the size of its grid. If there are any, each step
    # of the grid counts as a run.
    grid_operands: int = 0
    runs_by_estimate: int = 1  # how many grid steps the kernel's `cost_estimate` implies
    # The probes fill in the rest.
    runs: int = 0
    rounding_error: float = 0.0
    values: list[Magnitudes] = dataclasses.field(default_factory=_per_tensor)
    gradients: list[Magnitudes] = dataclasses.field(default_factory=_per_tensor)

    @property
    def flops(self) -> int:
        return self.flops_per_run * self.runs

    @property
    def is_narrow(self) -> bool:
        """Whether it computes in a float of 16 bits or fewer."""
        return jnp.issubdtype(self.dtype, jnp.floating) and self.dtype.itemsize <= 2

    @property
    def is_scaled(self) -> bool:
        """Whether it is an fp16 matmul that scales its operands to fit, as fp8 ones do."""
        return self.reason is None and self.region.scales_operands

    @property
    def source(self) -> Source:
        cause = {None: Cause.MATMUL, STORED: Cause.STORAGE}.get(self.reason, Cause.MODEL)
        return source_at(self.at, self.region, self.dtype, cause)

    @property
    def has_wider_result(self) -> bool:
        """Whether a matmul's result is wider than its compute dtype, and so is not rounded.

        On a GPU, a convolution's result is always rounded.
        """
        if self.matmul is None or self.matmul.op is lax.conv_general_dilated_p:
            return False
        return self.matmul.result.itemsize > self.dtype.itemsize

    @property
    def largest(self) -> float:
        """The largest magnitude that has to fit the dtype."""
        return max(each.largest for each in self.values[self.has_wider_result :])

    @property
    def headroom(self) -> float:
        """The dtype's limit over the largest magnitude. Below 1, the site overflows."""
        # An 8-bit operand is scaled to fit, by the policy or by the model.
        if not self.largest or self.dtype.itemsize == 1 or self.is_scaled:
            return math.inf
        return float(jnp.finfo(self.dtype).max) / self.largest

    @property
    def obeys_rules(self) -> bool:
        """Whether an entry in `rules=` can change its precision."""
        return (self.reason is None or self.is_half_as_stored) and self.source.is_module


def is_cast_to_float16(eqn: JaxprEqn) -> bool:
    is_cast = eqn.primitive is lax.convert_element_type_p and equations.is_float32(eqn.invars[0])
    return is_cast and equations.dtype(eqn.outvars[0]) == FLOAT16


def matmul_or_cast_site(graph: Graph, eqn: JaxprEqn, is_fused: bool) -> Site:
    """Describes how the policy will run an equation. A fused matmul's result is never rounded."""
    region, treatment = graph.region(eqn), graph.treatment(eqn)
    if treatment is None:
        return Site(region, locate(eqn, region), FLOAT16, "it is a cast")
    site = Site(region, locate(eqn, region), _widest_operand([eqn]), treatment.reason)
    result = equations.dtype(eqn.outvars[0])
    weight, site.why_not_quantized = fp8_rewrite.choose(graph, eqn)
    if weight is not None:
        site.dtype, site.reason, result = quantization.OPERANDS.dtype, None, region.compute
        operands = (quantization.operand_quantizer(eqn, n, is_weight=n == weight) for n in (0, 1))
        site.quantizers = quantization.cotangent_quantizer(eqn, weight), *operands
    elif treatment.half is not None:
        site.dtype = treatment.half
        result = FLOAT32 if treatment.has_float32_result else treatment.half
    site.matmul = Matmul.from_eqn(eqn, FLOAT32 if is_fused else result, (False, False))
    site.flops_per_run = equations.flops(eqn)
    site.prescale = 1.0 if is_fused else treatment.prescale
    if site.reason == rounding.ALREADY_HALF and region.policy.param_dtype is None:
        producers = (graph.producer(graph.source(operand)) for operand in eqn.invars[:2])
        site.is_half_as_stored = not any(each and is_cast_to_float16(each) for each in producers)
    return site


def storage_sites(graph: Graph) -> dict[JaxprEqn, Site]:
    """A site for each equation whose result the policy stores in half."""
    found = [(eqn, region) for eqn, region, obstacle in streams.find(graph) if not obstacle]
    crossing = [x for x in graph.outvars if rounding.is_activation(x, graph.role(x))]
    for eqn in graph.eqns:
        crossing += [eqn.invars[n] for n in boundaries.choose(graph, eqn, lambda *_: None)[0]]
    for value in crossing:
        if (made := graph.producer(value)) and made.outvars[0] is value:
            region = graph.region(made)
            if not rounding.why_not_half(graph.role(value), graph.use(value), region):
                found.append((made, region))
    return {
        eqn: Site(graph.region(eqn), locate(eqn, graph.region(eqn)), region.compute, STORED)
        for eqn, region in found
        if region.compute in HALF
    }


def opaque_call_site(graph: Graph, eqn: JaxprEqn) -> Site | None:
    """One site for all the matmuls in a call that a policy does not enter, such as a kernel."""
    if not calls.is_closed(eqn) or not eqn.outvars:
        return None
    region, reason = graph.region(eqn), f"it is inside {kinds.name_of(eqn)}"
    if found := list(calls.matmuls_out_of_reach(eqn)):
        site = Site(region, locate(eqn, region), _widest_operand(x for x, _ in found), reason)
        site.flops_per_run = sum(equations.flops(matmul) * runs for matmul, runs in found)
        return _as_kernel(site, eqn) if kinds.is_a(eqn, kinds.Kind.KERNEL) else site
    if calls.reason_out_of_reach(eqn):
        return Site(region, locate(eqn, region), FLOAT32, reason + UNCOUNTED)
    return None


def _widest_operand(matmuls: Iterable[JaxprEqn]) -> DType:
    dtypes = (equations.dtype(operand) for eqn in matmuls for operand in eqn.invars[:2])
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def _as_kernel(site: Site, eqn: JaxprEqn) -> Site:
    """Completes a site from a Pallas kernel's operand dtypes and grid, and returns it."""
    # What a kernel does with half operands is its author's choice, so it counts as half.
    given = {equations.dtype(x) for x in eqn.invars if equations.is_inexact(x)}
    site.is_kernel, site.is_given_float32 = True, FLOAT32 in given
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
    """The figures for one module's own matmuls, or for those on one source line.

    Attributes:
      name: the module's path, or `file:line`.
      dtype: the compute dtype.
      flops: the forward pass's FLOPs, counting every iteration and only the branches taken.
      half_share: their share in half precision or fp8.
      reasons: why matmuls are not in half precision, or not in the policy's fp8.
      smallest: the smallest nonzero magnitude among operands and rounded results.
      typical: their root mean square, without zeros.
      largest: their largest magnitude.
      headroom: the dtype's maximum over `largest`. Below 1, it overflows. It is measured in fp32,
        so one overflow cannot hide another.
      underflow_share: the share of nonzero values that round to zero.
      rounding_error: the relative L2 error that rounding adds to the worst matmul.
      largest_gradient: the largest gradient magnitude, at a loss scale of 1.
      error_share: the estimated share of the squared overall error, including downstream effects.
    """

    name: str
    dtype: str
    flops: int
    half_share: float
    reasons: tuple[str, ...]
    smallest: float
    typical: float
    largest: float
    headroom: float
    underflow_share: float
    rounding_error: float
    largest_gradient: float | None
    error_share: float | None = None


def rows(sites: Sequence[Site], error_shares: Mapping[Source, float]) -> list[Row]:
    """Groups the sites by module, or outside modules by line."""
    groups, shares = collections.defaultdict(list), collections.defaultdict[str, float](float)
    for site in sites:
        groups[site.at.name].append(site)
    for source, share in error_shares.items():
        shares[source.name] += share
    return [_row(group, shares[name] if error_shares else None) for name, group in groups.items()]


def _row(sites: list[Site], error_share: float | None) -> Row:
    values = [each for site in sites for each in site.values]
    nonzero = sum(each.nonzero for each in values) or 1
    gradients = [each.largest for site in sites for each in site.gradients if each.nonzero]
    reasons = (site.why_not_quantized if site.is_narrow else site.reason for site in sites)
    return Row(
        name=sites[0].at.name,
        dtype="+".join(dict.fromkeys(site.dtype.name for site in sites)),
        flops=sum(site.flops for site in sites),
        half_share=flop_share(sites),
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


def flop_share(sites: Sequence[Site], bits: int = 16) -> float:
    """Returns the share of the matmul FLOPs that run in floats of at most `bits` bits."""
    narrow = (site for site in sites if site.is_narrow and 8 * site.dtype.itemsize <= bits)
    return sum(site.flops for site in narrow) / (sum(site.flops for site in sites) or 1)


def float8_underflows(sites: Sequence[Site]) -> tuple[int, int]:
    """Returns how many nonzero values fp8 flushes to zero, and the total of nonzero values."""
    operands = [each for site in sites if site.quantizers for each in site.values[1:]]
    return int(sum(x.underflowing for x in operands)), int(sum(x.nonzero for x in operands))


def loss_scale_range(sites: Iterable[Site]) -> tuple[float, float] | None:
    """Returns the lowest and highest loss scale that fit the gradients, as powers of two.

    At the lowest, typical gradients are not subnormal. At the highest, no gradient overflows.
    Returns `None` if no gradient was measured.
    """
    measured = [(jnp.finfo(site.dtype), x) for site in sites for x in site.gradients if x.nonzero]
    if not measured:
        return None
    lowest = max(float(t.tiny) / math.sqrt(x.sum_of_squares / x.nonzero) for t, x in measured)
    highest = min(float(t.max) / x.largest for t, x in measured)
    low, high = math.ceil(math.log2(lowest)), math.floor(math.log2(highest))
    return 2.0 ** max(low, -126), 2.0 ** min(high, 126)
