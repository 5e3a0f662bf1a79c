"""`grad` and `value_and_grad`, which scale the loss and return unscaled gradients.

They wrap the framework's own `grad`. They also upcast half parameters, so that their gradients are
fp32, and restore the old running statistics after a step that the optimizer will skip.

`params=keep` must cast those upcast parameters back for the model, but a `jit`, checkpoint or loop
in between hides which they are. The loss function is then called again, and traced whole on the
half arrays, so any code before the model runs twice. If it reads values or takes a derivative
itself, it is called a third time, on parameters that are not upcast, and only the model's own sums
are fp32. If it has an iterator among its arguments or a `jax.Ref`, the error is raised instead.
"""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp

from mpjax._src import batchnorm, fp16
from mpjax._src.call import tracing, upcasting, whole_loss
from mpjax._src.compat import jax_internals
from mpjax._src.fp16 import Scaler, scaler
from mpjax._src.frameworks import interface
from mpjax._src.optim import good_steps, states
from mpjax._src.optim.states import by_names, map_with_names, scaling_metrics
from mpjax._src.optim.weights import WEIGHT_STATES
from mpjax._src.rules import Path
from mpjax._src.util import dtypes
from mpjax._src.util.dtypes import BFLOAT16, PyTree, cast, is_array, is_float, is_half, upcast
from mpjax._src.util.trees import Args, Function, Kwargs, find_nodes

_KEPT_NEW = (
    "mpjax.grad cannot restore the running statistics after a skipped step. It would have to call "
    "the loss function again, but {}. Put the step under jax.jit, where one call is enough."
)


class _Selection(Protocol):
    """A framework's selection of variables in one argument, such as `nnx.DiffState`."""

    @property
    def argnum(self) -> int: ...


Argnums: TypeAlias = int | _Selection | Sequence[int | _Selection]
# The dtype of each half parameter, by the position of its argument and then by its path.
_Halves: TypeAlias = dict[int, dict[Path, dtypes.DType]]


