"""How each wrapper calls the optimizer inside it, and which orders of nesting are refused."""

import enum
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.optim import states
from mpjax._src.optim.states import Step, map_with_names
from mpjax._src.optim.weights import WEIGHT_STATES, keeper
from mpjax._src.util.dtypes import PyTree, cast, is_half, upcast
from mpjax._src.util.trees import find_nodes, map_leaves

EXACT_UPDATE = "mpjax.exact_update"  # the scope of a step from one rounded weight to the next
LATER_CHANGES = (
    "Another transformation may change the updates of the master weights, which must be applied "
    "exactly. Wrap the whole optimizer, with mpjax.optimizer(optax.chain(...)) or "
    "with_master_weights(optax.chain(...))."
)


def in_float32(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes the optimizer given to a wrapper work in fp32 on half parameters, and skip integers.

    Half gradients are upcast for `tx`, and their updates are cast back. The state is fp32 from the
    start: one that began in half would change its dtype at the first step, and one kept in fp16
    would lose Adam's second moments. A `with_master_weights` inside `tx` gets its parameters as
    they are, and its updates stay exact.
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`tx` must be an optax optimizer, such as optax.adam(1e-3), not {type(tx).__name__}. "
            "Wrap it before making a TrainState or an nnx.Optimizer."
        )
    takes = _keywords_taken(tx)

    def init(params: PyTree) -> PyTree:
        has_master = has_half(params) and find_nodes(WEIGHT_STATES, tx.init(params))
        return around_masters(params) if has_master else tx.init(map_leaves(upcast, params))

    def is_master(node: object) -> bool:
        return isinstance(node, WEIGHT_STATES)

    @jax.jit  # so that the discarded parts of the two states are never allocated
    def around_masters(params: PyTree) -> PyTree:
        """Initialises master weights from the half parameters, and all else from fp32 ones."""
        wide = tx.init(map_leaves(upcast, params))
        state = states.map_nodes(is_master, lambda _, own: own, wide, tx.init(params))
        if not is_master(state) and (traced := states.try_update(update, state, params)):
            _refuse_later_changes(traced)
        return states.sharded_like(params, state)

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        extra_args = {name: value for name, value in extra_args.items() if takes(name)}
        usable = jax.tree.map(upcast_gradient, grads)
        is_kept = keeper(state)
        params = map_with_names(lambda k, x: x if is_kept(k) else upcast(x), params)
        grads = map_with_names(lambda k, x: upcast(x) if is_kept(k) else x, grads)
        updates, new = tx.update(usable, state, params, **extra_args)
        if any(is_half(leaf) or _is_float0(leaf) for leaf in jax.tree.leaves(grads)):
            updates = _map_like_grads(_like_gradient, grads, updates)
        if any(map(_is_float0, jax.tree.leaves(grads))):
            new = _map_like_grads(lambda g, a, b: b if _is_float0(g) else a, grads, new, state)
        return updates, new

    return optax.GradientTransformationExtraArgs(init, update)


def upcast_gradient(grad: Array) -> Array:
    """Makes a gradient fit for optax: fp32 if it is half, and integer zeros if it is float0."""
    if _is_float0(grad):
        return jnp.zeros(grad.shape, jnp.int32)
    # Without the barrier, XLA moves the cast that made a half gradient into the optimizer's kernel,
    # and so keeps all gradients in fp32 until then.
    return upcast(lax.optimization_barrier(grad)) if is_half(grad) else grad


def _keywords_taken(tx: optax.GradientTransformation) -> Callable[[str], bool]:
    """Returns a test of whether `tx.update` takes a keyword argument."""
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return lambda _: True
    # Check the signature: `MultiSteps.gradient_transformation()` takes any keyword, though its type
    # says that it takes none.
    parameters = inspect.signature(tx.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return lambda name: takes_any or name in parameters


def has_half(tree: PyTree) -> bool:
    return any(map(is_half, jax.tree.leaves(tree)))


def _is_float0(grad: object) -> bool:
    """Whether this is the gradient of an integer, which holds no numbers."""
    return getattr(grad, "dtype", None) == jax.dtypes.float0


def _like_gradient(grad: Array, update: Array) -> Array:
    """Gives an update the dtype that its gradient had, if that was half or float0."""
    if _is_float0(grad):
        return upcast_gradient(grad)
    return cast(update, grad.dtype) if is_half(grad) else update


def _map_like_grads(fn: Callable[..., Array], grads: PyTree, tree: PyTree, *rest: PyTree) -> PyTree:
    """Maps over each subtree that has the structure of `grads`.

    The updates of `optax.lookahead` hold two such subtrees, `fast` and `slow`.
    """
    structure: object = jax.tree.structure(grads)
    per_leaf = functools.partial(jax.tree.map, fn, grads)
    return states.map_nodes(lambda x: structure == jax.tree.structure(x), per_leaf, tree, *rest)


class _Update(enum.Flag):
    """What a value has to do with the exact updates of half parameters."""

    NONE = 0
    EXACT = enum.auto()  # it is such an update, or zero
    CHANGED = enum.auto()
    SWITCH = enum.auto()  # it is a boolean as a number, by which `MultiSteps` multiplies


def _refuse_later_changes(traced: states.TracedUpdate) -> None:
    """Refuses an optimizer that changes the updates of master weights, which must stay exact."""

    def step(eqn: JaxprEqn, operands: list[_Update]) -> list[_Update]:
        name, found = eqn.primitive.name, set(operands) - {_Update.NONE, _Update.SWITCH}
        if EXACT_UPDATE in jax_internals.scope_names(eqn):
            found = {_Update.EXACT}
        elif name == "convert_element_type" and equations.dtype(eqn.invars[0]) == jnp.bool:
            found = {_Update.SWITCH}
        elif found and not (kinds.moves(eqn) or (name == "mul" and _Update.SWITCH in operands)):
            found = {_Update.CHANGED}
        return [calls.union(found, _Update.NONE)] * len(eqn.outvars)

    inputs = [_Update.NONE] * traced.inputs.num_leaves
    updates, _ = traced.outputs.unflatten(calls.propagate(traced.jaxpr, inputs, _Update.NONE, step))
    if any(_Update.CHANGED in x for x in jax.tree.leaves(updates)):
        raise ValueError(LATER_CHANGES)
