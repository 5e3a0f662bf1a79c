"""A converted program may be only a few times as wrong as one that rounds at matmuls alone.

Sharper checks compare it with `passes=minimal`, and an fp8 one with a reference that quantises.
"""

import collections
import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import mpjax
from support.helpers import lowered_matmuls
from support.oracle.interpreter import evaluate
from support.oracle.ties import Ties

MULTIPLE = 4  # of the reference's error
FLOOR = 2  # half-precision spacings
WIDE = 16  # under an fp8 policy, a weight with two axes of this size is taken to be in fp8
MINIMAL_MULTIPLE = 2  # of the error in a derivative under `passes=minimal`
MINIMAL_FLOOR = 1  # half-precision spacings
FLOAT32_ROUNDING = 2.0**-18  # relative. One rounding of an array to fp16 is fifty times that
# XLA's own values of the flags that conftest.py changes.
DEFAULT_FLAGS = {
    flag: value
    for flag, value in {
        "xla_allow_excess_precision": True,
        "xla_backend_optimization_level": 3,
        "xla_cpu_use_fusion_emitters": True,
    }.items()
    if f"--{flag}=" in os.environ.get("XLA_FLAGS", "")
}


def on_grid(seed, shape, step, steps):
    """Multiples of `step`. Small products of these are exact in half, so no kink can flip."""
    return np.float32(step * np.random.RandomState(seed).randint(-steps, steps + 1, shape))


class Reference:
    """What a plain function gives, and how far each leaf of a converted one may be from that.

    With `any_size`, nothing may underflow, so the reference rounds as if half had fp32's range.
    """

    def __init__(self, plain, args, *, any_size=False):
        self._args, self._flat, self._effects = args, jax.tree.leaves(args), collections.Counter()
        self._jaxpr, types = jax.make_jaxpr(plain, return_shape=True)(*args)
        self._names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(types)]
        self._expected = evaluate(self._jaxpr, self._flat, effects=self._effects)
        self._any_size = any_size
        if _has_nan(self._expected):
            raise FloatingPointError("The plain function gives NaN.")

    def judge(
        self,
        converted,
        policy,
        *,
        lower=True,
        compile=False,
        optimise=False,
        also=(),
        forward=None,
        minimal=None,
        quantised=(),
    ):
        """Returns the largest error, as a share of the error allowed.

        Args:
          lower: also require the lowered matmuls to be half, or of a dtype in `also`.
          compile: also judge what XLA computes.
          optimise: also judge what XLA computes with its default flags, as users run it.
          forward: a jaxpr that gives the last results in another way.
          minimal: the same function under `passes=minimal`, to which the interpreted run is held.
          quantised: plain functions with fp8 layers. It must agree with one, as if in bf16.
        """
        policy, effects = mpjax.get_policy(policy), collections.Counter()
        half, jaxpr = jnp.dtype(policy.compute_dtype), jax.make_jaxpr(converted)(*self._args)
        own = evaluate(jaxpr, self._flat, effects=effects)
        runs = {"interpreted": own}
        assert effects == self._effects, f"its effects are {effects}, not {self._effects}"
        if forward is not None:
            alone = evaluate(forward, self._flat)
            runs["forward"] = [*own[: -len(alone)], *alone]
        if compile:
            runs |= self._compiled("compiled", jaxpr, own, None)
        if optimise:
            runs |= self._compiled("optimised", jaxpr, own, DEFAULT_FLAGS)
        worst = self._compare(runs, self._allowed(half, getattr(policy, "format", None)))
        if quantised:
            worst = max(worst, self._compare_with_quantised(runs, quantised, half))
        if minimal:
            worst = max(worst, self._hold_to_minimal(jaxpr, own, minimal, half))
        if lower:
            matmuls = lowered_matmuls(jaxpr_as_fun(jaxpr), *self._flat)
            found = {dtype for matmul in matmuls for dtype in (matmul.lhs, matmul.rhs)}
            short = {"bfloat16": "bf16", "float16": "f16"}[half.name]
            assert found - set(also) == {short}, f"the lowered matmuls have operands in {found}"
        return worst

    def _compiled(self, name, jaxpr, interpreted, flags):
        def run(jaxpr):
            return jax.jit(jaxpr_as_fun(jaxpr), compiler_options=flags)(*self._flat)

        results = run(jaxpr)
        # XLA may lose a maximum that has a derivative, in plain fp32 too. Then it is no judge.
        is_lost = _differ(results, interpreted) and _differ(run(self._jaxpr), self._expected)
        return {} if is_lost else {name: results}

    def _compare(self, runs, allowed):
        worst = 0.0
        for run, results in runs.items():
            leaves = zip(self._names, results, self._expected, allowed, strict=True)
            for name, *leaf in leaves:
                worst = max(worst, _share(f"{name}, {run}", *leaf))
        return worst

    def _compare_with_quantised(self, runs, candidates, half):
        runs, errors = {f"{run}, against quantised": each for run, each in runs.items()}, []
        for plain in candidates:
            reference = Reference(plain, self._args, any_size=self._any_size)
            try:
                return reference._compare(runs, reference._allowed(half, False))
            except AssertionError as error:
                errors.append(error)
        raise errors[0]

    def _hold_to_minimal(self, jaxpr, results, minimal, half):
        other = jax.make_jaxpr(minimal)(*self._args)
        with contextlib.suppress(AssertionError):  # a rounding beside a tie may have flipped
            return self._compare_with_minimal(results, evaluate(other, self._flat), half)
        ties = Ties()
        results = evaluate(jaxpr, self._flat, narrowing=ties.record)
        theirs = evaluate(other, self._flat, narrowing=ties.follow)
        return self._compare_with_minimal(results, theirs, half)

    def _compare_with_minimal(self, results, minimal, half):
        worst, floor = 0.0, MINIMAL_FLOOR * float(jnp.finfo(half).eps)
        sizes = _sizes(self._expected)
        leaves = zip(self._names, results, minimal, self._expected, sizes, strict=True)
        for name, actual, theirs, exact, size in leaves:
            if "['gradient']" in name or "['tangent']" in name:
                # Half weights may overflow in the sums that `passes=minimal` leaves as they are.
                error = np.nan_to_num(_distance(theirs, exact), nan=np.inf, posinf=np.inf)
                wanted, limit = exact, MINIMAL_MULTIPLE * error + floor * size
            else:
                wanted, limit = theirs, FLOAT32_ROUNDING * size
            worst = max(worst, _share(f"{name}, against minimal", actual, wanted, limit))
        return worst

    def _allowed(self, half, has_float8):
        def noisy(stretch):
            def rounding(eqn):
                shapes = (atom.aval.shape for atom in (*eqn.invars, *eqn.outvars))
                is_wide = has_float8 and any(shape.count(WIDE) > 1 for shape in shapes)
                rounded = _round_at_any_size if self._any_size else _round
                return functools.partial(rounded, jnp.float8_e5m2 if is_wide else half, stretch)

            return evaluate(self._jaxpr, self._flat, rounding)

        draws = [noisy(stretch) for stretch in (1, 1.23, 1.61)]
        return _allowances(self._expected, draws, float(jnp.finfo(half).eps))


