"""The optax wrapper that stores an optimizer's moments in 8 bits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mpjax._compat import jax_internals
from mpjax._dtypes import PyTree
from mpjax._scaling import trees
from mpjax._scaling.compact import moments
from mpjax._scaling.inner import adapted
from mpjax._scaling.state import LossScalingState, require_state
from mpjax._trees import Function


class CompactState(NamedTuple):
    """Checkpoints hold these fields by name, so they are a stored format."""

    roundings: jax.Array  # counts the steps, to give each its own noise
    inner_state: optax.OptState  # with codes and scales in the field of each moment

    def expanded(self) -> optax.OptState:
        """Returns the state of the wrapped optimizer, with its moments as plain arrays."""
        return moments.map_stored(moments.expand, self.inner_state)

    def with_inner_state(self, inner_state: optax.OptState) -> "CompactState":
        """Returns this state, holding that one of the wrapped optimizer in its place."""
        scales = moments.map_stored(moments.scales_of, inner_state, self.inner_state)
        return self._holding(inner_state, scales)

    def _holding(self, inner_state: optax.OptState, scales: optax.OptState) -> "CompactState":
        (step,) = jax.tree.leaves(self.roundings)  # its holder may keep it in a box
        compact = functools.partial(moments.compact, step)
        return self._replace(inner_state=moments.map_stored(compact, inner_state, scales))


def with_compact_state(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that its large moments are stored in 8 bits, and computed in fp32.

    It knows the moments of the Adam family, Lion, Muon, momentum and RMSProp, wherever they stand
    in `tx`. Arrays of fewer than 4,096 elements and all other state stay exact.

    >>> state = with_compact_state(optax.adam(1e-3)).init(jnp.ones((256, 256)))
    >>> sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 256**2
    2
    """
    inner = adapted(tx, "with_compact_state")

    @jax.jit  # so that the fp32 moments never exist
    def make(params: optax.Params) -> CompactState:
        plain = trees.sharded_like(params, inner.init(params))
        layout = CompactState(
            jnp.zeros((), jnp.uint32), moments.map_known(moments.layout_of, plain)
        )
        # XLA would work out the scales of zeros while it compiles, and that takes minutes.
        is_true = jax.lax.optimization_barrier(True)
        hide = functools.partial(jax.tree.map, lambda x: jnp.where(is_true, x, jnp.ones_like(x)))
        return layout.with_inner_state(moments.map_known(hide, plain))

    def init(params: optax.Params) -> CompactState:
        state = make(params)
        if trees.nodes_of(LossScalingState, state):
            raise ValueError(
                "with_compact_state encloses with_loss_scaling, so a skipped step would round the "
                "moments again. Write with_loss_scaling(with_compact_state(tx))."
            )
        found = [each.scales for each in trees.nodes_of(moments.Moment, state)]
        if jax.tree.leaves(params) and not jax.tree.leaves(found):
            jax_internals.warn(
                "with_compact_state found nothing to compact, so it saves no memory. It stores the "
                "moments of the Adam family, Lion, Muon, momentum and RMSProp, for arrays of "
                f"{moments.LEAST_SIZE:,} elements or more. Leave it out for this optimizer."
            )
        return state

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, CompactState]:
        require_state(state, CompactState, "with_compact_state", "with_inner_state(state)")

        def step(old: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            return inner.update(updates, old, params, **extra_args)

        # A code needs its group's scale, so two kernels read the new moments. XLA would write them
        # out in fp32 in between. If it cannot tell that two runs are equal, each kernel has one.
        (result, new), again = _repeatable(step, state.expanded())
        scales = moments.map_stored(moments.scales_of, new, state.inner_state)
        if again:
            held = moments.map_stored(moments.after, state.inner_state, scales)
            result, new = again(moments.map_stored(moments.expand, held))
        return result, state._replace(roundings=state.roundings + 1)._holding(new, scales)

    return optax.GradientTransformationExtraArgs(init, update)


def _repeatable(fn: Function, argument: PyTree) -> tuple[PyTree, Function | None]:
    """`fn(argument)`, and a way to run its trace again, unless it is eager or has an effect."""
    if jax_internals.is_eager():
        return fn(argument), None
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(argument)

    def run(argument: PyTree) -> PyTree:
        results = jax_internals.evaluate(jaxpr, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run(argument), None if jaxpr.effects else run
