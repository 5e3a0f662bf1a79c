"""`with_master_weights`: exact fp32 weights for half parameters.

An fp32 weight is stored as its half parameter and a remainder. That is exact unless the parameter
overflows, or a bf16 one rounds to zero. docs/optimizer-memory.md gives the format, which
checkpoints depend on.

`in_float32` is here too. `with_master_weights`, `with_compact_state` and `with_loss_scaling` call
their optimizer through it, and it has to recognise a `with_master_weights` inside that optimizer.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpjax._src.compat import jax_internals
from mpjax._src.optim import states
from mpjax._src.optim.states import Names, Step, by_names, map_with_names
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, PyTree, cast, is_half, upcast

# The remainder's dtype for each parameter dtype. fp16 needs an fp32 remainder, because it lacks
# fp32's range as well as its precision.
_REMAINDER_DTYPES = {BFLOAT16: jnp.dtype(jnp.int16), FLOAT16: FLOAT32}
_SMALLEST_FLOAT16 = jnp.finfo(FLOAT16).smallest_subnormal.item()
# The states of transformations that rewrite the updates of the optimizer inside them.
_WITH_OWN_WEIGHTS = optax.LookaheadState, optax.contrib.ScheduleFreeState


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`. Checkpoints hold its fields by name."""

    remainders: optax.Params  # with an `optax.MaskedNode` for each parameter that is not half
    inner_state: optax.OptState

    def with_weights(self, weights: optax.Params) -> tuple[optax.Params, "MasterWeightsState"]:
        """Returns the parameters and the state that together hold these fp32 weights exactly."""
        held, given = by_names(self.remainders), by_names(weights)
        _require_parameters(held, given)
        dtypes = {k: _parameter_dtype(x) for k, x in held.items()}
        parts = {k: _split(jnp.asarray(given[k], FLOAT32), half) for k, half in dtypes.items()}
        halves = {k: parts[k][0].astype(half) for k, half in dtypes.items()}
        new = map_with_names(lambda names, _: parts[names][1], self.remainders)
        return _with_leaves(weights, halves), self._replace(remainders=new)


def with_master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that half parameters lose no update.

    The state keeps the difference between each half parameter and its fp32 weight, which for bf16
    takes two bytes. `tx` sees and updates the fp32 weights, and `optax.apply_updates` then sets
    each parameter to its rounded weight. Other parameters pass through. `update` needs the
    parameters.

    Args:
      tx: the whole optimizer. Nothing may change the updates after this wrapper.

    >>> tx, params = with_master_weights(optax.sgd(2**-10)), jnp.ones((), jnp.bfloat16)
    >>> updates, state = tx.update(jnp.ones(()), tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params), float(mpjax.master_weights(state, params))
    (1.0, 0.9990234375)
    """
    inner = in_float32(tx, "with_master_weights")

    @jax.jit  # so that the fp32 parameters never exist
    def init(params: optax.Params) -> MasterWeightsState:
        def remainder(leaf: Array) -> PyTree:
            if not is_half(leaf):
                return optax.MaskedNode()
            return jnp.zeros_like(leaf, _REMAINDER_DTYPES[leaf.dtype])

        held, weights = jax.tree.map(remainder, params), jax.tree.map(upcast, params)
        return states.sharded_like(params, MasterWeightsState(held, inner.init(weights)))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        _check_update(state, params)
        weights, _ = _map_remainders(lambda r, x: (_join(x, r), r), state.remainders, params)
        grads = jax.tree.map(upcast, updates)
        updates, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        updates, held = _map_remainders(_apply_update, state.remainders, updates, weights, params)
        return updates, MasterWeightsState(held, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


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
        states.refuse_restored_dict(held, "with_master_weights", "remainders")
        raise ValueError(
            f"`state` ({type(state).__name__}) holds no state of with_master_weights. Pass the "
            "state of an optimizer that it wraps, and then the parameters."
        )
    found, given = remainders_in(held), by_names(params)
    if len(found) < sum(counts):
        raise ValueError("`state` holds several optimizers' master weights. Pass the state of one.")
    _require_parameters(found, given)
    weights = {names: _join(given[names], x) for names, x in found.items()}
    return jax.tree.map(upcast, _with_leaves(params, weights))


def _apply_update(
    remainder: Array, update: Array, weight: Array, parameter: Array
) -> tuple[Array, Array]:
    """Returns a parameter's update, in fp32 so that adding it is exact, and its new remainder."""
    new, remainder = _split((weight + update).astype(FLOAT32), _parameter_dtype(remainder))
    old = parameter.astype(FLOAT32)
    # `inf - inf` would be NaN. Adding -0.0, unlike 0.0, keeps the sign of a zero.
    return jnp.where(new == old, -0.0, new - old), remainder


