"""`with_compact_state`: the optax wrapper that stores an optimizer's moments in 8 bits.

In the stored state, each field that `moments.FIELDS` names holds a `Moment` in the format of
`codes`. An update expands the moments to fp32, runs the optimizer, and rounds them again.

The order of those steps is chosen so that XLA fuses them, and no moment exists whole in fp32. After
a change here, check the peak memory of a large model's compiled step.

A moment that may not have 8 bits keeps the same tree, so that checkpoints which have it in 8 bits
load. It is "wide": its codes are the floats themselves, and its scales are `_WIDE`.

`init` finds the moments anywhere in the state by their types, and traces the update for the check
in `moments`. If it cannot, because the update needs a named axis or an argument of its own,
`update` makes the check and raises. An optimizer with an effect, or inside the `cond` of
`MultiSteps`, needs its moments whole in fp32 for the length of the step.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpjax._src.compat import jax_internals
from mpjax._src.optim import codes, moments, states
from mpjax._src.optim.codes import Arrays
from mpjax._src.optim.moments import FIELDS, Fields, has_moments
from mpjax._src.optim.nesting import in_float32
from mpjax._src.optim.states import LossScalingState, Step, require_state, sharded_like
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, PyTree, is_inexact, upcast
from mpjax._src.util.trees import Function, find_nodes

_MIN_SIZE = 4096
# The dtype of the scales records the moment's original dtype. Decoding must restore that dtype, or
# a `cond` around an optimizer with `mu_dtype` would get mismatched branches.
_SCALES = {FLOAT32: jnp.dtype(jnp.uint16), BFLOAT16: jnp.dtype(jnp.int16)}
_MOMENTS = {scales: moment for moment, scales in _SCALES.items()}
# No group has this scale. If a loader casts wide moments to 8 bits, it decodes them as NaN.
_WIDE = 255
_NOTHING = (
    "with_compact_state (moments='int8') found no moments to store in 8 bits, so it saves no "
    "memory. It supports Adam and its variants, Lion, momentum and RMSProp, for arrays of "
    f"{_MIN_SIZE:,} elements or more. Leave it out for this optimizer."
)
_KEPT_WIDE = (
    "with_compact_state (moments='int8') does not store some of this optimizer's moments in 8 "
    "bits, so it saves less memory. The optimizer would magnify their rounding error, as Muon and "
    "AdaBelief do."
)


class Moment(NamedTuple):
    """A stored moment. Both trees have the structure of the parameters."""

    codes: PyTree  # small arrays stay as they are
    scales: PyTree  # with a placeholder for each small array


class CompactState(NamedTuple):
    """The state of `with_compact_state`."""

    roundings: jax.Array  # counts the steps, to give each its own noise
    inner_state: optax.OptState  # with codes and scales in the field of each moment

    def expanded(self) -> optax.OptState:
        """Returns the wrapped optimizer's state, with its moments as floats."""
        return _map_moments(_decode, self.inner_state)

    def with_inner_state(self, inner_state: optax.OptState) -> "CompactState":
        """Returns a copy that holds the plain state `inner_state`, rounded to 8 bits."""
        scales = _map_moments(_new_scales, inner_state, self.inner_state)
        return self._holding(inner_state, scales)

    def with_weights(self, weights: PyTree, inner_state: PyTree = None) -> tuple[PyTree, Self]:
        """As `LossScalingState.with_weights`."""
        return states.with_weights(self, weights, inner_state)

    def _holding(self, inner_state: optax.OptState, scales: optax.OptState) -> "CompactState":
        # a framework may wrap the array, as in an NNX Variable
        (step,) = jax.tree.leaves(self.roundings)
        compact = functools.partial(_encode, step)
        return self._replace(inner_state=_map_moments(compact, inner_state, scales))


