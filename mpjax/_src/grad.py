"""Gradients computed with a scaled loss, and returned unscaled."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import jax_internals
from mpjax._src.fp16 import loss_scale
from mpjax._src.fp16.scaling import Scaler, scaler
from mpjax._src.frameworks import interface
from mpjax._src.ir.regions import Origin
from mpjax._src.optim import good_steps
from mpjax._src.optim.master import masters_in
from mpjax._src.optim.states import Names, by_names, map_with_names, scaling_metrics
from mpjax._src.policy import parse
from mpjax._src.rules import Path
from mpjax._src.util.dtypes import (
    BFLOAT16,
    DType,
    PyTree,
    cast,
    is_array,
    is_float,
    is_half,
    is_inexact,
    widen,
)
from mpjax._src.util.trees import Args, Function, Kwargs

_KEPT_NEW = (
    "mpjax.grad cannot give back the old statistics of a bad step. It must call the loss function "
    "again to find them, but {}. Put the step under jax.jit, where one call is enough."
)


class _Selection(Protocol):
    """A framework's choice of some variables in one argument."""

    @property
    def argnum(self) -> int: ...


Argnums: TypeAlias = int | _Selection | Sequence[int | _Selection]
_Dtypes: TypeAlias = dict[Path, DType]


def value_and_grad(
    fn: Function, state: object, *, argnums: Argnums = 0, has_aux: bool = False
) -> Function:
    """As `jax.value_and_grad`, with loss scaling.

    It takes NNX arguments as `nnx.value_and_grad` does, and Equinox modules as `eqx.filter_grad`.
    The gradients are true gradients, so they can be logged, clipped and accumulated as usual. If
    the loss holds fp16 values, it is scaled for the backward pass and the gradients are unscaled.
    It is not scaled if a custom rule is not linear, as when it clips its cotangent. Half parameters
    get fp32 gradients, except that under `with_master_weights` those of bf16 ones are rounded.

    If the gradients are bad, so that the optimizer will skip the step, the running statistics stay
    as they were: each `nnx.BatchStat` and `nnx.Param` in the arguments, and the statistics of
    Linen, Haiku and Equinox in `aux`, if their model has a policy.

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
    positions: list[PyTree] = [getattr(n, "argnum", n) for n in chosen]
    if not all(isinstance(n, numbers.Integral) for n in positions):
        raise TypeError(
            f"argnums={argnums!r} must be the position of an argument, such as 0, or a tuple of "
            "positions. An argument cannot be chosen by name: pass it by position."
        )

    @functools.wraps(fn, updated=())
    def loss_and_grads(*args: object, **kwargs: object) -> PyTree:
        wanted = [n % len(args) for n in positions if -len(args) <= n < len(args)]
        halves = {n: found for n in wanted if (found := _half_parameters(args[n]))}

        def attempt(fn: Function) -> object:
            with tracing.undoing_errors((args, kwargs)) if halves else contextlib.nullcontext():
                return differentiate(fn, wanted, halves, args, kwargs)

        try:
            return attempt(fn)
        except Exception as error:
            if not (halves and widening.may_repeat(error, (fn, args, kwargs), runs=True)):
                raise
            first = error
        if isinstance(first, widening.HiddenFromKeep):
            with contextlib.suppress(Exception):  # outside `jit`, the loss may read values
                return attempt(functools.partial(_on_stored_parameters, fn))
            return differentiate(fn, wanted, {}, args, kwargs)
        try:  # The model may need its parameters as they are stored.
            return differentiate(fn, wanted, {}, args, kwargs)
        except Exception as error:
            widening.copy_advice(error, first)
        raise first

    def differentiate(
        fn: Function, wanted: list[int], halves: dict[int, _Dtypes], args: Args, kwargs: Kwargs
    ) -> object:
        scale, adapters = scaling_metrics(state).scale, interface.adapters()
        has_masters = any(masters_in(getattr(state, "opt_state", state)))
        rounded = [_bfloat16_names(args[n]) if has_masters else set() for n in wanted]

        backward, factors = contextlib.ExitStack(), []

        def run(*args: object, **kwargs: object) -> tuple[jax.Array, PyTree]:
            widened = [
                widening.Widened(
                    variable.value,
                    dtypes[variable.path],
                    set() if has_masters and dtypes[variable.path] == BFLOAT16 else None,
                )
                for n, dtypes in halves.items()
                for variable in interface.variables(args[n])
                if variable.path in dtypes and is_float(variable.value)
            ]
            with widening.done_by_grad(widened):
                return _split_result(fn(*args, **kwargs), has_aux)

        def scaled(*args: object, **kwargs: object) -> object:
            loss, aux = run(*args, **kwargs)
            is_scaled = loss_scale.may_scale_loss()
            factors.append(scale if is_scaled else None)
            # The backward pass follows at once, inside the framework's own `grad`.
            backward.enter_context(scaler(Scaler.LOSS if is_scaled else Scaler.MATMULS))
            return loss * jnp.asarray(scale, loss.dtype) if is_scaled else loss, (loss, aux)

        def judge(grads: PyTree) -> jax.Array:
            return good_steps.is_good(grads, good_steps.axes_of(state, scale), scale)

        # In fp32, half parameters get fp32 gradients. Under `params=keep` the model sees them half.
        args = [interface.map_arrays(widen, x) if n in halves else x for n, x in enumerate(args)]
        primals = [args[n] for n in wanted]
        guard = next(
            filter(None, (a.guard(state, primals, (args, kwargs)) for a in adapters)), None
        )
        start = len(jax_internals.staged_equations() or ()) if has_aux else 0
        with backward:
            own = (
                a.value_and_grad(scaled, argnums, args, kwargs, widens=bool(halves))
                for a in adapters
            )
            if (result := next(filter(None, own), None)) is None:
                # An integer leaf among the parameters gets a float0 gradient, as with `allow_int`.
                is_mixed = all(any(map(is_float, jax.tree.leaves(primal))) for primal in primals)
                transform = jax.value_and_grad(scaled, argnums, has_aux=True, allow_int=is_mixed)  # type: ignore[arg-type]
                result = transform(*args, **kwargs)
        (_, (loss, aux)), found = result
        is_single = not isinstance(argnums, Sequence)
        found = (found,) if is_single else found
        grads = jax.tree.map(functools.partial(_unscaled, factors[0]), found)
        grads = tuple(map(_rounded, rounded, grads))
        grads = guard(grads, judge) if guard else grads
        if any(map(is_array, jax.tree.leaves(aux))):
            aux = _with_old_statistics(aux, lambda: judge(grads), start, run, (args, kwargs))
        return ((loss, aux) if has_aux else loss), (grads[0] if is_single else grads)

    return loss_and_grads


def grad(fn: Function, state: object, *, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `value_and_grad`, but returns only the gradients, or `(grads, aux)` with `has_aux`.

    >>> state = mpjax.with_loss_scaling(optax.sgd(0.1)).init(jnp.ones(2))
    >>> grad(lambda w: jnp.sum(w**2), state)(jnp.array([1.0, 3.0])).tolist()
    [2.0, 6.0]
    """
    both = value_and_grad(fn, state, argnums=argnums, has_aux=has_aux)

    @functools.wraps(fn, updated=())
    def grads_only(*args: object, **kwargs: object) -> PyTree:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grads_only