def _check_update(state: optax.OptState, params: optax.Params | None) -> None:
    """Checks the arguments of `update`, and that the parameters still have their dtypes."""
    states.require_state(state, MasterWeightsState, "with_master_weights")
    if params is None:
        raise ValueError(
            "with_master_weights needs the parameters: call tx.update(grads, state, params)."
        )
    held, promoted = by_names(state.remainders), []
    for names, leaf in by_names(params).items():
        expected = _parameter_dtype(held[names]) if names in held else None
        if is_half(leaf) and (expected is None or leaf.dtype != expected):
            raise TypeError(
                f"The parameter {'/'.join(names)!r} is {leaf.dtype}, but was not when the state of "
                "with_master_weights was made. Cast the parameters first, and then call tx.init."
            )
        promoted += [names] if expected is not None and not is_half(leaf) else []
    if promoted:
        jax_internals.warn(
            f"The parameter {'/'.join(promoted[0])!r} was half when the state of "
            "with_master_weights was made, and is no longer, so it saves no memory. "
            "eqx.apply_updates and `params + updates` do that. Use optax.apply_updates."
        )


def _parameter_dtype(remainder: Array) -> DType:
    """The half dtype of the parameter that a remainder belongs to."""
    return next(half for half, dtype in _REMAINDER_DTYPES.items() if dtype == remainder.dtype)


def _split(weight: Array, half: DType) -> tuple[Array, Array]:
    """Splits an fp32 weight into its rounded value, still in fp32, and the remainder.

    The rounding avoids casts, because XLA may remove a downcast that is followed by an upcast.
    """
    if half == FLOAT16:
        subnormal = jnp.round(weight / _SMALLEST_FLOAT16) * _SMALLEST_FLOAT16
        is_normal = abs(weight) >= jnp.finfo(FLOAT16).tiny.item()
        rounded = jnp.where(is_normal, lax.reduce_precision(weight, 5, 10), subnormal)
        return rounded, jnp.where(jnp.isfinite(rounded), weight - rounded, 0)
    # Ties round away from zero. With ties to even, an even bf16 value would stand for 65,537
    # weights, one more than an int16 remainder can tell apart.
    bits, is_finite = weight.view(jnp.int32), jnp.isfinite(weight)
    nearest = (bits + 0x8000) & ~0xFFFF
    remainder = jnp.where(is_finite, bits - nearest, 0).astype(jnp.int16)
    return jnp.where(is_finite, nearest.view(FLOAT32), weight), remainder


def _join(parameter: Array, remainder: Array) -> Array:
    """Undoes `_split`. A bf16 parameter that was set to zero, inf or NaN ignores its remainder."""
    wide = jnp.asarray(parameter).astype(FLOAT32)
    if remainder.dtype == FLOAT32:
        return wide + remainder  # an fp16 zero may be a weight that has underflowed
    weight = (wide.view(jnp.int32) + remainder.astype(jnp.int32)).view(FLOAT32)
    return jnp.where((wide != 0) & jnp.isfinite(wide), weight, wide)


def _require_parameters(held: dict[Names, Array], given: dict[Names, PyTree]) -> None:
    """Raises an error unless each remainder has a parameter of its shape."""
    for names, remainder in held.items():
        if getattr(given.get(names), "shape", None) != remainder.shape:
            raise ValueError(
                f"The parameters have no array of shape {remainder.shape} at {'/'.join(names)!r}, "
                "as the optimizer's state has. Pass the tree that was given to tx.init."
            )


def _with_leaves(tree: PyTree, new: dict[Names, Array]) -> PyTree:
    """Replaces leaves by path. A tied parameter is replaced at its other paths too."""
    given = by_names(tree)
    shared = {id(given[names]): x for names, x in new.items()}
    return map_with_names(lambda k, x: new.get(k, shared.get(id(x), x)), tree)


def _map_remainders(
    fn: Callable[..., tuple[Array, Array]], remainders: PyTree, tree: PyTree, *rest: PyTree
) -> tuple[PyTree, PyTree]:
    """Maps `fn` over the leaves that have a remainder. Returns the new tree and remainders."""
    structure: PyTree = jax.tree.structure(remainders, _is_absent)
    leaves = zip(*map(structure.flatten_up_to, (remainders, tree, *rest)), strict=True)
    pairs = [(x, r) if _is_absent(r) or x is None else fn(r, x, *more) for r, x, *more in leaves]
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(r for _, r in pairs)


def _is_absent(node: object) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def masters_in(state: PyTree) -> list[MasterWeightsState]:
    """The states of all `with_master_weights` wrappers in an optimizer's state."""
    return states.find_nodes(MasterWeightsState, state)


def _refuse_later_changes(state: PyTree) -> None:
    """Refuses an optimizer that changes the wrapper's updates, which must be applied exactly."""

    def is_suspect(node: object) -> bool:
        if type(node) is tuple:  # the state of a chain
            return any(any(masters_in(each)) for each in node[:-1])
        return isinstance(node, _WITH_OWN_WEIGHTS) and any(masters_in(node))

    if any(map(is_suspect, jax.tree.leaves(state, is_suspect))):
        raise ValueError(
            "Another transformation may change the updates of with_master_weights, which would "
            "spoil the weights. Wrap the whole optimizer: with_master_weights(optax.chain(...))."
        )


