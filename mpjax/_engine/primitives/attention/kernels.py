"""Which kernel a device has, and whether that can take an attention."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from mpjax._compat import jax_cudnn
from mpjax._engine.devices import Device
from mpjax._engine.primitives.attention import cudnn, splash
from mpjax._engine.primitives.attention.operands import Attention, KernelMask


class Kernel(NamedTuple):
    """One run, in which the three special kinds of rows give anything. `runs` sees to those."""

    obstacle: Callable[..., str | None]
    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]


KERNELS = {
    "cuda": Kernel(cudnn.obstacle, cudnn.forward, cudnn.backward),
    "tpu": Kernel(splash.obstacle, splash.forward, splash.backward),
}
# A CPU stands in for whichever of these would fuse.
_STOOD_FOR = {
    "Ampere GPUs": Device("cuda", "A100"),
    "Hopper GPUs": Device("cuda", "H100"),
    "Blackwell GPUs": Device("cuda", "B200"),
    "TPUs": Device("tpu"),
}


def obstacle(device: Device, attention: Attention, *inputs: Array | KernelMask) -> str | None:
    """Why the device's kernel cannot take a query, key, value and mask of these types."""
    if device.platform == "cpu":
        reasons = obstacles_elsewhere(attention, *inputs)
        gpus, tpus = reasons["Hopper GPUs"], reasons["TPUs"]
        return gpus and tpus and f"no device would fuse it: on a GPU {gpus}, and on a TPU {tpus}"
    if device.platform not in KERNELS:
        return f"{device.platform} devices have no kernel for it"
    if device.platform == "cuda" and not jax_cudnn.version():
        return "cuDNN is not installed"
    return KERNELS[device.platform].obstacle(device, attention, *inputs)


def obstacles_elsewhere(attention: Attention, *inputs: Array | KernelMask) -> dict[str, str | None]:
    """For each kind of device that has a kernel."""
    return {
        name: KERNELS[device.platform].obstacle(device, attention, *inputs)
        for name, device in _STOOD_FOR.items()
    }
