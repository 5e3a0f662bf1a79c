"""Running a kernel on each device's own examples and heads. XLA would gather its operands.

It is a `shard_map`. With `custom_partitioning` XLA would say how the query is sharded, but a TPU's
compiler does not take it, and a GPU's fails where one mesh axis covers both heads and groups.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from mpjax._dtypes import FLOAT32
from mpjax._engine import devices

# The last dimensions of each kind of array, after those of the batch.
QUERY, KEY = "queries heads group size", "keys heads size"
ROWS, MASK = "heads group queries", "heads group queries keys"


def over_the_mesh(
    fn: Callable[..., list[Array]],
    operands: Sequence[Array],
    kinds: Sequence[Sequence[str]],
    mesh: AbstractMesh,
    query_spec: PartitionSpec,
) -> list[Array]:
    """`fn(*operands)`. `kinds` are theirs and the results'; a `MASK` result is a gradient."""
    batch = [f"batch{n}" for n in range(operands[0].ndim - 4)]
    split = _split(batch, operands[0].shape, mesh, query_spec)

    def axes_of(kind: str, place: int) -> list[tuple[str, ...] | None]:
        names = [*batch, *kind.split()]
        sizes = operands[place].shape if kind == MASK else [0] * len(names)
        return [None if n == 1 else split.get(name) for name, n in zip(names, sizes, strict=True)]

    def on_one_device(*arrays: Array) -> list[Array]:
        results = fn(*arrays)
        if kinds[1][-1] == MASK:
            own = jax.tree.leaves(axes_of(MASK, len(results) - 1))
            shared = tuple(axis for axis in jax.tree.leaves(split) if axis not in own)
            total = jax.lax.psum(results[-1].astype(FLOAT32), shared)
            results[-1] = total.astype(results[-1].dtype)
        return results

    inputs, outputs = ([jax.P(*axes_of(kind, n)) for n, kind in enumerate(side)] for side in kinds)
    return jax.shard_map(
        on_one_device,
        mesh=mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto)),
        in_specs=tuple(inputs),
        out_specs=outputs,
        check_vma=False,
    )(*operands)


def _split(
    batch: list[str], shape: Sequence[int], mesh: AbstractMesh, query_spec: PartitionSpec
) -> dict[str, tuple[str, ...]]:
    """The mesh axes that divide each dimension. Only the explicit ones are known for sure."""
    names, split = [*batch, *QUERY.split()], dict[str, tuple[str, ...]]()
    sizes = dict(zip(names, shape, strict=True))
    specified = zip(names, query_spec, strict=False)
    explicit = {axis: name for name, axes in specified for axis in jax.tree.leaves(axes)}
    for axis in (*explicit, *(axis for axis in mesh.axis_names if axis in mesh.auto_axes)):
        # The model's own examples come before those that `vmap` has added.
        order = [*batch[::-1], "heads"]
        if axis in explicit:
            order = [name for name in order if name == explicit[axis]] + order
        elif devices.is_model_axis(axis):
            order = ["heads", *order]
        for name in [name for name in order if sizes[name] % mesh.shape[axis] == 0][:1]:
            split[name] = (*split.get(name, ()), axis)
            sizes[name] //= mesh.shape[axis]
    return split