def _share(label, actual, wanted, limit):
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), label
    error = _distance(actual, wanted)
    assert error <= limit, (
        f"{label}: off by {error:.3g} where {limit:.3g} is allowed, "
        f"in values of size {_distance(wanted):.3g}"
    )
    return error / limit if error else 0.0


def check(plain, converted, args, policy, **options):
    """Compares the values and the gradients of two functions of `args`, as `Reference.judge` does.

    Each returns `(result, state)`, and the result is differentiated.
    """
    # Differentiation has rules of its own, so the forward pass is also judged by itself.
    forward, outputs = jax.make_jaxpr(converted, return_shape=True)(*args)

    @_with_gradients
    def both(*args):
        results = jaxpr_as_fun(forward)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return Reference(_with_gradients(plain), args).judge(both, policy, forward=forward, **options)


def _with_gradients(fn):
    def both(*args):
        result, pull_back, state = jax.vjp(fn, *args, has_aux=True)
        cotangent = jax.tree.map(lambda y: on_grid(7, y.shape, 1 / 4, 4), result)
        return {"gradient": pull_back(cotangent), "value": (result, state)}

    return both


def _round(half, stretch, x):
    """Each stretch gives other errors of the same size: one draw alone might be lucky."""
    exact = x.astype(half).astype(x.dtype) == x
    rounded = (x * stretch).astype(half).astype(x.dtype) / stretch
    # An overflow would allow any error.
    return np.where(exact | ~np.isfinite(rounded), x, rounded)


def _round_at_any_size(half, stretch, x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(_round(half, stretch, fraction), exponent)


def _has_nan(arrays):
    return any(np.isnan(x).any() for x in arrays if _is_float(x))


def _differ(arrays, wanted):
    """By more than any order of fp32's sums explains."""
    leaves = zip(arrays, wanted, _sizes(wanted), strict=True)
    return any(not _distance(x, y) <= size / 32 for x, y, size in leaves if _is_float(x))


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _sizes(expected):
    sizes = [_distance(x) if _is_float(x) else 0.0 for x in expected]
    typical = np.median([size for size in sizes if size])
    # Sums that cancel, by chance or as for the bias before a norm, say nothing of their terms.
    return [
        max(size, typical) if _is_float(x) and (x.size <= 4 or size < 1e-5 * typical) else size
        for size, x in zip(sizes, expected, strict=True)
    ]


def _allowances(expected, noisy, spacing):
    return [
        MULTIPLE * _distance(np.stack(draws), wanted) + FLOOR * spacing * size
        for size, wanted, *draws in zip(_sizes(expected), expected, *noisy, strict=True)
    ]


def _distance(x, y=0.0):
    """Root mean square. Equal infinities, as under a mask, are no distance apart."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(np.mean(np.where(x == y, 0.0, x - y) ** 2)))
