"""Gradients computed with a scaled loss, and returned unscaled."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mpjax import _nnx_graph
from mpjax._boundary import call, widening
from mpjax._compat import jax_internals
from mpjax._dtypes import is_array, is_float, widen
from mpjax._gradients import half_parameters, overwritten, paths, rollback
from mpjax._scaling import good_steps
from mpjax._scaling.state import scaling_metrics

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fn: Callable[..., Any], state: Any, *, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, or `nnx.value_and_grad` for NNX arguments, with loss scaling.

    The loss is widened to fp32 and scaled for the backward pass. The value and the gradients come
    back unscaled, so they can be logged, clipped and accumulated as usual. Half parameters get
    fp32 gradients. If the gradients are bad, so that the optimizer will skip the step, every
    `nnx.BatchStat` and `nnx.Param` in the arguments is left as it was before the call.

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
    if not all(isinstance(n, numbers.Integral) for n in positions):
        raise TypeError(
            f"argnums={argnums!r} must be the position of an argument, such as 0, or a tuple of "
            "positions. An argument cannot be chosen by name: pass it by position."
        )

    @functools.wraps(fn, updated=())
    def loss_and_grads(*args: Any, **kwargs: Any) -> Any:
        halves = half_parameters.Differentiated(args, chosen)
        try:
            with call.undoing_errors((args, kwargs)) if halves else contextlib.nullcontext():
                return differentiate(halves, args, kwargs)
        except Exception as error:
            if not (halves and widening.may_repeat(error, (args, kwargs), runs=True)):
                raise
            first = error
        try:  # The model may need its parameters as they are stored.
            return differentiate(half_parameters.Differentiated(args, ()), args, kwargs)
        except Exception as error:
            widening.copy_advice(error, first)
        raise first

    def differentiate(halves: half_parameters.Differentiated, args: Any, kwargs: Any) -> Any:
        scale = scaling_metrics(state).scale

        def scaled(*args: Any, **kwargs: Any) -> Any:
            with widening.done_by_grad(halves.widened_in(args)):
                loss, aux = _split_result(fn(*args, **kwargs), has_aux)
            return loss * jnp.asarray(scale, loss.dtype), (loss, aux)

        wanted = {n % len(args) for n in positions} if args else set()
        args = halves.with_arrays_widened(args)
        primals = [args[n] for n in positions if -len(args) <= n < len(args)]
        fp8_state = overwritten.find(primals)
        objects = _nnx_graph.objects_in((args, kwargs))
        before = rollback.snapshot(objects)
        if objects:
            (_, (loss, aux)), grads = _nnx_value_and_grad(scaled, argnums, halves, args, kwargs)
        else:
            # An integer leaf among the parameters gets a float0 gradient, as with `allow_int`.
            is_mixed = all(any(map(is_float, jax.tree.leaves(args[n]))) for n in wanted)
            transform = jax.value_and_grad(scaled, argnums, has_aux=True, allow_int=is_mixed)  # type: ignore[arg-type]
            (_, (loss, aux)), grads = transform(*args, **kwargs)
        is_single = not isinstance(argnums, Sequence)
        grads = _unscaled((grads,) if is_single else grads, scale, fp8_state)
        changed = rollback.changes(objects, before)
        if changed or fp8_state:
            judged = _for_optimizer(grads, state, fp8_state)
            is_good = good_steps.is_good(judged, good_steps.axes_of(state, scale), scale)
            rollback.undo_unless(is_good, changed)
            grads = _with_next_values(grads, is_good, fp8_state)
        return ((loss, aux) if has_aux else loss), (grads[0] if is_single else grads)

    return loss_and_grads


def grad(
    fn: Callable[..., Any], state: Any, *, argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, but returns only the gradients, or `(grads, aux)` with `has_aux`.

    >>> state = mpjax.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
    >>> grad(lambda w: jnp.sum(w**2), state)(jnp.array([1.0, 3.0])).tolist()
    [2.0, 6.0]
    """
    both = value_and_grad(fn, state, argnums=argnums, has_aux=has_aux)

    @functools.wraps(fn, updated=())
    def grads_only(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grads_only


def _nnx_value_and_grad(
    fn: Callable[..., Any],
    argnums: Any,
    halves: half_parameters.Differentiated,
    args: Any,
    kwargs: Any,
) -> Any:
    def differentiate(args: Any, kwargs: Any) -> Any:
        names = list(kwargs)

        # NNX takes keyword arguments only if the signature says where they stand.
        def positional(*values: Any) -> Any:
            keywords = dict(zip(names, values[len(args) :], strict=True))
            loss, aux = fn(*values[: len(args)], **keywords)
            return loss, (aux, {path: ref[...] for path, ref in _refs(values).items()})

        values = (*args, *kwargs.values())
        transform = nnx.value_and_grad(positional, argnums=argnums, has_aux=True)
        (loss, (aux, written)), grads = transform(*values)
        # In graph mode NNX gives the function copies of the Refs, and drops what it writes there.
        for path, ref in _refs(values).items():
            if path in written:
                ref[...] = written[path]
        return (loss, aux), grads

    leaves = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, nnx.Variable))
    variables = [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
    for variable in variables:
        _nnx_graph.require_supported(variable)
        if isinstance(variable, nnx.Param) and isinstance(variable.get_raw_value(), jax.Ref):
            raise TypeError(
                "mpjax cannot differentiate NNX parameters with ref=True. Convert the model first: "
                "nnx.with_vars(model, ref=False)."
            )
    return halves.with_params_widened(differentiate, args, kwargs)


def _refs(values: Any) -> dict[paths.Path, Any]:
    return {
        path: ref
        for path, variable in paths.contents(_nnx_graph.objects_in(values)).items()
        if not isinstance(variable, nnx.Param)
        and isinstance(ref := variable.get_raw_value(), jax.Ref)
    }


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


def _unscaled(grads: Any, scale: Any, fp8_state: dict[paths.Path, Any]) -> Any:
    def unscale(leaf: Any) -> Any:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        factor = jnp.asarray(scale, widen(leaf).dtype)
        if jax_internals.is_unreduced(jax.typeof(leaf)):  # JAX 0.10 cannot divide such a value
            return widen(leaf) * jax_internals.reduced_for(1 / factor, leaf)
        return widen(leaf) / factor

    return _map(lambda path, g: g if path in fp8_state else jax.tree.map(unscale, g), grads)


def _with_next_values(grads: Any, is_good: jax.Array, fp8_state: dict[paths.Path, Any]) -> Any:
    def guard(path: paths.Path, new: Any) -> Any:
        return overwritten.next_value(is_good, new, fp8_state[path]) if path in fp8_state else new

    return _map(guard, grads)


def _for_optimizer(grads: Any, state: Any, fp8_state: dict[paths.Path, Any]) -> list[Any]:
    """Those gradients that the wrapper will judge. `grads` has one item for each argument."""
    found = [
        (keys, leaf)
        for keys, leaf in jax.tree.leaves_with_path(grads, is_leaf=paths.is_variable)
        if paths.path_of(keys) not in fp8_state
    ]
    if isinstance(state, nnx.Optimizer):
        is_wanted = nnx.filterlib.to_predicate(state.wrt)
        wanted = [
            leaf
            for keys, leaf in found
            if paths.is_variable(leaf) and is_wanted(paths.as_parts(paths.path_of(keys[1:])), leaf)
        ]
        if wanted:
            return wanted
    return [leaf for _, leaf in found]


def _map(fn: Callable[[paths.Path, Any], Any], grads: Any) -> Any:
    return jax.tree.map_with_path(
        lambda keys, leaf: fn(paths.path_of(keys), leaf), grads, is_leaf=paths.is_variable
    )