def remainders_in(state: PyTree) -> dict[Names, Array]:
    """Returns all remainders by parameter path, from every `with_master_weights` in a state.

    There may be several, since `optax.partition` can give each a part of the parameters.
    """
    return {k: x for each in masters_in(state) for k, x in by_names(each.remainders).items()}


def in_float32(
    tx: optax.GradientTransformation, wrapper: str
) -> optax.GradientTransformationExtraArgs:
    """Makes the optimizer given to `wrapper` work in fp32 on half parameters, and skip integers.

    Half gradients are upcast for `tx`, and their updates are cast back. The state is fp32 from the
    start: one that began in half would change its dtype at the first step, and one kept in fp16
    would lose Adam's second moments. A `with_master_weights` inside `tx` gets its parameters as
    they are, and its updates stay exact.
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`tx` must be an optax optimizer, not {type(tx).__name__}. For example: "
            f"{wrapper}(optax.adam(1e-3)). Wrap it before making a TrainState or an "
            "nnx.Optimizer."
        )
    takes = _keywords_taken(tx)

    def init(params: PyTree) -> PyTree:
        has_master = _has_half(params) and masters_in(tx.init(params))
        return around_masters(params) if has_master else tx.init(_upcast(params))

    def is_master(node: object) -> bool:
        return isinstance(node, MasterWeightsState)

    @jax.jit  # so that the discarded parts of the two states are never allocated
    def around_masters(params: PyTree) -> PyTree:
        """Initialises master weights from the half parameters, and all else from fp32 ones."""
        both = tx.init(params), tx.init(_upcast(params))
        state = jax.tree.map(lambda a, b: a if is_master(a) else b, *both, is_leaf=is_master)
        _refuse_later_changes(state)
        return states.sharded_like(params, state)

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        extra_args = {name: value for name, value in extra_args.items() if takes(name)}
        usable = jax.tree.map(lambda g: _no_update(g) if _is_float0(g) else upcast(g), grads)
        if kept := remainders_in(state):
            params = map_with_names(lambda k, x: x if k in kept else upcast(x), params)
            grads = map_with_names(lambda k, x: upcast(x) if k in kept else x, grads)
        else:
            params = _upcast(params)
        updates, new = tx.update(usable, state, params, **extra_args)
        if any(is_half(leaf) or _is_float0(leaf) for leaf in jax.tree.leaves(grads)):
            updates = _map_like_grads(_like_gradient, grads, updates)
        if any(map(_is_float0, jax.tree.leaves(grads))):
            new = _map_like_grads(lambda g, a, b: b if _is_float0(g) else a, grads, new, state)
        return updates, new

    return optax.GradientTransformationExtraArgs(init, update)


def _keywords_taken(tx: optax.GradientTransformation) -> Callable[[str], bool]:
    """Returns a test of whether `tx.update` takes a keyword argument."""
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return lambda _: True
    # Check the signature: `MultiSteps.gradient_transformation()` takes any keyword, though its type
    # says that it takes none.
    parameters = inspect.signature(tx.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return lambda name: takes_any or name in parameters


def _has_half(tree: PyTree) -> bool:
    return any(map(is_half, jax.tree.leaves(tree)))


def _upcast(tree: PyTree) -> PyTree:
    """Casts half leaves to fp32. A tree without any is returned as it is."""
    return jax.tree.map(upcast, tree) if _has_half(tree) else tree


def _is_float0(grad: object) -> bool:
    """Whether this is the gradient of an integer, which holds no numbers."""
    return getattr(grad, "dtype", None) == jax.dtypes.float0


def _no_update(grad: Array) -> Array:
    """Integer zeros in place of a float0 gradient, which optax cannot compute with."""
    return jnp.zeros(grad.shape, jnp.int32)


def _like_gradient(grad: Array, update: Array) -> Array:
    """Gives an update the dtype that its gradient had, if that was half or float0."""
    if _is_float0(grad):
        return _no_update(grad)
    return cast(update, grad.dtype) if is_half(grad) else update


def _map_like_grads(fn: Callable[..., Array], grads: PyTree, tree: PyTree, *rest: PyTree) -> PyTree:
    """Maps over each subtree that has the structure of `grads`.

    The updates of `optax.lookahead` hold two such subtrees, `fast` and `slow`.
    """
    structure: object = jax.tree.structure(grads)

    def mirrors(node: PyTree) -> bool:
        return structure == jax.tree.structure(node)

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        return jax.tree.map(fn, grads, node, *others) if mirrors(node) else node

    return jax.tree.map(visit, tree, *rest, is_leaf=mirrors)
