"""Running a kernel on each device's own examples and heads. XLA would gather its operands.

On GPUs, `custom_partitioning` asks XLA how it has sharded the query, so the names of mesh axes do
not matter. That needs all the arguments of the jitted function on one mesh, and the persistent
compilation cache needs `jax_remove_custom_partitioning_ptr_from_cache_key`. An axis that shards the
positions is moved to the examples or the heads for the length of the call.

Neither a TPU's compiler nor GSPMD can be asked. There, explicit axes are followed, and an automatic
axis divides the heads if its name matches `_MODEL_AXIS`, and otherwise the examples. After a wrong
guess XLA moves the data there and back, and the result is the same.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from mpjax._src.compat import jax_rules
from mpjax._src.compat.jax_rules import Devices
from mpjax._src.util.dtypes import FLOAT32

Names: TypeAlias = list[str]  # of an array's dimensions

# The last dimensions of each kind of array, after those of the batch.
QUERY, KEY, VALUE = "queries heads group size", "keys heads size", "keys heads features"
RESULT, ROWS, MASK = (
    "queries heads group features",
    "heads group queries",
    "heads group queries keys",
)
_MODEL_AXIS = re.compile(r"model|tensor|head|vocab|^(tp|mp|mdl)$", re.IGNORECASE)


def partitioned(
    fn: Callable[..., list[Array]],
    devices: Devices,
    operands: Sequence[Array],
    kinds: tuple[Sequence[str], Sequence[str]],
    *,
    may_ask: bool,
) -> list[Array]:
    """Returns `fn(*operands)`, with each device running it on its own part.

    Args:
      kinds: name the dimensions of the operands, of which the query is first, and of the results.
      may_ask: whether the compiler can be asked how it has sharded the query. A TPU's cannot.
    """
    if (mesh := devices.auto_mesh) is None:
        return fn(*operands)
    batch = [f"batch{n}" for n in range(operands[0].ndim - 4)]
    traced, types = jax.make_jaxpr(fn, return_shape=True)(*operands)
    query = dict(zip([*batch, *QUERY.split()], operands[0].shape, strict=True))

    def names(x: Any, kind: str) -> Names:
        pairs = zip([*batch, *kind.split()], x.shape, strict=True)
        return [f"one_{name}" if size == 1 else name for name, size in pairs]

    sides = [list(map(names, *pair)) for pair in zip((operands, types), kinds, strict=True)]

    def plan(used: dict[str, str | None]) -> tuple[Any, list[PartitionSpec], list[PartitionSpec]]:
        """The function for one device, and the specs of its operands and results."""
        split = _split(query, mesh, used)
        inputs, outputs = ([jax.P(*map(split.get, each)) for each in side] for side in sides)

        def on_one_device(*arrays: Array) -> list[Array]:
            results = fn(*arrays)
            for n, own in enumerate(sides[1]):  # the gradient of a shared operand is a sum
                if shared := tuple(x for name in split if name not in own for x in split[name]):
                    results[n] = lax.psum(results[n].astype(FLOAT32), shared).astype(types[n].dtype)
            return results

        return on_one_device, inputs, outputs

    automatic = [x for x in devices.mesh.auto_axes if mesh.shape[x] > 1] if devices.mesh else []
    if not (automatic and may_ask and jax_rules.uses_shardy()):
        specified = zip(query, devices.first_spec, strict=False)
        used: dict[str, str | None] = {
            axis: name for name, axes in specified for axis in jax.tree.leaves(axes)
        }
        used |= {axis: "heads" if _MODEL_AXIS.search(str(axis)) else None for axis in automatic}
        run, inputs, outputs = plan(used)
        options: Any = {"in_specs": tuple(inputs), "out_specs": outputs, "check_vma": False}
        return jax.shard_map(run, mesh=mesh, **options)(*operands)

    def partition(mesh: Mesh, given: Sequence[Any], _: object) -> tuple[Any, ...]:
        run, *specs = plan(_axes_in_use(given[0], list(query), mesh))
        inputs, outputs = ([jax.NamedSharding(mesh, x) for x in side] for side in specs)
        return mesh, jax_rules.without_shardings()(run), outputs, tuple(inputs)

    # Only the types of this function's results count, since `partition` replaces it.
    call = custom_partitioning(lambda *_: [lax.full(x.shape, 0, x.dtype) for x in types])
    rule = " -> ".join(", ".join(map(" ".join, side)) for side in sides)
    # JAX cannot decode a sharding in which one mesh axis covers two dimensions.
    call.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    # The program holds only the address of `partition`, so the compilation cache needs to be told
    # what it computes. Otherwise it could return the executable of another attention.
    with set_xla_metadata(mpjax_kernel=hashlib.sha256(str(traced).encode()).hexdigest()):
        return call(*operands)


def _axes_in_use(array: jax.ShapeDtypeStruct, names: Names, mesh: Mesh) -> dict[str, str | None]:
    """For each mesh axis that shards an array, the first dimension that it shards. Major first."""
    parts = array.sharding.devices_indices_map((mesh.size,) * array.ndim)  # its own may not divide
    steps = {}
    for n, axis in enumerate(mesh.axis_names):
        neighbour = np.roll(mesh.devices, -1, n).flat[0]
        if starts := [
            (-x.start, name) for x, name in zip(parts[neighbour], names, strict=True) if x.start
        ]:
            steps[axis] = starts[0]
    return {axis: steps[axis][1] for axis in sorted(steps, key=steps.__getitem__)}


def _split(
    query: dict[str, int], mesh: AbstractMesh, used: dict[str, str | None]
) -> dict[str, tuple[str, ...]]:
    """The mesh axes that divide each dimension: the one that they shard, if the kernel allows."""
    sizes, split = dict(query), dict[str, tuple[str, ...]]()
    # The model's own examples come before those that `vmap` has added.
    allowed = [*list(query)[:-4][::-1], "heads", "group"]
    for axis, preferred in used.items():
        order = sorted(allowed, key=lambda name: name != preferred)
        for name in [name for name in order if sizes[name] % mesh.shape[axis] == 0][:1]:
            if mesh.shape[axis] > 1:
                split[name] = (*split.get(name, ()), axis)
                sizes[name] //= mesh.shape[axis]
    return split
