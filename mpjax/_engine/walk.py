"""Applying a rewrite to a jaxpr and to everything nested in it, derivative rules included."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32
from mpjax._engine import equations, matmuls, tracing
from mpjax._engine.regions import Region

# Their bodies are the model's own code. Others (solvers, Pallas kernels) inherit no policy.
_INHERITING = frozenset({
    "closed_call", "compute_on", "cond", "core_call", "custom_jvp_call", "custom_vjp_call",
    "custom_vmap_call", "eval_jaxpr", "jit", "remat2", "run_state", "scan", "shard_map", "while",
    "xla_metadata_call",
})  # fmt: skip


class Place(NamedTuple):
    """Where a jaxpr stands in the whole program."""

    region: Region = Region()
    activations: tuple[bool, ...] = ()  # of the inputs, aligned at the last one
    in_derivative_rule: bool = False
    in_remat: bool = False


class Rewritten(NamedTuple):
    jaxpr: Any
    # Matmuls under a half policy, by the reason that each was left alone (None: converted).
    outcomes: collections.Counter[str | None]
    makes_activations: bool


# Takes a jaxpr whose nested jaxprs are done, and the variables of it that hold activations.
Rewrite = Callable[[Jaxpr, Place, set[Var]], Jaxpr]
Cache = weakref.WeakKeyDictionary[Any, dict[Place, Rewritten]]


class Walk:
    """One rewrite, applied everywhere. Types at the boundary of each jaxpr stay as traced.

    Args:
      rewrite: what to do with one jaxpr.
      resume: restores the context of tracing, since JAX traces derivative rules only later.
      cache: lets equal calls share their jaxprs, and so their compiled programs.
    """

    def __init__(
        self,
        rewrite: Rewrite,
        resume: Callable[[], contextlib.AbstractContextManager[Any]],
        cache: Cache | None = None,
    ) -> None:
        self._rewrite = rewrite
        self._resume = resume
        self._cache = weakref.WeakKeyDictionary() if cache is None else cache

    def __call__(self, jaxpr: Any, place: Place) -> Rewritten:
        known = self._cache.setdefault(jaxpr, {})
        if place not in known:
            done = self._walk(jaxpr, place)
            # A value that held its own key would never be collected.
            known[place] = done._replace(jaxpr=None) if done.jaxpr is jaxpr else done
        done = known[place]
        return done._replace(jaxpr=jaxpr) if done.jaxpr is None else done

    def _walk(self, jaxpr: Any, place: Place) -> Rewritten:
        body = jax_internals.body_of(jaxpr)
        inputs = zip(reversed(body.invars), reversed(place.activations), strict=False)
        activations = {var for var, is_activation in inputs if is_activation}
        outcomes: collections.Counter[str | None] = collections.Counter()
        makes_activations = False
        eqns = []
        for eqn in body.eqns:
            flags = tuple(isinstance(v, Var) and v in activations for v in eqn.invars)
            is_source = matmuls.is_matmul(eqn) or eqn.primitive.name == "gather"
            if matmuls.is_matmul(eqn) and (region := place.region.of(eqn)).is_half:
                outcomes[matmuls.reason_left_alone(eqn, region)] += 1
            elif any(equations.inner_jaxprs(eqn)):
                eqn, inner = self._descend(eqn, _place_inside(eqn, place, flags))
                is_source = any(done.makes_activations for done in inner)
                for done in inner:
                    outcomes += done.outcomes
            if is_source or any(flags):
                activations.update(eqn.outvars)
            makes_activations |= is_source
            eqns.append(eqn)
        unchanged = all(new is old for new, old in zip(eqns, body.eqns, strict=True))
        new = self._rewrite(body if unchanged else body.replace(eqns=eqns), place, activations)
        result = jaxpr if new is body else jax_internals.with_body(jaxpr, new)
        return Rewritten(result, outcomes, makes_activations)

    def _descend(self, eqn: JaxprEqn, place: Place) -> tuple[JaxprEqn, list[Rewritten]]:
        inner: list[Rewritten] = []

        def visit(value: Any) -> Any:
            if jax_internals.is_jaxpr(value):
                inner.append(self(value, place))
                return inner[-1].jaxpr
            if isinstance(value, tuple) and any(map(jax_internals.is_jaxpr, value)):
                items = [visit(item) for item in value]
                if any(new is not old for new, old in zip(items, value, strict=True)):
                    return getattr(value, "_make", tuple)(items)
            return value

        params = {name: visit(value) for name, value in eqn.params.items()}
        in_rule = place._replace(activations=(), in_derivative_rule=True)
        wrappers = dict.fromkeys(jax_internals.FORWARD_RULES, self._forward_rule)
        for name, around in (*wrappers.items(), (jax_internals.BACKWARD_RULE, self._backward_rule)):
            if name in params:
                params[name] = jax_internals.wrap_rule(
                    params[name], functools.partial(around, in_rule)
                )
        changed = any(params[name] is not value for name, value in eqn.params.items())
        return (eqn.replace(params=params) if changed else eqn), inner

    def _forward_rule(self, place: Place, rule: Callable[..., Any], *zeros: bool) -> Any:
        with self._resume():
            jaxpr, *rest = rule(*zeros)
        return self(jaxpr, place).jaxpr, *rest

    def _backward_rule(self, place: Place, rule: Callable[..., Any], *args: Any) -> Any:
        with self._resume():
            traced = tracing.trace(lambda: rule(*args))
        place = place._replace(region=place.region._replace(backward=True))
        return traced.result(jax_internals.evaluate(self(traced.jaxpr, place).jaxpr))


def _place_inside(eqn: JaxprEqn, outer: Place, activations: tuple[bool, ...]) -> Place:
    name, region = eqn.primitive.name, outer.region.of(eqn)
    if name not in _INHERITING:
        return outer._replace(region=region._replace(compute=FLOAT32), activations=())
    if name == "scan":
        consts, carried = jax_internals.scan_operand_counts(eqn)
        activations = activations[:consts] + (True,) * carried + activations[consts + carried :]
    return Place(region, activations, outer.in_derivative_rule, outer.in_remat or name == "remat2")
