"""Probes that watch an fp32 program at each place where a policy would round."""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import flax
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import ad

from mpjax._audit.magnitudes import Magnitudes, summarise
from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import equations, matmuls, primitive, recompute
from mpjax._engine.half_matmul import Matmul
from mpjax._engine.regions import Region
from mpjax._engine.walk import Place

_FLAX = os.path.dirname(flax.__file__) + os.sep
_lock = threading.Lock()  # callbacks come from XLA's threads


@dataclasses.dataclass(eq=False)
class Site:
    """A matmul, or a cast to half that the program itself makes."""

    region: Region
    line: str
    dtype: Any
    reason: str | None  # why the policy leaves it alone
    matmul: Matmul | None
    flops_per_run: int = 0
    runs: int = 0
    rounding_error: float = 0.0
    # The result, then the operands.
    values: list[Magnitudes] = dataclasses.field(default_factory=lambda: _three())
    gradients: list[Magnitudes] = dataclasses.field(default_factory=lambda: _three())

    @property
    def name(self) -> str:
        return self.region.path or self.line

    @property
    def largest(self) -> float:
        return max(each.largest for each in self.values)

    @property
    def headroom(self) -> float:
        return float(jnp.finfo(self.dtype).max) / self.largest if self.largest else math.inf

    @property
    def takes_a_rule(self) -> bool:
        return self.reason is None and bool(self.region.path) and not self.region.from_function


def _three() -> list[Magnitudes]:
    return [Magnitudes() for _ in range(3)]


class Probes:
    """Two rewrites for `Walk`, one for each pass, that share their sites."""

    def __init__(self) -> None:
        self._sites: dict[tuple[Var, Region], Site] = {}

    def on_values(self, jaxpr: Jaxpr, place: Place, _activations: set[Var]) -> Jaxpr:
        eqns = []
        for eqn in jaxpr.eqns:
            site = self._site(eqn, place)
            eqns += [eqn] if site is None else _then(eqn, _watch_p, eqn.invars, site=site)
        return jaxpr.replace(eqns=eqns) if len(eqns) > len(jaxpr.eqns) else jaxpr

    def on_gradients(self, jaxpr: Jaxpr, place: Place, activations: set[Var]) -> Jaxpr:
        eqns = []
        for eqn in jaxpr.eqns:
            site = self._site(eqn, place)
            if site is None or site.matmul is None or site.dtype not in HALF:
                eqns.append(eqn)
                continue
            if site.region.backward:  # its result is a gradient already
                eqns += _then(eqn, _record_gradient_p, [], site=site, index=0)
                continue
            operands: list[Any] = list(eqn.invars)
            for side, is_weight in enumerate(matmuls.weight_operands(eqn, activations)):
                is_wide = is_weight and site.reason is None and not matmuls.is_convolution(eqn)
                if isinstance(operands[side], Var) and not is_wide:
                    operands[side] = Var(operands[side].aval)
                    inputs, params = [eqn.invars[side]], {"site": site, "index": side + 1}
                    eqns.append(equations.beside(eqn, _tap_p, inputs, operands[side], **params))
            eqns += _then(eqn.replace(invars=operands), _tap_p, [], site=site, index=0)
        if len(eqns) == len(jaxpr.eqns):
            return jaxpr
        # Op by op, nothing fuses: every intermediate would be saved for the backward pass.
        return recompute.recompute_between_matmuls(jaxpr.replace(eqns=eqns), place)

    def in_program_order(self, probed: Any) -> list[Site]:
        found = _sites_in(jax_internals.body_of(probed))
        return list(dict.fromkeys([*found, *self._sites.values()]))

    def _site(self, eqn: JaxprEqn, place: Place) -> Site | None:
        if not (matmuls.is_matmul(eqn) or _narrows(eqn)):
            return None
        region = place.region.of(eqn)
        key = eqn.outvars[0], region
        if key not in self._sites:
            self._sites[key] = _new_site(eqn, region)
        return self._sites[key]


