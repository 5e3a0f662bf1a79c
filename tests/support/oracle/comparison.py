"""A converted program may be only a few times as wrong as one that rounds at matmuls alone."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import mpjax
from support.helpers import lowered_matmuls
from support.oracle.interpreter import evaluate

MULTIPLE = 4  # of the reference's error
FLOOR = 2  # half-precision spacings
WIDE = 16  # under an fp8 policy, a weight with two axes of this size is taken to be in fp8


def on_grid(seed, shape, step, steps):
    """Multiples of `step`. Small products of these are exact in half, so no kink can flip."""
    return np.float32(step * np.random.RandomState(seed).randint(-steps, steps + 1, shape))


class Reference:
    """What a plain function gives, and how far each leaf of a converted one may be from that."""

    def __init__(self, plain, args):
        self._args, self._flat, self._effects = args, jax.tree.leaves(args), collections.Counter()
        self._jaxpr, types = jax.make_jaxpr(plain, return_shape=True)(*args)
        self._names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(types)]
        self._expected = evaluate(self._jaxpr, self._flat, effects=self._effects)
        if _has_nan(self._expected):
            raise FloatingPointError("The plain function gives NaN.")

    def judge(self, converted, policy, *, lower=True, compile=False, also=(), forward=None):
        """Returns the largest error, as a share of the error allowed.

        Args:
          lower: also require the lowered matmuls to be half, or of a dtype in `also`.
          compile: also judge what XLA computes.
          forward: a jaxpr that gives the last results in another way.
        """
        policy, effects = mpjax.get_policy(policy), collections.Counter()
        half, jaxpr = jnp.dtype(policy.compute_dtype), jax.make_jaxpr(converted)(*self._args)
        runs = {"interpreted": evaluate(jaxpr, self._flat, effects=effects)}
        assert effects == self._effects, f"its effects are {effects}, not {self._effects}"
        if forward is not None:
            alone = evaluate(forward, self._flat)
            runs["forward"] = [*runs["interpreted"][: -len(alone)], *alone]
        if compile:
            runs["compiled"] = jax.jit(jaxpr_as_fun(jaxpr))(*self._flat)
            # Unoptimised, XLA may lose a maximum that has a derivative, in plain fp32 too.
            if _has_nan(runs["compiled"]) and _has_nan(
                jax.jit(jaxpr_as_fun(self._jaxpr))(*self._flat)
            ):
                del runs["compiled"]
        worst, allowed = 0.0, self._allowed(half, getattr(policy, "format", None))
        for run, results in runs.items():
            leaves = zip(self._names, results, self._expected, allowed, strict=True)
            for name, actual, wanted, limit in leaves:
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), (run, name)
                error = _distance(actual, wanted)
                assert error <= limit, (
                    f"{name}, {run}: off by {error:.3g} where {limit:.3g} is allowed, "
                    f"in values of size {_distance(wanted):.3g}"
                )
                worst = max(worst, error / limit if error else 0.0)
        if lower:
            matmuls = lowered_matmuls(jaxpr_as_fun(jaxpr), *self._flat)
            found = {dtype for matmul in matmuls for dtype in (matmul.lhs, matmul.rhs)}
            short = {"bfloat16": "bf16", "float16": "f16"}[half.name]
            assert found - set(also) == {short}, f"the lowered matmuls have operands in {found}"
        return worst

    def _allowed(self, half, has_float8):
        def noisy(stretch):
            def rounding(eqn):
                shapes = (atom.aval.shape for atom in (*eqn.invars, *eqn.outvars))
                is_wide = has_float8 and any(shape.count(WIDE) > 1 for shape in shapes)
                return functools.partial(_round, jnp.float8_e5m2 if is_wide else half, stretch)

            return evaluate(self._jaxpr, self._flat, rounding)

        draws = [noisy(stretch) for stretch in (1, 1.23, 1.61)]
        return _allowances(self._expected, draws, float(jnp.finfo(half).eps))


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


def _has_nan(arrays):
    return any(np.isnan(x).any() for x in arrays if _is_float(x))


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _allowances(expected, noisy, spacing):
    sizes = [_distance(x) if _is_float(x) else 0.0 for x in expected]
    typical = np.median([size for size in sizes if size])
    allowed = []
    for size, wanted, *draws in zip(sizes, expected, *noisy, strict=True):
        # Sums that cancel, by chance or as for the bias before a norm, say nothing of their terms.
        if _is_float(wanted) and (wanted.size <= 4 or size < 1e-5 * typical):
            size = max(size, typical)
        allowed.append(MULTIPLE * _distance(np.stack(draws), wanted) + FLOOR * spacing * size)
    return allowed


def _distance(x, y=0.0):
    """Root mean square. Equal infinities, as under a mask, are no distance apart."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(np.mean(np.where(x == y, 0.0, x - y) ** 2)))
