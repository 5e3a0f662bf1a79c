"""Which fields of optax's states are moments, and storing those as codes.

The optax wrapper that stores an optimizer's moments in 8 bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpjax._src.compat import jax_internals, optax_internals
from mpjax._src.optim import codes
from mpjax._src.optim.codes import Groups
from mpjax._src.optim.master import adapted
from mpjax._src.optim.states import LossScalingState, nodes_of, require_state, sharded_like
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, PyTree
from mpjax._src.util.trees import Function

LEAST_SIZE = 4096
# The dtype of the scales tells that of the moment, as a `cond` around `mu_dtype` needs it back.
_SCALES = {FLOAT32: jnp.dtype(jnp.uint16), BFLOAT16: jnp.dtype(jnp.int16)}
_MOMENTS = {scales: moment for moment, scales in _SCALES.items()}


class Fields(NamedTuple):
    """A signed moment is stored over the root of the first positive one, if there is any.

    That is the size of its update. So no rounding of either can make an update much larger.
    """

    signed: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *self.positive, *self.signed

    @property
    def formats(self) -> list[codes.CodeType]:
        return [codes.SIGNED if name in self.signed else codes.POSITIVE for name in self.names]

    def of(self, node: PyTree) -> list[PyTree]:
        return [getattr(node, name) for name in self.names]

    def replace(self, node: PyTree, values: Sequence[PyTree]) -> PyTree:
        return node._replace(**dict(zip(self.names, values, strict=True)))

    def scaled(
        self, apply: Callable[[Array, Array], Array], arrays: Sequence[Array]
    ) -> list[Array]:
        """One parameter's moments, with the inverse root applied to the signed ones."""
        arrays, count = [x.astype(FLOAT32) for x in arrays], len(self.positive)
        if not count:
            return arrays
        return arrays[:count] + [apply(x, _inverse_root(arrays[0])) for x in arrays[count:]]


_FIELDS = {
    optax.ScaleByAdamState: Fields(("mu",), ("nu",)),
    optax.ScaleByAmsgradState: Fields(("mu",), ("nu", "nu_max")),
    optax.ScaleByBeliefState: Fields(("mu",), ("nu",)),
    optax.ScaleByAdanState: Fields(("m", "v"), ("n",)),
    optax.contrib.ScaleByAdemamixState: Fields(("m1",), ("nu",)),  # `m2` changes too slowly
    optax.ScaleByLionState: Fields(("mu",)),
    optax.ScaleByNovogradState: Fields(("mu",)),
    optax.contrib.MuonState: Fields(("mu",)),
    optax.TraceState: Fields(("trace",)),
    optax.ScaleByRmsState: Fields(positive=("nu",)),
    optax_internals.ScaleByRmsWithCountState: Fields(positive=("nu",)),
}


class Moment(NamedTuple):
    """What stands in a moment's field. Both trees are like the parameters. A stored format."""

    codes: PyTree  # with each small array as it is
    scales: PyTree  # with an `optax.MaskedNode` for each of those


def _is_known(node: object) -> bool:
    return type(node) in _FIELDS


def map_known(fn: Callable[..., PyTree], state: PyTree, *rest: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, *others: fn(x, *others) if _is_known(x) else x, state, *rest, is_leaf=_is_known
    )


def map_stored(fn: Callable[..., Sequence[PyTree]], state: PyTree, *rest: PyTree) -> PyTree:
    """Gives new moments to those nodes of `state` that hold `Moment`s in the last tree.

    `fn` gets a node's `Fields`, and then what stands in those fields in each tree.
    """

    def visit(node: PyTree, *others: PyTree) -> PyTree:
        fields = _FIELDS[type(node)]
        held = [fields.of(each) for each in (node, *others)]
        return fields.replace(node, fn(fields, *held)) if isinstance(held[-1][0], Moment) else node

    return map_known(visit, state, *rest)


def layout_of(node: PyTree) -> PyTree:
    """With the shapes of the scales, which say what has codes and where its groups are."""
    fields = _FIELDS[type(node)]
    layouts = [jax.tree.map(_new_scales, each) for each in fields.of(node)]
    shapes = [jax.tree.flatten(jax.tree.map(lambda x: x.shape, each)) for each in layouts]
    if any(each != shapes[0] for each in shapes):
        return node  # some other optimizer has borrowed the type
    return fields.replace(node, [Moment(None, each) for each in layouts])


def scales_of(fields: Fields, plain: list[PyTree], held: list[Moment]) -> list[Moment]:
    """With new scales, and no codes. A shard's own shapes could not tell their layout."""

    def of_parameter(old: Sequence[Array], values: Sequence[Array]) -> Sequence[Array]:
        if isinstance(old[0], optax.MaskedNode):
            return old
        where = Groups.of(values[0].shape, old[0].shape)
        new = codes.scales_of(fields.scaled(operator.mul, values), fields.formats, where)
        return [x.astype(like.dtype) for x, like in zip(new, old, strict=True)]

    return [Moment(None, each) for each in _map_parameters(of_parameter, held, plain)]