def _on_stored_parameters(fn: Function, /, *args: object, **kwargs: object) -> PyTree:
    """Gives `fn` the widened parameters in half again, and sums their cotangents in fp32."""
    keep = parse("params=keep,compute=float32")
    return tracing.converted(call_in_region, (fn, args, kwargs, keep, Origin.FUNCTION), keep)


def _with_old_statistics(
    aux: PyTree, judge: Callable[[], jax.Array], start: int, run: Function, inputs: PyTree
) -> PyTree:
    """`aux`, whose statistics stay as they were unless the step is good. `run` makes it again."""
    leaves, tree = jax.tree.flatten(aux, interface.is_lent)
    olds = batchnorm.old_statistics(leaves, start)
    if olds is not None and all(old is None for old in olds):
        return aux
    if not isinstance(is_good := judge(), jax.core.Tracer) and is_good:
        return aux
    if olds is None:
        if obstacle := widening.not_repeatable((run, inputs)):
            jax_internals.warn(_KEPT_NEW.format(f"it cannot rewind the {obstacle}"))
            return aux
        args, kwargs = interface.map_state(lambda x: x, inputs)
        try:
            with batchnorm.frozen(True):
                olds = jax.tree.leaves(run(*args, **kwargs)[1], interface.is_lent)
        except Exception as error:  # it may have emptied a dict
            jax_internals.warn(_KEPT_NEW.format(f"that raised {error!r}"))
            return aux
    pairs = zip(leaves, olds, strict=True)
    chosen = (good_steps.select(is_good, a, b) if is_array(b) else a for a, b in pairs)
    return jax.tree.unflatten(tree, chosen)


def _half_parameters(tree: PyTree) -> _Dtypes:
    found = (each for each in interface.variables(tree) if each.is_parameter is not False)
    return {each.path: each.value.dtype for each in found if is_half(each.value)}


def _bfloat16_names(tree: PyTree) -> set[Names]:
    return {k for k, x in by_names(tree).items() if is_half(x) and x.dtype == BFLOAT16}


def _rounded(names: set[Names], grads: PyTree) -> PyTree:
    return map_with_names(lambda k, x: cast(x, BFLOAT16) if k in names else x, grads)


def _split_result(result: PyTree, has_aux: bool) -> tuple[jax.Array, PyTree]:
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


def _unscaled(scale: jax.Array | None, leaf: jax.Array) -> jax.Array:
    if scale is None or not is_inexact(leaf):
        return widen(leaf)
    factor = jnp.asarray(scale, widen(leaf).dtype)
    if jax_internals.is_unreduced(jax.typeof(leaf)):  # JAX 0.10 cannot divide such a value
        return widen(leaf) * jax_internals.reduced_for(1 / factor, leaf)
    return widen(leaf) / factor