def value_and_grad(
    fn: Function, state: object, *, argnums: Argnums = 0, has_aux: bool = False
) -> Function:
    """As `jax.value_and_grad`, with loss scaling.

    It takes NNX objects as `nnx.value_and_grad` does, and Equinox modules as `eqx.filter_grad`
    does. The gradients are already unscaled, so log and accumulate them as usual. The loss is
    scaled only if it uses fp16 and every custom derivative rule is linear in its cotangent.
    Half-precision parameters get fp32 gradients, but bf16 ones get bf16 under `optimizer` or
    `with_master_weights`.

    Clip inside the wrapper, as in `mpjax.optimizer(optax.chain(optax.clip(1.0), tx))`. A `jnp.clip`
    in the train step turns an overflow's inf into a finite number, and the bad step is applied.

    Under `jax.jit`, if a policy in `fn` has `loss=fused` or `attention=fused`, all of `fn` is
    traced with the model, so that those options see the loss and its masks.

    A skipped step leaves running statistics unchanged: each `nnx.BatchStat` and `nnx.Param` in the
    arguments, and Linen, Haiku and Equinox statistics in `aux` if their model has a policy.

    Args:
      fn: returns a scalar loss, or `(loss, aux)` with `has_aux`.
      state: the state of `optimizer` or `with_loss_scaling`, or a `TrainState` or `nnx.Optimizer`
        that holds it.
      argnums: which positional arguments to differentiate. It also takes `nnx.DiffState`.
      has_aux: whether `fn` returns a pair.

    Examples:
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
    states.refuse_earlier_steps(state)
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
        step = _Step(state, argnums, wanted, has_aux, args, kwargs)
        return whole_loss.differentiated(step.run, fn, (args, kwargs))

    return loss_and_grads


def grad(fn: Function, state: object, *, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `value_and_grad`, but returns only the gradients, or `(grads, aux)` with `has_aux`.

    Examples:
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


@dataclasses.dataclass(frozen=True)
class _Step:
    """One call of the function that `value_and_grad` returns."""

    state: object
    argnums: PyTree
    wanted: list[int]  # the positions of the arguments that are differentiated
    has_aux: bool
    args: Args
    kwargs: Kwargs

    def run(self, fn: Function) -> object:
        """Differentiates `fn` with its half parameters upcast or, if that fails, as stored."""
        inputs = self.args, self.kwargs
        halves = {n: found for n in self.wanted if (found := _half_parameters(self.args[n]))}
        if not halves:
            return self._differentiate(fn, {})
        try:
            with tracing.undoing_errors(inputs):
                return self._differentiate(fn, halves)
        except Exception as error:
            if not upcasting.may_repeat(error, (fn, *inputs), runs=True):
                raise
            first = error
        if isinstance(first, upcasting.HiddenFromKeep):
            # This attempt traces the loss function, which fails outside `jit` if it reads array
            # values.
            whole = functools.partial(whole_loss.on_stored_parameters, fn)
            with contextlib.suppress(Exception, whole_loss.Stop), tracing.undoing_errors(inputs):
                return self._differentiate(whole, halves)
            return self._differentiate(fn, {})
        try:
            return self._differentiate(fn, {})
        except Exception as error:
            upcasting.copy_advice(error, first)
        raise first

    def _differentiate(self, fn: Function, halves: _Halves) -> object:
        state, kwargs, scale = self.state, self.kwargs, scaling_metrics(self.state).scale
        has_masters = any(find_nodes(WEIGHT_STATES, getattr(state, "opt_state", state)))
        rounded = [self.args[n] if has_masters else None for n in self.wanted]
        loss_fn = functools.partial(_call_loss, fn, self.has_aux, halves, has_masters)

        def judge(grads: PyTree) -> jax.Array:
            return good_steps.is_good(grads, good_steps.axes_of(state, scale), scale)

        # Upcast half parameters so that their gradients are fp32. Under `params=keep` the model
        # still sees them in half.
        args = [
            interface.map_arrays(upcast, x) if n in halves else x for n, x in enumerate(self.args)
        ]
        primals = [args[n] for n in self.wanted]
        guards = (each.guard(state, primals, (args, kwargs)) for each in interface.adapters())
        guard = next(filter(None, guards), None)
        start = len(jax_internals.staged_equations() or ()) if self.has_aux else 0
        loss, aux, grads = self._with_scaled_loss(loss_fn, args, scale, upcasts=bool(halves))
        grads = tuple(map(_rounded, rounded, grads))
        grads = guard(grads, judge) if guard else grads
        if any(map(is_array, jax.tree.leaves(aux))):
            aux = _with_old_statistics(aux, lambda: judge(grads), start, loss_fn, (args, kwargs))
        value = (loss, aux) if self.has_aux else loss
        return value, (grads if isinstance(self.argnums, Sequence) else grads[0])

    def _with_scaled_loss(
        self, loss_fn: Function, args: Args, scale: jax.Array, *, upcasts: bool
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The loss, `aux`, and the unscaled gradients of each wanted argument."""
        backward, factors = contextlib.ExitStack(), []

        def scaled(*args: object, **kwargs: object) -> object:
            loss, aux = loss_fn(*args, **kwargs)
            is_scaled = fp16.may_scale_loss()
            factors.append(scale if is_scaled else None)
            # The backward pass follows at once, inside the framework's own `grad`.
            backward.enter_context(scaler(Scaler.LOSS if is_scaled else Scaler.MATMULS))
            return loss * jnp.asarray(scale, loss.dtype) if is_scaled else loss, (loss, aux)

        call = scaled, self.argnums, args, self.kwargs
        with backward:
            answers = (each.value_and_grad(*call, upcasts=upcasts) for each in interface.adapters())
            if (result := next(filter(None, answers), None)) is None:
                # An integer leaf among the parameters gets a float0 gradient, as with `allow_int`.
                is_mixed = all(any(map(is_float, jax.tree.leaves(args[n]))) for n in self.wanted)
                transform = jax.value_and_grad(scaled, self.argnums, True, allow_int=is_mixed)
                result = transform(*args, **self.kwargs)
        (_, (loss, aux)), grads = result
        grads = grads if isinstance(self.argnums, Sequence) else (grads,)
        return loss, aux, jax.tree.map(functools.partial(_unscaled, factors[0]), grads)


