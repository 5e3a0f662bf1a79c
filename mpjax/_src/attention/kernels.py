"""Choosing the attention kernel of a device, and running it there.

One call of a kernel is enough, unless a mask covers some rows whole. Such a row attends to keys
that the kernel would skip. Mostly it gives the mean of the values. The others take another call
without the window, but only in a step that has them, and in the backward pass only if the loss
reads them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from mpjax._src.attention import cudnn, signature, splash, unfused
from mpjax._src.attention.signature import Attention, Inputs, Scores, for_each_query
from mpjax._src.compat import jax_cudnn
from mpjax._src.compat.jax_rules import Devices
from mpjax._src.ir.define import to
from mpjax._src.util import devices
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT32

# A CPU stands in for whichever of these would fuse.
_EMULATED = {
    "Ampere GPUs": Device("cuda", "A100"),
    "Hopper GPUs": Device("cuda", "H100"),
    "Blackwell GPUs": Device("cuda", "B200"),
    "TPUs": Device("tpu"),
}
# The last dimensions of each kind of array, after those of the batch.
QUERY, KEY = "queries heads group size", "keys heads size"
ROWS, MASK = "heads group queries", "heads group queries keys"


class Kernel(NamedTuple):
    """One call of a device's kernel. It leaves the special rows of a `KernelMask` undefined."""

    obstacle: Callable[..., str | None]
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]


KERNELS = {
    "cuda": Kernel(cudnn.obstacle, cudnn.forward, cudnn.backward),
    "tpu": Kernel(splash.obstacle, splash.forward, splash.backward),
}


def obstacle(device: Device, attention: Attention, inputs: Inputs) -> str | None:
    """Why the device's kernel cannot take inputs of these types, or `None` if it can."""
    if device.platform == "cpu":
        reasons = obstacles_elsewhere(attention, inputs)
        gpus, tpus = reasons["Hopper GPUs"], reasons["TPUs"]
        return gpus and tpus and f"no device would fuse it: on a GPU {gpus}, and on a TPU {tpus}"
    if device.platform not in KERNELS:
        return f"{device.platform} devices have no kernel for it"
    if device.platform == "cuda" and not jax_cudnn.version():
        return "cuDNN is not installed"
    return KERNELS[device.platform].obstacle(device, attention, inputs)


def obstacles_elsewhere(attention: Attention, inputs: Inputs) -> dict[str, str | None]:
    """The `obstacle` on each kind of device that has a kernel."""
    return {
        name: KERNELS[device.platform].obstacle(device, attention, inputs)
        for name, device in _EMULATED.items()
    }


class _Rerun(NamedTuple):
    """A second call of the kernel, without the window, whose results count for some rows."""

    rows: Array
    attention: Attention
    inputs: Inputs


def _reruns(attention: Attention, inputs: Inputs) -> Iterator[_Rerun]:
    """The further calls that the rows without a window and the rows without a key need."""
    unlimited, mask = dataclasses.replace(attention, window=signature.Window()), inputs.mask
    if (rows := mask.unwindowed) is not None:
        yield _Rerun(rows, unlimited, inputs._replace(mask=mask._replace(unwindowed=None)))
    if (rows := mask.empty) is not None and attention.when_empty is not Scores.REPLACED:
        lost = rows if attention.when_empty is Scores.LOST else None
        yield _Rerun(rows, unlimited, inputs._replace(mask=signature.KernelMask(lost=lost)))


def _first_run(inputs: Inputs) -> tuple[Inputs, Array | None]:
    """Zeroes the query in the rows whose scores are lost. Returns the inputs and those rows."""
    if inputs.mask.lost is None or inputs.mask.unwindowed is not None:
        return inputs, None
    lost = for_each_query(inputs.mask.lost)
    return inputs._replace(query=jnp.where(lost, 0, inputs.query)), lost


