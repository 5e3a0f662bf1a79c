"""Tracks which dimensions of an array index tokens, and which equations do not mix tokens.

After slices, reshapes and transposes, an output layer's tokens may lie in several dimensions of an
array. `Tokens` records the layout changes ("moves") that restore one row for each token.
`parallel_axes` gives the dimensions along which a primitive treats every index independently, and
`on_one_token` runs a primitive on a single token.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.ir import equations, kinds
from mpjax._src.ir.constants import Constants, Ramp
from mpjax._src.rewrite.editor import Declined
from mpjax._src.util.dtypes import FLOAT32, HALF, DType

# Primitives that only copy, name or shard a value. The per-token function leaves them out.
IDENTITIES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
# Primitives that work along some dimensions, each with the parameter that names those dimensions.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split"), "axis"),
    **{"concatenate": "dimension", "rev": "dimensions", "sort": "dimension", "top_k": "axis"},
}
_DROPPING = {**dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), "axes"), "squeeze": "dimensions"}
_SCATTERS: dict[str, Any] = {"scatter": lax.scatter, "scatter-add": lax.scatter_add}
_FOR_ONE_TOKEN = {"slice_sizes": 1, "start_indices": 0, "limit_indices": 1, "strides": 1}
_MAX_PICKED = 4


class Reshape(NamedTuple):
    old: tuple[int, ...]
    new: tuple[int, ...]

    def apply(self, x: Array) -> Array:
        return x.reshape(*self.new, *x.shape[len(self.old) :])

    def inverse(self) -> "Reshape":
        return Reshape(self.new, self.old)


class Transpose(NamedTuple):
    order: tuple[int, ...]

    def apply(self, x: Array) -> Array:
        return x.transpose(*self.order, *range(len(self.order), x.ndim))

    def inverse(self) -> "Transpose":
        return Transpose(tuple(np.argsort(self.order).tolist()))


class Slice(NamedTuple):
    old: tuple[int, ...]
    ranges: tuple[range, ...]

    def apply(self, x: Array) -> Array:
        return x[tuple(slice(each.start, each.stop, each.step) for each in self.ranges)]

    def inverse(self) -> "Pad":
        return Pad(self)


class Pad(NamedTuple):
    """The inverse of a slice. A dropped token copies a neighbour, as zeros could give NaNs."""

    sliced: Slice

    def apply(self, x: Array) -> Array:
        for axis, (size, kept) in enumerate(zip(*self.sliced, strict=True)):
            if kept.step > 1:
                x = lax.slice_in_dim(x.repeat(kept.step, axis), 0, 1 - kept.step, axis=axis)
            ends = [(0, kept.start), (-1, size - 1 - kept[-1])]
            before, after = (
                [lax.index_in_dim(x, n, axis).repeat(k, axis)] if k else [] for n, k in ends
            )
            x = jnp.concatenate([*before, x, *after], axis)
        return x

    def inverse(self) -> Slice:
        return self.sliced


# A layout change. It acts on the leading dimensions of an array.
Move: TypeAlias = Reshape | Transpose | Slice | Pad


class Tokens(NamedTuple):
    """Which dimensions of an array index the output layer's tokens, and in what order.

    The tokens lie in `dimensions`, whose sizes are `shape`. Moving those dimensions to the front
    and applying `moves` gives an array with one row for each token of the output layer.
    """

    # One entry for each size in `shape`. It is `None` if the array lacks that dimension, as an
    # array that is broadcast over the tokens does.
    dimensions: tuple[int | None, ...]
    shape: tuple[int, ...]
    moves: tuple[Move, ...]

    @property
    def present(self) -> list[int]:
        """The token dimensions that the array really has: `dimensions` without the `None`s."""
        return [n for n in self.dimensions if n is not None]

    @property
    def drops_some(self) -> bool:
        """Whether a slice has left out some tokens of the output layer."""
        return any(isinstance(move, Pad) for move in self.moves)

    def width(self, shape: Sequence[int]) -> int:
        """How many elements an array of this shape has for each token."""
        return math.prod(self.token_shape(shape))

    def token_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one token's part of an array: 1 in each dimension that holds tokens."""
        return tuple(1 if n in self.dimensions else size for n, size in enumerate(shape))

    def in_rows(self, x: Array, rows: tuple[int, int]) -> Array:
        """Lays an array out as (*rows, *others), with each token of the output layer in order."""
        x = jnp.moveaxis(x, self.present, range(len(self.present)))
        x = lax.expand_dims(x, [n for n, each in enumerate(self.dimensions) if each is None])
        x = jnp.broadcast_to(x, (*self.shape, *x.shape[len(self.shape) :]))
        for move in self._moves_to(rows):
            x = move.apply(x)
        return x

    def from_rows(self, x: Array) -> Array:
        """The inverse of `in_rows`."""
        for move in reversed(self._moves_to(x.shape[:2])):
            x = move.inverse().apply(x)
        return jnp.moveaxis(x, range(len(self.present)), self.present)

    def _moves_to(self, rows: tuple[int, ...]) -> list[Move]:
        *moves, flatten = self.moves
        assert isinstance(flatten, Reshape)
        return [*moves, flatten._replace(new=rows)]

    def is_like(self, other: "Tokens") -> bool:
        """Whether two arrays have each token at the same index."""
        is_partial = None in self.dimensions or None in other.dimensions
        if self == other or is_partial or sorted(self.present) != sorted(other.present):
            return self == other
        return np.array_equal(self._places(), other._places())

    def _places(self) -> np.ndarray:
        """For each token of the layer, its index in this array plus one, or 0 if dropped."""
        order = np.argsort(np.argsort(self.present))
        places: Any = np.arange(math.prod(self.shape)) + 1
        places = places.reshape([self.shape[n] for n in np.argsort(self.present)]).transpose(order)
        for move in self.moves:
            if isinstance(move, Pad):
                padded = np.zeros(move.sliced.old, int)
                padded[np.ix_(*move.sliced.ranges)] = places
                places = padded
            else:
                places = move.apply(places)
        return places

    def before(self, move: Move, shape: Sequence[int], dimensions: Sequence[int]) -> "Tokens":
        """Returns the `Tokens` of another array, which `move` turns into this one.

        The other array has its tokens in `dimensions`, whose sizes are `shape`. Dimensions of size
        1 are left out of the result.
        """
        long = [n for n, size in enumerate(shape) if size != 1]
        sizes = tuple(shape[n] for n in long)
        moves = *([Reshape(sizes, tuple(shape))] if len(long) < len(shape) else []), move
        return Tokens(tuple(dimensions[n] for n in long), sizes, (*moves, *self.moves))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Tokens | None":
        """The `Tokens` after a reshape, or `None` if it merges a token axis with another axis."""
        runs: list[tuple[bool, int]] = []
        for n, size in ((n, size) for n, size in enumerate(old) if size != 1):
            is_token = n in self.dimensions
            before = runs.pop()[1] if runs and runs[-1][0] == is_token else 1
            runs.append((is_token, before * size))
        dimensions = []
        for n, size in ((n, size) for n, size in enumerate(new) if size != 1):
            is_token, left = runs.pop(0)
            if left % size:
                return None
            dimensions += [n] if is_token else []
            runs[:0] = [(is_token, left // size)] if left != size else []
        order = Transpose(tuple(np.argsort(self.present).tolist()))
        ordered = tuple(self.shape[n] for n in order.order)
        shape = tuple(new[n] for n in dimensions)
        moves = Reshape(shape, ordered), order.inverse(), *self.moves
        return Tokens(tuple(dimensions), shape, moves)


def all_tokens(shape: Sequence[int], dimensions: Sequence[int]) -> Tokens:
    """The `Tokens` of an array that holds every token, in order, in these dimensions."""
    sizes = tuple(shape[n] for n in dimensions)
    count = math.prod(sizes)
    return Tokens((0,), (count,), ()).before(Reshape(sizes, (count,)), sizes, dimensions)


class Parallel(NamedTuple):
    """The dimensions along which an equation treats every index independently."""

    results: set[int]  # these dimensions in the results, all of which have the same ones
    operands: list[dict[int, int]]  # for each operand, a map from its dimensions to the results'


def parallel_axes(eqn: JaxprEqn, constants: Constants) -> Parallel:
    """The parallel dimensions of an equation. It raises `Declined` for an unknown primitive.

    The caller must handle reshapes and slices, which can also reorder or drop tokens.
    """
    name, params = eqn.primitive.name, eqn.params
    unknown = Declined(f"{kinds.name_of(eqn)} needs all the logits at once")
    if not eqn.outvars or eqn.effects or not all(map(equations.is_array, eqn.invars)):
        raise unknown
    shapes, out = list(map(equations.shape, eqn.invars)), equations.shape(eqn.outvars[0])
    every = set(range(len(out)))

    def aligned(dimensions: set[int]) -> Parallel:
        own = ({n: n for n in dimensions if shape[n : n + 1] == (out[n],)} for shape in shapes)
        return Parallel(dimensions, list(own))

    def placed(*places: dict[int, int]) -> Parallel:
        return Parallel(every, list(places))

    if name == "iota":
        return aligned(every - {params["dimension"]})
    if kinds.is_a(eqn, kinds.Kind.ELEMENTWISE) or name in (*IDENTITIES, "stop_gradient"):
        return aligned(every)
    if name in _ALONG:
        along = params.get(_ALONG[name], len(out) - 1)
        return aligned(every - set(along if isinstance(along, tuple) else [along]))
    if name in _DROPPING:
        kept = [n for n in range(len(shapes[0])) if n not in params[_DROPPING[name]]]
        return placed({n: place for place, n in enumerate(kept)})
    if name == "broadcast_in_dim" and len(shapes) == 1:
        pairs = enumerate(params["broadcast_dimensions"])
        return placed({n: int(place) for n, place in pairs if shapes[0][n] == out[place]})
    if name == "transpose":
        return placed({int(n): place for place, n in enumerate(params["permutation"])})
    if name == "slice":
        return placed({n: n for n in every})
    if name == "pad":
        return aligned({n for n in every if not any(params["padding_config"][n])})
    if name in ("dynamic_slice", "dynamic_update_slice"):
        part = out if name == "dynamic_slice" else shapes[1]
        return aligned({n for n in every if part[n] == shapes[0][n]})
    if name == "dot_general":
        return placed(*equations.result_axes(params["dimension_numbers"], *map(len, shapes)))
    if name == "gather":
        return _gather_axes(eqn, constants)
    if name == "scatter-add" or (name == "scatter" and params["update_jaxpr"] is None):
        return _scatter_axes(eqn)
    raise unknown


def _gather_axes(eqn: JaxprEqn, constants: Constants) -> Parallel:
    """The parallel dimensions of a gather: its batch dimensions, and those that it takes whole."""
    numbers, shape = eqn.params["dimension_numbers"], equations.shape(eqn.invars[0])
    batch = [n for n in range(equations.rank(eqn.outvars[0])) if n not in numbers.offset_dims]
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    offsets = zip((n for n in range(len(shape)) if n not in gone), numbers.offset_dims, strict=True)
    is_whole = [a == b for a, b in zip(shape, eqn.params["slice_sizes"], strict=True)]
    own = {n: place for n, place in offsets if is_whole[n] and n not in numbers.start_index_map}
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    own |= {n: batch[index] for n, index in (*paired, *_arange_axes(eqn, constants))}
    return Parallel({*batch, *own.values()}, [own, dict(enumerate(batch))])


def _arange_axes(gather: JaxprEqn, constants: Constants) -> list[tuple[int, int]]:
    """The dimensions that a gather indexes by an `arange`, as in `logits[arange(n), labels]`.

    Returns pairs of such a dimension and the dimension of the indices that the `arange` runs along.
    """
    numbers = gather.params["dimension_numbers"]
    shape, indices = map(equations.shape, gather.invars)
    joined, parts = constants.producer(gather.invars[1]), [gather.invars[1]]
    if joined and joined.primitive.name == "concatenate":
        parts = joined.invars if joined.params["dimension"] == len(indices) - 1 else []
    if len(parts) != len(numbers.start_index_map):
        return []
    return [
        (n, index)
        for n, part in zip(numbers.start_index_map, parts, strict=True)
        for index, size in enumerate(indices[:-1])
        if n in numbers.collapsed_slice_dims and size == shape[n]
        if isinstance(fact := constants.fact(part), Ramp) and fact == Ramp(0, ((index, 1),))
    ]


def _scatter_axes(eqn: JaxprEqn) -> Parallel:
    """The parallel dimensions of a scatter: its batch dimensions, and those it writes whole."""
    numbers, (shape, _, updates) = eqn.params["dimension_numbers"], map(equations.shape, eqn.invars)
    batch = [n for n in range(len(updates)) if n not in numbers.update_window_dims]
    gone = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows = zip(
        numbers.update_window_dims, (n for n in range(len(shape)) if n not in gone), strict=True
    )
    indexed = numbers.scatter_dims_to_operand_dims
    own = {n: place for n, place in windows if updates[n] == shape[place] and place not in indexed}
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    own |= {batch[n]: place for n, place in paired.items()}
    return Parallel(set(own.values()), [{n: n for n in own.values()}, paired, own])


def chunk_dtype(dtype: DType) -> DType:
    """The dtype that a value has inside a chunk, where nothing is rounded to half."""
    return FLOAT32 if dtype in HALF else dtype


def on_one_token(
    eqn: JaxprEqn, tokens: Sequence[int], shape: tuple[int, ...], *operands: Array
) -> list[Array]:
    """Runs an equation on one token's part of its operands.

    `tokens` are the token dimensions of the first operand, and `shape` is the shape of one token's
    result.
    """
    name, params = eqn.primitive.name, dict[str, Any](eqn.params)
    if name in IDENTITIES:
        return [operands[0]]
    params |= dict.fromkeys({"sharding", "out_sharding"}.intersection(params))
    for key in {"dtype", "new_dtype", "out_dtype", "preferred_element_type"}.intersection(params):
        params[key] = params[key] and chunk_dtype(params[key])
    params |= dict.fromkeys({"shape", "new_sizes"}.intersection(params), shape)
    for key, one in _FOR_ONE_TOKEN.items():
        if params.get(key) is not None:
            params[key] = tuple(one if n in tokens else x for n, x in enumerate(params[key]))
    if name == "gather":
        return [_gather(params, tokens, *operands)]
    if name in _SCATTERS:
        return [_SCATTERS[name](*operands, params["dimension_numbers"], mode=params["mode"])]
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def _gather(params: dict[str, Any], tokens: Sequence[int], x: Array, indices: Array) -> Array:
    """Runs a gather for one token. If it picks few elements, it uses a mask and a sum instead.

    The derivative of a real gather would write an array as large as the logits. And if the
    vocabulary is sharded, XLA may all-gather the logits for a real gather.
    """
    is_counted = [n in tokens for n in params["dimension_numbers"].start_index_map]
    indices = jnp.where(jnp.array(is_counted, bool), 0, indices) if any(is_counted) else indices
    positions = jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)
    picked = lax.gather_p.bind(positions, indices, **params | {"fill_value": -1})
    if picked.size > _MAX_PICKED or not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.gather_p.bind(x, indices, **params)
    trailing = range(-x.ndim, 0)
    matches = lax.expand_dims(picked, trailing) == lax.broadcast(positions, (1,) * picked.ndim)
    found = jnp.where(matches, lax.broadcast(x, (1,) * picked.ndim), 0).sum(trailing)
    # An index out of range gets the gather's fill. A NaN constant here would trip `debug_nans`.
    return found + lax.gather_p.bind(jnp.zeros(x.shape, x.dtype), indices, **params)