def _narrows(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "convert_element_type"
        and equations.dtype(eqn.invars[0]) == FLOAT32
        and equations.dtype(eqn.outvars[0]) == jnp.float16
    )


def _new_site(eqn: JaxprEqn, region: Region) -> Site:
    lines = (pair for pair in jax_internals.source_lines(eqn) if not pair[0].startswith(_FLAX))
    file, number = next(lines, ("<unknown>", 0))
    line = f"{os.sep.join(file.split(os.sep)[-2:])}:{number}"
    if not matmuls.is_matmul(eqn):
        return Site(region, line, jnp.dtype(jnp.float16), "it is a cast", None)
    reason = matmuls.reason_left_alone(eqn, region)
    dtypes = [equations.dtype(atom) for atom in eqn.invars[:2]]
    dtype = region.compute if reason is None else max(dtypes, key=lambda d: d.itemsize)
    return Site(
        region, line, dtype, reason, Matmul.of(eqn, dtype, (False, False)), matmuls.flops(eqn)
    )


def _then(eqn: JaxprEqn, probe: Any, others: Any, **params: Any) -> list[JaxprEqn]:
    raw = Var(eqn.outvars[0].aval)
    watched = equations.beside(eqn, probe, [raw, *others], eqn.outvars[0], **params)
    return [eqn.replace(outvars=[raw]), watched]


def _sites_in(jaxpr: Jaxpr) -> Iterator[Site]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is _watch_p:
            yield eqn.params["site"]
        for inner in equations.inner_jaxprs(eqn):
            yield from _sites_in(inner)


@functools.partial(jax.jit, static_argnums=0)
def _exact_and_error(matmul: Matmul, result: Any, lhs: Any, rhs: Any, *others: Any) -> Any:
    if lhs.dtype in HALF and rhs.dtype in HALF:  # the model's own half matmul may have overflowed
        wide = lhs.astype(FLOAT32), rhs.astype(FLOAT32)
        result = matmul.op.bind(*wide, *others, **matmul.params_for(FLOAT32))
    rounded = matmul(lhs.astype(matmul.result), rhs.astype(matmul.result), *others)
    result = result.astype(FLOAT32)
    unit = jnp.maximum(jnp.abs(result).max(initial=0), 1e-30)
    difference = (primitive.as_stored(rounded) - result) / unit
    return result, jnp.sqrt(
        jnp.square(difference).sum() / jnp.maximum(jnp.square(result / unit).sum(), 1)
    )


def _watch(_platform: str, result: Any, *operands: Any, site: Site) -> Any:
    tensors, error = list(operands[:2]), 0.0
    if not jnp.issubdtype(site.dtype, jnp.floating):
        tensors = []
    elif site.matmul is not None:
        exact = result
        if site.dtype in HALF:
            exact, error = _exact_and_error(site.matmul, result, *operands)
        tensors.insert(0, exact)

    def record(summaries: Any, error: Any) -> None:
        with _lock:
            site.runs += 1
            site.rounding_error = max(
                site.rounding_error, math.inf if math.isnan(error) else float(error)
            )
            for magnitudes, summary in zip(site.values, summaries, strict=False):
                magnitudes.add(summary.tolist())

    jax.debug.callback(record, [summarise(tensor, site.dtype) for tensor in tensors], error)
    return result


def _record_gradient(_platform: str, gradient: Any, *, site: Site, index: int) -> Any:
    def record(summary: Any) -> None:
        with _lock:
            site.gradients[index].add(summary.tolist())

    jax.debug.callback(record, summarise(gradient, site.dtype))
    return gradient


# Each returns its first operand. `_tap_p` does nothing until it is transposed.
_watch_p = primitive.define("watch", _watch, lambda x, *_, site: x)
_tap_p = primitive.define("tap", lambda _, x, site, index: x, lambda x, site, index: x)
_record_gradient_p = primitive.define("record_gradient", _record_gradient, lambda x, site, index: x)
ad.deflinear2(_tap_p, lambda cotangent, _, **params: [_record_gradient_p.bind(cotangent, **params)])
