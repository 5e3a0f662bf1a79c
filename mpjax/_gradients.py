"""Gradients computed with a scaled loss, and returned unscaled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from mpjax import _boundary
from mpjax._dtypes import is_array, is_float, is_half, widen
from mpjax._nnx import graph
from mpjax._nnx.loan import call_on_loan
from mpjax._scaling.state import scaling_metrics

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fn: Callable[..., Any], state: Any, *, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, or `nnx.value_and_grad` for NNX arguments, with loss scaling.

    The loss is widened to fp32 and scaled for the backward pass. The value and the gradients come
    back unscaled, so they can be logged, clipped and accumulated as usual. Half parameters get
    fp32 gradients.

    Args:
      fn: returns a scalar loss, or `(loss, aux)` with `has_aux`.
      state: anything that holds the state of `with_loss_scaling`: the optax state, a `TrainState`
        or an `nnx.Optimizer`.
      argnums: which positional arguments to differentiate. For NNX it takes `nnx.DiffState` too.
      has_aux: whether `fn` returns a pair.

    >>> state = mpjax.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
    >>> loss, grads = value_and_grad(lambda w: jnp.sum(w**2), state)(jnp.array([1.0, 3.0]))
    >>> float(loss), grads.tolist()
    (10.0, [2.0, 6.0])
    """
    if not callable(fn):
        raise TypeError(
            f"The loss function comes first, but it is a {type(fn).__name__}. Write "
            "mpjax.value_and_grad(loss_fn, state)(params)."
        )
    scaling_metrics(state)  # refuses a bad state here, on the caller's line
    chosen = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = [n.argnum if isinstance(n, nnx.DiffState) else n for n in chosen]

    @functools.wraps(fn, updated=())
    def loss_and_grads(*args: Any, **kwargs: Any) -> Any:
        scale = scaling_metrics(state).scale

        def scaled(*args: Any, **kwargs: Any) -> Any:
            loss, aux = _split_result(fn(*args, **kwargs), has_aux)
            return loss * jnp.asarray(scale, loss.dtype), (loss, aux)

        wanted = {n % len(args) for n in positions} if args else set()
        args = tuple(
            _boundary.map_arrays(widen, a) if n in wanted else a for n, a in enumerate(args)
        )
        if graph.objects_in((args, kwargs)):
            (_, (loss, aux)), grads = _nnx_value_and_grad(scaled, argnums, args, kwargs)
        else:
            # An integer leaf among the parameters gets a float0 gradient, as with `allow_int`.
            is_mixed = all(any(map(is_float, jax.tree.leaves(args[n]))) for n in wanted)
            transform = jax.value_and_grad(scaled, argnums, has_aux=True, allow_int=is_mixed)  # type: ignore[arg-type]
            (_, (loss, aux)), grads = transform(*args, **kwargs)
        primals = [args[n] for n in positions]
        grads = _unscaled(grads, scale, primals if isinstance(argnums, Sequence) else primals[0])
        return ((loss, aux) if has_aux else loss), grads

    return loss_and_grads


def grad(
    fn: Callable[..., Any], state: Any, *, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, but returns only the gradients, or `(grads, aux)` with `has_aux`."""
    both = value_and_grad(fn, state, argnums=argnums, has_aux=has_aux)

    @functools.wraps(fn, updated=())
    def grads_only(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grads_only


def _nnx_value_and_grad(fn: Callable[..., Any], argnums: Any, args: Any, kwargs: Any) -> Any:
    def differentiate(args: Any, kwargs: Any) -> Any:
        names = list(kwargs)

        # NNX takes keyword arguments only if the signature says where they stand.
        def positional(*values: Any) -> Any:
            return fn(*values[: len(args)], **dict(zip(names, values[len(args) :], strict=True)))

        return nnx.value_and_grad(positional, argnums=argnums, has_aux=True)(
            *args, *kwargs.values()
        )

    leaves = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, nnx.Variable))
    variables = [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
    for variable in variables:
        graph.require_supported(variable)
        if isinstance(variable, nnx.Param) and isinstance(variable.get_raw_value(), jax.Ref):
            raise TypeError(
                "mpjax cannot differentiate NNX parameters with ref=True. Convert the model first: "
                "nnx.with_vars(model, ref=False)."
            )
    if any(isinstance(v, nnx.Param) and is_half(v.get_raw_value()) for v in variables):
        return call_on_loan(differentiate, args, kwargs)
    return differentiate(args, kwargs)


def _split_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError("With has_aux=True the function must return a pair, (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    if not (is_array(loss) or isinstance(loss, float)):
        repair = "Pass has_aux=True if it returns (loss, aux)."
        raise TypeError(f"The loss must be a scalar, not a {type(loss).__name__}. {repair}")
    loss = jnp.asarray(loss)
    if loss.shape != () or not is_float(loss):
        raise TypeError(
            f"The loss must be a floating scalar, but it has shape {loss.shape} and dtype "
            f"{loss.dtype}. Reduce it, for example with .mean()."
        )
    return widen(loss), aux


def _unscaled(grads: Any, scale: Any, primals: Any) -> Any:
    def is_overwritten(path: Any) -> bool:
        return any(getattr(key, "key", None) == OVERWRITE_WITH_GRADIENT for key in path)

    old = {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(primals, is_leaf=graph.is_nnx_object)
        if is_overwritten(path)
    }

    def unscale(path: Any, leaf: Any) -> Any:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        if not is_overwritten(path):
            return widen(leaf) / jnp.asarray(scale, widen(leaf).dtype)
        # Flax's fp8 "gradients" are the next values of its variables, and bypass the optimizer.
        return jnp.where(jnp.isfinite(leaf).all(), leaf, old.get(jax.tree_util.keystr(path), leaf))

    return jax.tree.map_with_path(unscale, grads)
