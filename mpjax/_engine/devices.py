"""The device that a program is being traced for, and what it can do."""

import re
from typing import NamedTuple

import jax
from jax.core import ShapedArray

_BEFORE_AMPERE = re.compile(r"\b(K\d0|[MP]\d+0|V100|T4)|GTX|RTX 20|Quadro|TITAN", re.IGNORECASE)
_AMPERE = re.compile(r"\bA\d|RTX 30[5-9]0|Orin")


class Device(NamedTuple):
    platform: str  # "cuda", "rocm", "tpu" or "cpu"
    kind: str = ""

    @property
    def compute_capability(self) -> float:
        """Only the name tells of a GPU that is being compiled for and is not there."""
        present = jax.local_devices()[0]
        if present.device_kind == self.kind and hasattr(present, "compute_capability"):
            return float(present.compute_capability)
        return 7 if _BEFORE_AMPERE.search(self.kind) else 8 if _AMPERE.search(self.kind) else 8.9

    @property
    def has_float8_units(self) -> bool:
        """For the formats that we use, of which most AMD GPUs have only variants."""
        if self.platform == "tpu":
            return not re.match("TPU v[2-6]", self.kind)
        return self.platform == "cuda" and self.compute_capability >= 8.9


def of(aval: ShapedArray) -> Device:
    """That of the mesh that the value is on, if it is on one, or else the default one."""
    device = aval.sharding.mesh.abstract_device
    return _described(device) if device else default_device()


def default_device() -> Device:
    return _described(jax.local_devices()[0])


def _described(device: jax.Device | jax.sharding.AbstractDevice) -> Device:
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if re.search("NVIDIA|Tesla|Quadro", device.device_kind) else "rocm"
    return Device(platform, device.device_kind)