def compact_moments(
    step: Array, fields: Fields, plain: list[PyTree], held: list[Moment]
) -> list[Moment]:
    def of_parameter(scales: Sequence[Array], values: Sequence[Array]) -> Sequence[Array]:
        if isinstance(scales[0], optax.MaskedNode):
            return values
        values = fields.scaled(operator.mul, values)
        return list(map(functools.partial(codes.encode, step=step), values, fields.formats, scales))

    found = _map_parameters(of_parameter, held, plain)
    return list(map(Moment, found, (each.scales for each in held)))


def expand(fields: Fields, held: list[Moment]) -> list[PyTree]:
    def of_parameter(scales: Sequence[Array], stored: Sequence[Array]) -> Sequence[Array]:
        if isinstance(scales[0], optax.MaskedNode):
            return stored
        values = fields.scaled(operator.truediv, list(map(codes.decode, stored, scales)))
        return [x.astype(_MOMENTS[like.dtype]) for x, like in zip(values, scales, strict=True)]

    return _map_parameters(of_parameter, held, [each.codes for each in held])


def _map_parameters(
    fn: Callable[..., Sequence[Array]], held: list[Moment], others: list[PyTree]
) -> list[PyTree]:
    """A tree for each moment. `fn` gets one parameter's scales, and its arrays in `others`."""
    structure: PyTree = jax.tree.structure(held[0].scales, lambda x: type(x) is optax.MaskedNode)
    scales = zip(*(structure.flatten_up_to(each.scales) for each in held), strict=True)
    results = list(map(fn, scales, zip(*map(structure.flatten_up_to, others), strict=True)))
    return [structure.unflatten(each[n] for each in results) for n in range(len(held))]


def after(fields: Fields, held: list[Moment], earlier: list[Moment]) -> list[Moment]:
    """The same, but XLA must finish the earlier scales before it reads these."""
    first = [each.scales for each in earlier]
    tied = _map_parameters(lambda *both: lax.optimization_barrier(both)[0], held, first)
    return list(map(Moment, (each.codes for each in held), tied))


def _inverse_root(variance: Array) -> Array:
    """Within 9%, and finite for zero. It is cheap, and has the same bits on every device."""
    return (0x5F400000 - (abs(variance).view(jnp.int32) >> 1)).view(FLOAT32)


def _new_scales(x: Array) -> jax.ShapeDtypeStruct | optax.MaskedNode:
    if jnp.size(x) < LEAST_SIZE or x.dtype not in _SCALES:
        return optax.MaskedNode()
    return jax.ShapeDtypeStruct(codes.shape_of_scales(x.shape), _SCALES[x.dtype])


class CompactState(NamedTuple):
    """Checkpoints hold these fields by name, so they are a stored format."""

    roundings: jax.Array  # counts the steps, to give each its own noise
    inner_state: optax.OptState  # with codes and scales in the field of each moment

    def expanded(self) -> optax.OptState:
        """Returns the state of the wrapped optimizer, with its moments as plain arrays."""
        return map_stored(expand, self.inner_state)

    def with_inner_state(self, inner_state: optax.OptState) -> "CompactState":
        """Returns this state, holding that one of the wrapped optimizer in its place."""
        scales = map_stored(scales_of, inner_state, self.inner_state)
        return self._holding(inner_state, scales)

    def _holding(self, inner_state: optax.OptState, scales: optax.OptState) -> "CompactState":
        (step,) = jax.tree.leaves(self.roundings)  # its holder may keep it in a box
        compact = functools.partial(compact_moments, step)
        return self._replace(inner_state=map_stored(compact, inner_state, scales))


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
        plain = sharded_like(params, inner.init(params))
        layout = CompactState(jnp.zeros((), jnp.uint32), map_known(layout_of, plain))
        # XLA would work out the scales of zeros while it compiles, and that takes minutes.
        is_true = jax.lax.optimization_barrier(True)
        hide = functools.partial(jax.tree.map, lambda x: jnp.where(is_true, x, jnp.ones_like(x)))
        return layout.with_inner_state(map_known(hide, plain))

    def init(params: optax.Params) -> CompactState:
        state = make(params)
        if nodes_of(LossScalingState, state):
            raise ValueError(
                "with_compact_state encloses with_loss_scaling, so a skipped step would round the "
                "moments again. Write with_loss_scaling(with_compact_state(tx))."
            )
        found = [each.scales for each in nodes_of(Moment, state)]
        if jax.tree.leaves(params) and not jax.tree.leaves(found):
            jax_internals.warn(
                "with_compact_state found nothing to compact, so it saves no memory. It stores the "
                "moments of the Adam family, Lion, Muon, momentum and RMSProp, for arrays of "
                f"{LEAST_SIZE:,} elements or more. Leave it out for this optimizer."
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
        scales = map_stored(scales_of, new, state.inner_state)
        if again:
            held = map_stored(after, state.inner_state, scales)
            result, new = again(map_stored(expand, held))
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