def run_forward(
    kernel: Kernel, attention: Attention, inputs: Inputs, training: bool
) -> list[Array]:
    """The result of attention, and a logsumexp that only `run_backward` can read, if `training`."""
    _, _, value, mask = inputs
    result, logsumexp = kernel.forward(attention, _first_run(inputs)[0], training)

    def again(rerun: _Rerun, result: Array) -> Array:
        more, _ = run_forward(kernel, rerun.attention, rerun.inputs, False)
        return jnp.where(for_each_query(rerun.rows), more, result)

    is_uniform = attention.when_empty is not Scores.SHIFTED
    # An empty row that attends uniformly needs no rerun: its result is the mean of the values.
    rest = inputs._replace(mask=mask._replace(empty=None)) if is_uniform else inputs
    for rerun in _reruns(attention, rest):
        result = lax.cond(rerun.rows.any(), functools.partial(again, rerun), lambda x: x, result)
    if mask.empty is not None and is_uniform:
        mean = to(value.mean(-3, FLOAT32, keepdims=True), value.dtype)
        result = jnp.where(for_each_query(mask.empty), mean[..., None, :], result)
    for rows in (mask.empty, mask.unwindowed):
        if rows is not None:
            logsumexp = jnp.where(rows[..., 0], signature.LEFT_OUT, logsumexp)
    return [result, logsumexp]


def run_backward(
    kernel: Kernel, attention: Attention, inputs: Inputs, bias_grad: bool, *outputs: Array
) -> list[Array]:
    """The gradients of the inputs. `outputs` are the result, its logsumexp and its cotangent."""
    (_, key, value, mask), cotangent = inputs, outputs[-1]
    if bias_grad and mask.dense is not None and math.prod(mask.dense.shape[:-4]) > 1:
        return unfused.backward(attention, inputs, bias_grad, *outputs)  # cuDNN may not have it
    first, lost = _first_run(inputs)
    gradients = kernel.backward(attention, first, bias_grad, *outputs)

    def with_lost_rows(rows: Array, key_gradient: Array) -> Array:
        """Of the gradients, only the keys' notices a query of zero. This run has keys of zero."""
        zeroed = inputs._replace(key=jnp.zeros_like(key), mask=mask._replace(lost=None))
        saved = run_forward(kernel, attention, zeroed, True)
        own = jnp.where(rows, cotangent, 0)
        return key_gradient + kernel.backward(attention, zeroed, False, *saved, own)[1]

    def again(rerun: _Rerun, gradients: list[Array]) -> list[Array]:
        saved = run_forward(kernel, rerun.attention, rerun.inputs, True)
        own = jnp.where(for_each_query(rerun.rows), cotangent, 0)
        more = run_backward(kernel, rerun.attention, rerun.inputs, bias_grad, *saved, own)
        return [total + part for total, part in zip(gradients, more, strict=True)]

    def are_read(rows: Array) -> Array:
        return (rows & (cotangent != 0)).any()

    if lost is not None:
        add = functools.partial(with_lost_rows, lost)
        gradients[1] = lax.cond(are_read(lost), add, lambda x: x, gradients[1])
    for rerun in _reruns(attention, inputs):
        is_needed = are_read(for_each_query(rerun.rows))
        gradients = lax.cond(is_needed, functools.partial(again, rerun), lambda x: x, gradients)
    if mask.empty is not None and attention.when_empty is Scores.REPLACED:
        total = jnp.where(for_each_query(mask.empty), cotangent, 0).sum((-4, -2), FLOAT32)
        share = total[..., None, :, :] / value.shape[-3]
        gradients[2] = to(to(gradients[2], FLOAT32) + share, value.dtype)
    return gradients


def partitioned(
    fn: Callable[..., list[Array]], devices: Devices, operands: Sequence[Array], *kinds: list[str]
) -> list[Array]:
    """Runs `fn(*operands)` on each device's own examples and heads. XLA would gather the operands.

    `kinds` name the dimensions of the operands, and then of the results, where a `MASK` is a bias's
    gradient. It is a `shard_map`. With `custom_partitioning` XLA would say how the query is
    sharded, but a TPU's compiler does not take it, and a GPU's fails where one mesh axis covers
    both heads and groups.
    """
    if devices.size == 1 or (mesh := devices.mesh) is None:
        return fn(*operands)
    batch = [f"batch{n}" for n in range(operands[0].ndim - 4)]
    split = _mesh_axes(batch, operands[0].shape, mesh, devices.first_spec)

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


def _mesh_axes(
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