def _call_loss(
    fn: Function, has_aux: bool, halves: _Halves, rounds: bool, /, *args: object, **kwargs: object
) -> tuple[jax.Array, PyTree]:
    """Returns the loss and `aux`, and tells the policies inside `fn` which arrays were upcast."""
    wide = [
        upcasting.Upcast(
            value, stored[path], set() if rounds and stored[path] == BFLOAT16 else None
        )
        for n, stored in halves.items()
        for path, value, *_ in interface.variables(args[n])
        if path in stored and is_float(value)
    ]
    with upcasting.done_by_grad(wide):
        return _split_result(fn(*args, **kwargs), has_aux)


def _with_old_statistics(
    aux: PyTree, judge: Callable[[], jax.Array], start: int, run: Function, inputs: PyTree
) -> PyTree:
    """Returns `aux`, with the old value of each running statistic in it if the step is bad.

    Under `jit` the old values come from the equations staged since `start`. Otherwise they come
    from calling `run` again with the updates switched off, which only a bad step pays for.
    """
    leaves, tree = jax.tree.flatten(aux, interface.is_stateful)
    olds = batchnorm.old_statistics(leaves, start)
    if olds is not None and all(old is None for old in olds):
        return aux
    if not isinstance(is_good := judge(), jax.core.Tracer) and is_good:
        return aux
    if olds is None:
        if obstacle := upcasting.not_repeatable((run, inputs)):
            jax_internals.warn(_KEPT_NEW.format(f"it cannot rewind the {obstacle}"))
            return aux
        args, kwargs = interface.map_state(lambda x: x, inputs)
        try:
            with batchnorm.frozen(True):
                olds = jax.tree.leaves(run(*args, **kwargs)[1], interface.is_stateful)
        # the first call may have consumed an argument, say by emptying a dict
        except Exception as error:
            jax_internals.warn(_KEPT_NEW.format(f"that raised {error!r}"))
            return aux
    pairs = zip(leaves, olds, strict=True)
    chosen = (good_steps.select(is_good, a, b) if is_array(b) else a for a, b in pairs)
    return jax.tree.unflatten(tree, chosen)


def _half_parameters(tree: PyTree) -> dict[Path, dtypes.DType]:
    found = (each for each in interface.variables(tree) if each.is_parameter is not False)
    return {each.path: each.value.dtype for each in found if is_half(each.value)}


def _rounded(params: PyTree, grads: PyTree) -> PyTree:
    """Rounds the gradients of bf16 parameters to bf16."""
    names = {k for k, x in by_names(params).items() if is_half(x) and x.dtype == BFLOAT16}
    return map_with_names(lambda k, x: cast(x, BFLOAT16) if k in names else x, grads)


def _split_result(result: PyTree, has_aux: bool) -> tuple[jax.Array, PyTree]:
    """Checks what a loss function returned, and gives the upcast loss and `aux`."""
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
    return upcast(loss), aux


def _unscaled(scale: jax.Array | None, leaf: jax.Array) -> jax.Array:
    if scale is None or not dtypes.is_inexact(leaf):
        return upcast(leaf)
    factor = jnp.asarray(scale, upcast(leaf).dtype)
    if jax_internals.is_unreduced(jax.typeof(leaf)):  # JAX 0.10 cannot divide such a value
        return upcast(leaf) * jax_internals.reduced_for(1 / factor, leaf)
    return upcast(leaf) / factor
