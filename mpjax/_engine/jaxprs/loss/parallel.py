"""The dimensions along which an equation treats each index by itself, and how to run it on one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._dtypes import FLOAT32, HALF, DType
from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.attention.masks import Masks, Ramp
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.half_matmul import result_axes

# They place or name a value, which means nothing for one token of it.
IDENTITIES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
# With the parameter that names the dimensions which they work along.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split"), "axis"),
    **{"concatenate": "dimension", "rev": "dimensions", "sort": "dimension", "top_k": "axis"},
}
_DROPPING = {**dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), "axes"), "squeeze": "dimensions"}
_SCATTERS: dict[str, Any] = {"scatter": lax.scatter, "scatter-add": lax.scatter_add}
_MOST_PICKED = 4


class Parallel(NamedTuple):
    results: set[int]  # the dimensions, which are the same in each result
    operands: list[dict[int, int]]  # for each, from its dimensions to those


def of(eqn: JaxprEqn, known: Masks) -> Parallel | None:
    """`None` for a primitive that is not known. A reshape and a slice may move tokens as well."""
    name, params = eqn.primitive.name, eqn.params
    if not eqn.outvars or eqn.effects or not all(map(equations.is_array, eqn.invars)):
        return None
    shapes, out = list(map(equations.shape, eqn.invars)), equations.shape(eqn.outvars[0])
    every = set(range(len(out)))

    def aligned(dimensions: set[int]) -> Parallel:
        own = ({n: n for n in dimensions if shape[n : n + 1] == (out[n],)} for shape in shapes)
        return Parallel(dimensions, list(own))

    def placed(*places: dict[int, int]) -> Parallel:
        return Parallel(every, list(places))

    if name == "iota":
        return aligned(every - {params["dimension"]})
    if kinds.is_a(eqn, Kind.ELEMENTWISE) or name in (*IDENTITIES, "stop_gradient"):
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
        return placed(*result_axes(params["dimension_numbers"], *map(len, shapes)))
    if name == "gather":
        return _of_gather(eqn, known)
    return _of_scatter(eqn) if name in _SCATTERS else None


def _of_gather(eqn: JaxprEqn, known: Masks) -> Parallel:
    numbers, shape = eqn.params["dimension_numbers"], equations.shape(eqn.invars[0])
    batch = [n for n in range(len(equations.shape(eqn.outvars[0]))) if n not in numbers.offset_dims]
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    offsets = zip((n for n in range(len(shape)) if n not in gone), numbers.offset_dims, strict=True)
    is_whole = [a == b for a, b in zip(shape, eqn.params["slice_sizes"], strict=True)]
    own = {n: place for n, place in offsets if is_whole[n] and n not in numbers.start_index_map}
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    own |= {n: batch[index] for n, index in (*paired, *_counted(eqn, known))}
    return Parallel({*batch, *own.values()}, [own, dict(enumerate(batch))])


def _counted(gather: JaxprEqn, known: Masks) -> list[tuple[int, int]]:
    """As in `logits[arange(n), labels]`: a dimension, and that of the indices which counts it."""
    numbers, (shape, indices) = (
        gather.params["dimension_numbers"],
        map(equations.shape, gather.invars),
    )
    joined, parts = known.producer(gather.invars[1]), [gather.invars[1]]
    if joined and joined.primitive.name == "concatenate":
        parts = joined.invars if joined.params["dimension"] == len(indices) - 1 else []
    if len(parts) != len(numbers.start_index_map):
        return []
    return [
        (n, index)
        for n, part in zip(numbers.start_index_map, parts, strict=True)
        for index, size in enumerate(indices[:-1])
        if n in numbers.collapsed_slice_dims and size == shape[n]
        if isinstance(fact := known.fact(part), Ramp) and fact == Ramp(0, ((index, 1),))
    ]


def _of_scatter(eqn: JaxprEqn) -> Parallel | None:
    numbers, (shape, _, updates) = eqn.params["dimension_numbers"], map(equations.shape, eqn.invars)
    if eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return None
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


def widened(dtype: DType) -> DType:
    """Nothing is rounded to half inside a chunk."""
    return FLOAT32 if dtype in HALF else dtype


def on_one_token(
    eqn: JaxprEqn, tokens: Sequence[int], shape: tuple[int, ...], *operands: Array
) -> list[Array]:
    """`tokens` are the first operand's dimensions of tokens, and `shape` is the new result's."""
    name, params = eqn.primitive.name, dict[str, Any](eqn.params)
    if name in IDENTITIES:
        return [operands[0]]
    params |= dict.fromkeys({"sharding", "out_sharding"}.intersection(params))
    for key in {"dtype", "new_dtype", "out_dtype", "preferred_element_type"}.intersection(params):
        params[key] = params[key] and widened(params[key])
    params |= dict.fromkeys({"shape", "new_sizes"}.intersection(params), shape)
    for key, one in {
        "slice_sizes": 1,
        "start_indices": 0,
        "limit_indices": 1,
        "strides": 1,
    }.items():
        if params.get(key) is not None:
            params[key] = tuple(one if n in tokens else x for n, x in enumerate(params[key]))
    if name == "gather":
        return [_gather(params, tokens, *operands)]
    if name in _SCATTERS:
        return [_SCATTERS[name](*operands, params["dimension_numbers"], mode=params["mode"])]
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def _gather(params: dict[str, Any], tokens: Sequence[int], x: Array, indices: Array) -> Array:
    """A few elements are picked by comparing positions.

    The derivative of a gather would write an array as large as the logits, and a gather from a
    sharded vocabulary may be given all of it.
    """
    is_counted = [n in tokens for n in params["dimension_numbers"].start_index_map]
    indices = jnp.where(jnp.array(is_counted, bool), 0, indices) if any(is_counted) else indices
    positions = jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)
    picked = lax.gather_p.bind(positions, indices, **params | {"fill_value": -1})
    if picked.size > _MOST_PICKED or not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.gather_p.bind(x, indices, **params)
    matches = lax.expand_dims(picked, range(-x.ndim, 0)) == lax.expand_dims(
        positions, range(picked.ndim)
    )
    found = jnp.where(matches, lax.expand_dims(x, range(picked.ndim)), 0).sum(range(-x.ndim, 0))
    fill = params["fill_value"]
    return found if fill is None else jnp.where(picked < 0, jnp.asarray(fill, x.dtype), found)
