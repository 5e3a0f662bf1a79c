"""The device that a program is being traced for, and what it can do."""

import re
from typing import NamedTuple

import jax
from jax.core import ShapedArray

_CAPABILITIES = {
    r"\b(K\d0|[MP]\d+0|V100|T4)|GTX|RTX 20|Quadro|TITAN": 7,
    r"\bA\d|RTX 30[5-9]0|Orin": 8,
    r"\bG?H\d\d": 9,
    r"\bG?B\d00": 10,
    r"RTX (50[5-9]0|PRO)|GB10": 12,
}


class Device(NamedTuple):
    platform: str  # "cuda", "rocm", "tpu", "cpu", or that of another back end
    kind: str = ""

    @property
    def compute_capability(self) -> float:
        """An NVIDIA GPU's compute capability, guessed from its name if it is not attached."""
        present = jax.local_devices()[0]
        if present.device_kind == self.kind and hasattr(present, "compute_capability"):
            return float(present.compute_capability)
        known = (n for names, n in _CAPABILITIES.items() if re.search(names, self.kind, re.I))
        return next(known, 8.9)


def device_for(aval: ShapedArray) -> Device:
    """The device of the mesh that a value is on, or else the default device."""
    device = aval.sharding.mesh.abstract_device
    return _described(device) if device else default_device()


def default_device() -> Device:
    return _described(jax.local_devices()[0])


def _described(device: jax.Device | jax.sharding.AbstractDevice) -> Device:
    kind = device.device_kind
    return Device(_gpu_platform(kind) if device.platform == "gpu" else device.platform, kind)


def _gpu_platform(kind: str) -> str:
    """Returns a GPU's platform, such as "cuda", guessed from its name if it is not attached."""
    present = jax.local_devices()[0]
    if present.platform != "gpu" or present.device_kind != kind:
        return "rocm" if re.search("AMD|Instinct|Radeon|gfx", kind) else "cuda"
    found = re.search("cuda|rocm", present.client.platform_version, re.I)
    return found[0].lower() if found else "gpu"
