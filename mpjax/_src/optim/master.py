"""An fp32 weight as a half parameter and a remainder, with nothing lost. It is a stored format.

The state of `with_master_weights`, and the weights that it holds.

Calling the wrapped optimizer on parameters and arguments that it was not written for.

The optax wrapper that gives an optimizer exact fp32 weights for half parameters.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpjax._src.compat import jax_internals
from mpjax._src.optim.good_steps import is_float0
from mpjax._src.optim.states import (
    Names,
    by_names,
    is_absent,
    map_with_names,
    nodes_of,
    refuse_restored_dict,
    require_state,
    sharded_like,
)
from mpjax._src.util.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    DType,
    PyTree,
    cast,
    is_array,
    is_half,
    widen,
)

# By the dtype of the parameter. fp16 lacks fp32's range as well as its digits.
DTYPES = {BFLOAT16: jnp.dtype(jnp.int16), FLOAT16: FLOAT32}
_SMALLEST_FLOAT16 = jnp.finfo(FLOAT16).smallest_subnormal.item()


def half_of(remainder: Array) -> DType:
    return next(half for half, dtype in DTYPES.items() if dtype == remainder.dtype)


def split(weight: Array, half: DType) -> tuple[Array, Array]:
    """The parameter, still in fp32, and the remainder.

    No cast does the rounding, since XLA may leave out one that is widened again.
    """
    if half == FLOAT16:
        subnormal = jnp.round(weight / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
        is_normal = abs(weight) >= jnp.finfo(FLOAT16).tiny.item()
        rounded = jnp.where(is_normal, lax.reduce_precision(weight, 5, 10), subnormal)
        return rounded, jnp.where(jnp.isfinite(rounded), weight - rounded, 0)
    # A tie goes away from zero. If both ties went to an even number, it would have 65,537 weights.
    bits, is_finite = weight.view(jnp.int32), jnp.isfinite(weight)
    nearest = (bits + 0x8000) & ~0xFFFF
    remainder = jnp.where(is_finite, bits - nearest, 0).astype(jnp.int16)
    return jnp.where(is_finite, nearest.view(FLOAT32), weight), remainder


def join(parameter: Array, remainder: Array) -> Array:
    """A bf16 parameter that is zero or not finite was set so, and its old remainder is void."""
    wide = jnp.asarray(parameter).astype(FLOAT32)
    if remainder.dtype == FLOAT32:
        return wide + remainder  # where a zero may be a weight that has underflowed
    weight = (wide.view(jnp.int32) + remainder.astype(jnp.int32)).view(FLOAT32)
    return jnp.where((wide != 0) & jnp.isfinite(wide), weight, wide)


_WITH_OWN_WEIGHTS = optax.LookaheadState, optax.contrib.ScheduleFreeState


class MasterWeightsState(NamedTuple):
    """Checkpoints hold these fields by name, so they are a stored format."""

    remainders: optax.Params  # with an `optax.MaskedNode` for each parameter that is not half
    inner_state: optax.OptState

    def with_weights(self, weights: optax.Params) -> tuple[optax.Params, "MasterWeightsState"]:
        """Returns the parameters and the state that together hold these fp32 weights exactly."""
        held, given = by_names(self.remainders), by_names(weights)
        _require_all(held, given)
        parts = {
            names: split(jnp.asarray(given[names], FLOAT32), half_of(x))
            for names, x in held.items()
        }
        halves = {k: parts[k][0].astype(half_of(x)) for k, x in held.items()}
        new = map_with_names(lambda names, _: parts[names][1], self.remainders)
        return _with_leaves(weights, halves), self._replace(remainders=new)


def _require_all(held: dict[Names, jax.Array], given: dict[Names, PyTree]) -> None:
    for names, remainder in held.items():
        if getattr(given.get(names), "shape", None) != remainder.shape:
            raise ValueError(
                f"The parameters have no array of shape {remainder.shape} at {'/'.join(names)!r}, "
                "as the optimizer's state has. Pass the tree that was given to tx.init."
            )


def _with_leaves(tree: PyTree, new: dict[Names, jax.Array]) -> PyTree:
    """A model may hold a parameter at several paths, of which its state has one."""
    given = by_names(tree)
    shared = {id(given[names]): x for names, x in new.items()}
    return map_with_names(lambda k, x: new.get(k, shared.get(id(x), x)), tree)


def map_remainders(
    fn: Callable[..., tuple[jax.Array, jax.Array]], held: PyTree, tree: PyTree, *rest: PyTree
) -> tuple[PyTree, PyTree]:
    """A new `tree` and new remainders. `fn` makes the leaves that have a remainder."""
    structure: PyTree = jax.tree.structure(held, is_absent)
    pairs = [
        fn(remainder, x, *others) if is_array(remainder) and x is not None else (x, remainder)
        for remainder, x, *others in zip(
            *map(structure.flatten_up_to, (held, tree, *rest)), strict=True
        )
    ]
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(x for _, x in pairs)


def is_master(node: object) -> bool:
    return isinstance(node, MasterWeightsState)


def masters_in(state: PyTree) -> list[MasterWeightsState]:
    return nodes_of(MasterWeightsState, state)


def refuse_later_changes(state: PyTree) -> None:
    """Its updates lead from one rounded weight to the next, and mean nothing once changed."""

    def is_suspect(node: object) -> bool:
        if type(node) is tuple:  # the state of a chain
            return any(any(masters_in(each)) for each in node[:-1])
        return isinstance(node, _WITH_OWN_WEIGHTS) and any(masters_in(node))

    if any(map(is_suspect, jax.tree.leaves(state, is_suspect))):
        raise ValueError(
            "Another transformation may change the updates of with_master_weights, which would "
            "spoil the weights. Wrap the whole optimizer: with_master_weights(optax.chain(...))."
        )


def remainders_in(state: PyTree) -> dict[Names, jax.Array]:
    """By the path of each parameter. `optax.partition` may give several wrappers a part each."""
    return {k: x for each in masters_in(state) for k, x in by_names(each.remainders).items()}


def master_weights(state: object, params: PyTree) -> PyTree:
    """Returns the exact fp32 weights behind half parameters, in the structure of `params`.

    Args:
      state: anything that holds the state of `with_master_weights`: the optax state, a
        `TrainState` or an `nnx.Optimizer`.
      params: the parameters that belong to that state, or the NNX or Equinox model that has them.

    >>> params = jnp.ones(2, jnp.bfloat16)
    >>> state = mpjax.with_master_weights(optax.sgd(0.1)).init(params)
    >>> master_weights(state, params)
    Array([1., 1.], dtype=float32)
    """
    held = getattr(state, "opt_state", state)
    counts = [len(jax.tree.leaves(each.remainders)) for each in masters_in(held)]
    if not counts:
        refuse_restored_dict(held, "with_master_weights", "remainders")
        raise ValueError(
            f"`state` ({type(state).__name__}) holds no state of with_master_weights. Pass the "
            "state of an optimizer that it wraps, and then the parameters."
        )
    found, given = remainders_in(held), by_names(params)
    if len(found) < sum(counts):
        raise ValueError("`state` holds several optimizers' master weights. Pass the state of one.")
    _require_all(found, given)
    weights = {names: join(given[names], x) for names, x in found.items()}
    return jax.tree.map(widen, _with_leaves(params, weights))


def adapted(
    tx: optax.GradientTransformation, wrapper: str
) -> optax.GradientTransformationExtraArgs:
    """What was given to `wrapper`, working in fp32 on half parameters and leaving integers alone.

    The gradients of half parameters are fp32, so a state that began in half would change its dtype
    at the first step, and one kept in fp16 would lose Adam's second moments. A
    `with_master_weights` inside `tx` gets its parameters as they are, and its updates stay exact.
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`tx` must be an optax optimizer, not {type(tx).__name__}. For example: "
            f"{wrapper}(optax.adam(1e-3)). Wrap it before making a TrainState or an "
            "nnx.Optimizer."
        )
    takes = _keywords_taken(tx)

    def init(params: PyTree) -> PyTree:
        if not any(map(is_half, jax.tree.leaves(params))):
            return tx.init(params)
        has_master = bool(masters_in(tx.init(params)))
        return around_masters(params) if has_master else tx.init(_widened(params))

    @jax.jit  # so that only the parts that are kept ever exist
    def around_masters(params: PyTree) -> PyTree:
        states = tx.init(params), tx.init(_widened(params))
        state = jax.tree.map(lambda a, b: a if is_master(a) else b, *states, is_leaf=is_master)
        refuse_later_changes(state)
        return sharded_like(params, state)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        extra_args = {name: value for name, value in extra_args.items() if takes(name)}
        usable = jax.tree.map(lambda g: _no_update(g) if is_float0(g) else widen(g), grads)
        if kept := remainders_in(state):
            params = map_with_names(lambda k, x: x if k in kept else widen(x), params)
            grads = map_with_names(lambda k, x: widen(x) if k in kept else x, grads)
        else:
            params = _widened(params)
        updates, new_state = tx.update(usable, state, params, **extra_args)
        if any(is_half(leaf) or is_float0(leaf) for leaf in jax.tree.leaves(grads)):
            updates = _map_beside(_like_gradient, grads, updates)
        if any(map(is_float0, jax.tree.leaves(grads))):
            new_state = _map_beside(
                lambda grad, new, old: old if is_float0(grad) else new, grads, new_state, state
            )
        return updates, new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _keywords_taken(tx: optax.GradientTransformation) -> Callable[[str], bool]:
    """The type does not tell: `MultiSteps.gradient_transformation()` takes any, and says none."""
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return lambda _: True
    parameters = inspect.signature(tx.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return lambda name: takes_any or name in parameters


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(widen, tree) if any(map(is_half, jax.tree.leaves(tree))) else tree


def _no_update(grad: jax.Array) -> jax.Array:
    """Integer parameters have float0 gradients, which optax cannot compute with."""
    return jnp.zeros(grad.shape, jnp.int32)


def _like_gradient(grad: jax.Array, update: jax.Array) -> jax.Array:
    if is_float0(grad):
        return _no_update(grad)
    return cast(update, grad.dtype) if is_half(grad) else update


def _map_beside(fn: Callable[..., jax.Array], grads: PyTree, tree: PyTree, *rest: PyTree) -> PyTree:
    """Maps over the parts of `tree` that mirror `grads`; lookahead's updates hold two."""
    structure: object = jax.tree.structure(grads)

    def mirrors(node: PyTree) -> bool:
        return structure == jax.tree.structure(node)

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        return jax.tree.map(fn, grads, node, *others) if mirrors(node) else node

    return jax.tree.map(visit, tree, *rest, is_leaf=mirrors)


def with_master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that half parameters lose no update.

    The state keeps what each half parameter lacks of an fp32 weight, which for bf16 is two bytes.
    `tx` sees and updates those weights, and `optax.apply_updates` then makes each parameter its
    weight, rounded. Other parameters pass through. `update` needs the parameters.

    Args:
      tx: the whole optimizer. Nothing may change the updates after this wrapper.

    >>> tx, params = with_master_weights(optax.sgd(2**-10)), jnp.ones((), jnp.bfloat16)
    >>> updates, state = tx.update(jnp.ones(()), tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params), float(mpjax.master_weights(state, params))
    (1.0, 0.9990234375)
    """
    inner = adapted(tx, "with_master_weights")

    @jax.jit  # so that the widened parameters never exist
    def init(params: optax.Params) -> MasterWeightsState:
        def remainder(leaf: jax.Array) -> PyTree:
            if not is_half(leaf):
                return optax.MaskedNode()
            return jnp.zeros_like(leaf, DTYPES[leaf.dtype])

        held, weights = jax.tree.map(remainder, params), jax.tree.map(widen, params)
        return sharded_like(params, MasterWeightsState(held, inner.init(weights)))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, MasterWeightsState]:
        _check(state, params)
        weights, _ = map_remainders(
            lambda remainder, x: (join(x, remainder), remainder),
            state.remainders,
            params,
        )
        grads = jax.tree.map(widen, updates)
        updates, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        updates, held = map_remainders(_step, state.remainders, updates, weights, params)
        return updates, MasterWeightsState(held, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step(
    remainder: jax.Array, update: jax.Array, weight: jax.Array, parameter: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The update of the parameter. It is fp32, so that adding it gives a half number exactly."""
    new, remainder = split((weight + update).astype(FLOAT32), half_of(remainder))
    old = parameter.astype(FLOAT32)
    return jnp.where(new == old, -0.0, new - old), remainder  # infinities may stay, too


def _check(state: optax.OptState, params: optax.Params | None) -> None:
    require_state(state, MasterWeightsState, "with_master_weights")
    if params is None:
        raise ValueError(
            "with_master_weights needs the parameters: call tx.update(grads, state, params)."
        )
    held, widened = by_names(state.remainders), []
    for names, leaf in by_names(params).items():
        expected = half_of(held[names]) if names in held else None
        if is_half(leaf) and (expected is None or leaf.dtype != expected):
            raise TypeError(
                f"The parameter {'/'.join(names)!r} is {leaf.dtype}, but was not when the state of "
                "with_master_weights was made. Cast the parameters first, and then call tx.init."
            )
        widened += [names] if expected is not None and not is_half(leaf) else []
    if widened:
        jax_internals.warn(
            f"The parameter {'/'.join(widened[0])!r} was half when the state of "
            "with_master_weights was made, and is no longer, so it saves no memory. "
            "eqx.apply_updates and `params + updates` do that. Use optax.apply_updates."
        )
