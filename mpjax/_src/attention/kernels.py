"""Choosing the attention kernel of a device, and running it there.

A call branches at run time to the fastest mode of the kernel that its mask fits. That call is
enough, unless a mask covers some rows whole. Such a row attends to keys that the kernel would skip.
Mostly it gives the mean of the values. The others take another call without the mask, but only in a
step that has them, and in the backward pass only if the loss reads them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.attention import cudnn, splash, unfused
from mpjax._src.attention.signature import (
    LEFT_OUT,
    Attention,
    Inputs,
    KernelMask,
    Scores,
    Window,
    for_each_query,
)
from mpjax._src.compat import jax_cudnn
from mpjax._src.ir.define import to
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT32

# A CPU stands in for whichever of these would fuse.
_EMULATED = {
    "Ampere GPUs": Device("cuda", "A100"),
    "Hopper GPUs": Device("cuda", "H100"),
    "Blackwell GPUs": Device("cuda", "B200"),
    "TPUs": Device("tpu"),
}


class Kernel(NamedTuple):
    """One call of a device's kernel. It ignores `lost`, and leaves `empty` rows undefined."""

    obstacle: Callable[..., str | None]
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]
    takes_lengths: bool = False


KERNELS = {
    "cuda": Kernel(cudnn.obstacle, cudnn.forward, cudnn.backward, takes_lengths=True),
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


def _with_lengths_if_they_fit(
    run: Callable[[Inputs], list[Array]], inputs: Inputs, may_use_them: bool
) -> list[Array]:
    """Returns `run(inputs)`, with either the lengths or the rest of the mask."""
    lengths, general = inputs.mask.lengths, inputs._replace(mask=inputs.mask._replace(lengths=None))
    if lengths is None or not may_use_them:
        return run(general)
    compact = inputs._replace(mask=KernelMask(lengths=lengths))
    return lax.cond((lengths == 0).any(), lambda: run(general), lambda: run(compact))


def _unmasked(attention: Attention, inputs: Inputs) -> tuple[Attention, Inputs]:
    """The call that gives the right results for the rows that keep no key."""
    lost = inputs.mask.empty if attention.when_empty is Scores.LOST else None
    unlimited = dataclasses.replace(attention, window=Window())
    return unlimited, inputs._replace(mask=KernelMask(lost=lost))


def _without_lost_scores(inputs: Inputs) -> Inputs:
    if inputs.mask.lost is None:
        return inputs
    return inputs._replace(query=jnp.where(for_each_query(inputs.mask.lost), 0, inputs.query))


def run_forward(
    kernel: Kernel, attention: Attention, inputs: Inputs, training: bool
) -> list[Array]:
    """The result of attention, and a logsumexp that only `run_backward` can read, if `training`."""

    def run(inputs: Inputs) -> list[Array]:
        result, logsumexp = kernel.forward(attention, _without_lost_scores(inputs), training)
        if (rows := inputs.mask.empty) is None:
            return [result, logsumexp]

        def again(result: Array) -> Array:
            more, _ = run_forward(kernel, *_unmasked(attention, inputs), False)
            return jnp.where(for_each_query(rows), more, result)

        if attention.when_empty is Scores.SHIFTED:
            return [lax.cond(rows.any(), again, lambda x: x, result), logsumexp]
        mean = to(inputs.value.mean(-3, FLOAT32, keepdims=True), result.dtype)
        return [jnp.where(for_each_query(rows), mean[..., None, :], result), logsumexp]

    return _with_lengths_if_they_fit(run, inputs, kernel.takes_lengths)


def run_backward(
    kernel: Kernel, attention: Attention, inputs: Inputs, bias_grad: bool, *outputs: Array
) -> list[Array]:
    """The gradients of the inputs. `outputs` are the result, its logsumexp and its cotangent."""
    result, logsumexp, cotangent = outputs
    if bias_grad and not cudnn.has_gradient_for(inputs.mask):
        return unfused.backward(attention, inputs, bias_grad, *outputs)

    def are_read(rows: Array) -> Array:
        return (for_each_query(rows) & (cotangent != 0)).any()

    def of_rows(rows: Array, attention: Attention, inputs: Inputs) -> list[Array]:
        """The gradients that flow from some rows of another call."""
        saved = run_forward(kernel, attention, inputs, True)
        own = jnp.where(for_each_query(rows), cotangent, 0)
        return run_backward(kernel, attention, inputs, False, *saved, own)

    def run(inputs: Inputs) -> list[Array]:
        (_, key, value, mask), totals = inputs, logsumexp
        first = _without_lost_scores(inputs)
        if (rows := mask.unwindowed) is not None:  # if the loss ignores them, the window will do
            matter = are_read(rows)
            first = first._replace(mask=mask._replace(unwindowed=rows & matter))
            totals = jnp.where(rows[..., 0] & ~matter, LEFT_OUT, totals)
        if mask.empty is not None:
            totals = jnp.where(mask.empty[..., 0], LEFT_OUT, totals)
        gradients = kernel.backward(attention, first, bias_grad, result, totals, cotangent)
        if (lost := mask.lost) is not None:
            # Of the gradients, only the keys' notices a query of zero. This run has keys of zero.
            zeroed = inputs._replace(key=jnp.zeros_like(key), mask=mask._replace(lost=None))
            gradients[1] = lax.cond(
                are_read(lost),
                lambda total: total + of_rows(lost, attention, zeroed)[1],
                lambda total: total,
                gradients[1],
            )
        if (empty := mask.empty) is None:
            return gradients
        if attention.when_empty is Scores.REPLACED:
            total = jnp.where(for_each_query(empty), cotangent, 0).sum((-4, -2), FLOAT32)
            share = total[..., None, :, :] / value.shape[-3]
            gradients[2] = to(to(gradients[2], FLOAT32) + share, value.dtype)
            return gradients

        def again(gradients: list[Array]) -> list[Array]:
            return list(map(jnp.add, gradients, of_rows(empty, *_unmasked(attention, inputs))))

        return lax.cond(are_read(empty), again, lambda x: x, gradients)

    return _with_lengths_if_they_fit(run, inputs, kernel.takes_lengths and not bias_grad)