def with_compact_state(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that its moments are stored in 8 bits, and computed in fp32.

    It supports Adam and its variants, Lion, momentum and RMSProp, anywhere in `tx`. Arrays of fewer
    than 4,096 elements and all other state stay exact. So do moments whose rounding error `tx`
    would magnify, as Muon and AdaBelief do.

    Examples:
      >>> state = with_compact_state(optax.adam(1e-3)).init(jnp.ones((256, 256)))
      >>> sum(leaf.nbytes for leaf in jax.tree.leaves(state)) // 256**2
      2
    """
    inner = in_float32(tx)
    is_checked = True  # false while `init` has had to trust the types of the states

    @jax.jit  # so that the fp32 moments never exist
    def make(params: optax.Params) -> CompactState:
        nonlocal is_checked
        plain = sharded_like(params, inner.init(params))
        traced = states.try_update(inner.update, plain, params)
        verdicts = iter(moments.qualifying(traced, plain)) if traced else itertools.repeat(True)
        is_checked = traced is not None
        shapes = _map_states(lambda node: _with_layout(node, next(verdicts)), plain)
        layout = CompactState(jnp.zeros((), jnp.uint32), shapes)
        # Hide that the moments are zero, or XLA would spend minutes constant-folding their scales.
        is_true = jax.lax.optimization_barrier(True)
        hide = functools.partial(jax.tree.map, lambda x: jnp.where(is_true, x, jnp.ones_like(x)))
        return layout.with_inner_state(_map_states(hide, plain))

    def init(params: optax.Params) -> CompactState:
        state = make(params := states.as_arrays(params))
        if find_nodes(LossScalingState, state):
            raise ValueError(
                "Loss scaling is inside the 8-bit state, so a skipped step would round the moments "
                "again. Use mpjax.optimizer alone, or with_loss_scaling(with_compact_state(tx))."
            )
        found = [each for each in find_nodes(Moment, state) if states.present(each.scales)]
        if any(all(map(is_inexact, jax.tree.leaves(each.codes))) for each in found):
            jax_internals.warn(_KEPT_WIDE)
        elif jax.tree.leaves(params) and not found:
            jax_internals.warn(_NOTHING)
        return state

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object) -> Step:
        require_state(state, CompactState)
        run = functools.partial(inner.update, **extra_args)
        if not is_checked:
            _require_qualifying(run, updates, state, params)
        # A code needs its group's scale, so two kernels read the new moments, and XLA would write
        # them out in fp32 in between. So the step runs twice, with a barrier that hides that the
        # runs are equal, and each kernel fuses its own run.
        (result, new), again = _repeatable(lambda old: run(updates, old, params), state.expanded())
        scales = _map_moments(_new_scales, new, state.inner_state)
        if again:
            held = _map_moments(_after, state.inner_state, scales)
            result, new = again(_map_moments(_decode, held))
        return result, state._replace(roundings=state.roundings + 1)._holding(new, scales)

    return optax.GradientTransformationExtraArgs(init, update)


def _require_qualifying(update: Function, grads: PyTree, state: PyTree, params: PyTree) -> None:
    """Raises if an update that `init` could not trace would magnify its 8-bit moments' rounding."""
    plain = jax.eval_shape(state.expanded)
    verdicts = moments.qualifying(states.trace_update(update, grads, plain, params), plain)
    for node, qualifies in zip(moments.states_in(state), verdicts, strict=True):
        if not (qualifies or FIELDS[type(node)].is_wide) and find_nodes(Moment, node):
            raise ValueError(
                "This optimizer would magnify the rounding of 8-bit moments. Use "
                "moments='float32', or leave out with_compact_state."
            )


def _repeatable(fn: Function, argument: PyTree) -> tuple[PyTree, Function | None]:
    """Returns `fn(argument)`, and a function that reruns the same trace on another argument.

    That function is `None` in eager mode, or if `fn` has effects.
    """
    if jax_internals.is_eager():
        return fn(argument), None
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(argument)

    def run(argument: PyTree) -> PyTree:
        results = jax_internals.evaluate(jaxpr, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run(argument), None if jaxpr.effects else run


# Maps over the optax states that have moments.
_map_states = functools.partial(states.map_nodes, has_moments)


def _map_moments(fn: Function, state: PyTree, *rest: PyTree) -> PyTree:
    """Replaces those moments of `state` that are stored as `Moment`s in the last tree.

    For each optax state, `fn` gets its `Fields`, and then a list of its moments from each tree.
    """

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        fields = FIELDS[type(node)]
        held = [fields.get(each) for each in (node, *others)]
        return fields.replace(node, fn(fields, *held)) if isinstance(held[-1][0], Moment) else node

    return _map_states(visit, state, *rest)


def _with_layout(node: PyTree, qualifies: bool) -> PyTree:
    """Replaces the moments of a new optax state with `Moment`s that show only types."""
    fields = FIELDS[type(node)]
    layouts = [jax.tree.map(_scales_layout, each) for each in fields.get(node)]
    shapes = [jax.tree.flatten(jax.tree.map(lambda x: x.shape, each)) for each in layouts]
    if any(each != shapes[0] for each in shapes):
        return node  # another optimizer uses this state type with differently shaped fields
    types = jax.tree.map(
        lambda x: x.astype(jnp.int8) if qualifies and not fields.is_wide else x, fields.get(node)
    )
    return fields.replace(node, list(map(Moment, types, map(states.with_placeholders, layouts))))


def _new_scales(fields: Fields, plain: list[PyTree], held: list[Moment]) -> list[Moment]:
    """Chooses the scales for new moments, in the shapes of the old scales.

    The shapes are reused because they cannot be derived from the shape of a shard.
    """

    def per_parameter(old: Arrays, stored: Arrays, values: Arrays) -> Arrays:
        where = codes.find_groups(values[0].shape, old[0].shape)
        new = codes.choose_scales(list(map(upcast, values)), _forms(fields), where)
        # Multiplying by zero keeps the sharding.
        new = [0 * x + _WIDE for x in new] if _is_wide(fields, stored) else new
        return [x.astype(like.dtype) for x, like in zip(new, old, strict=True)]

    found = _map_parameters(per_parameter, held, plain, absent=[each.scales for each in held])
    return [each._replace(scales=scales) for each, scales in zip(held, found, strict=True)]


def _encode(step: Array, fields: Fields, plain: list[PyTree], held: list[Moment]) -> list[Moment]:
    """Rounds moments to codes, with the scales in `held`."""

    def per_parameter(scales: Arrays, stored: Arrays, values: Arrays) -> Arrays:
        if _is_wide(fields, stored):
            return values
        return codes.encode(list(map(upcast, values)), _forms(fields), scales, step)

    found = _map_parameters(per_parameter, held, plain, absent=plain)
    return list(map(Moment, found, (each.scales for each in held)))


def _decode(fields: Fields, held: list[Moment]) -> list[PyTree]:
    """Expands stored moments to plain arrays."""

    def per_parameter(scales: Arrays, stored: Arrays, _: Arrays) -> Iterator[Array]:
        values = codes.decode(stored, _forms(fields), scales)
        for x, own, scale in zip(values, stored, scales, strict=True):
            x = x.astype(_MOMENTS[scale.dtype])
            # Orbax casts a checkpoint's 8-bit codes to the floats of a wide target.
            yield jnp.where(codes.spread(scale, own) == _WIDE, own, x) if is_inexact(own) else x

    stored = [each.codes for each in held]
    return _map_parameters(per_parameter, held, stored, absent=stored)


def _after(fields: Fields, held: list[Moment], earlier: list[Moment]) -> list[Moment]:
    """Returns `held`, behind a barrier that makes XLA finish the `earlier` scales first."""

    def tied(scales: Arrays, _: Arrays, first: Arrays) -> Arrays:
        return lax.optimization_barrier((scales, first))[0]

    first = [each.scales for each in earlier]
    return list(map(Moment, (x.codes for x in held), _map_parameters(tied, held, first, first)))


def _map_parameters(
    fn: Function, held: list[Moment], others: list[PyTree], absent: list[PyTree]
) -> list[PyTree]:
    """Maps `fn` over the parameters that have scales, and returns one tree for each moment.

    `fn` gets one parameter's scales and codes from `held`, and its leaves from `others`. The
    results for the other parameters come from `absent`.
    """
    structure: PyTree = jax.tree.structure(held[0].scales, states.is_absent)
    groups = [each.scales for each in held], [each.codes for each in held], others, absent
    columns = (zip(*map(structure.flatten_up_to, trees), strict=True) for trees in groups)
    rows = zip(*columns, strict=True)
    results = [x if states.is_absent(given[0]) else list(fn(*given)) for *given, x in rows]
    return [structure.unflatten(each[n] for each in results) for n in range(len(held))]


def _is_wide(fields: Fields, stored: Arrays) -> bool:
    return fields.is_wide or is_inexact(stored[0])


def _forms(fields: Fields) -> codes.Forms:
    return (codes.POSITIVE,) * len(fields.positive) + (codes.SIGNED,) * len(fields.signed)


def _scales_layout(x: Array) -> jax.ShapeDtypeStruct | optax.MaskedNode:
    """The shape and dtype of an array's scales, or a placeholder if it is not to be compacted."""
    if jnp.size(x) < _MIN_SIZE or x.dtype not in _SCALES:
        return optax.MaskedNode()
    return jax.ShapeDtypeStruct(codes.shape_of_scales(x.shape), _SCALES[x.dtype])
