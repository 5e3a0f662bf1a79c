"""The formats below half. Each is a file here with a `FORMAT`, and is in `_policy.FORMATS`."""

import importlib

from mpjax._engine.primitives.formats.format import Format
from mpjax._policy import PolicyWithOptions


def of(policy: PolicyWithOptions) -> Format | None:
    if policy.format is None:
        return None
    return importlib.import_module(f"{__name__}.{policy.format}").FORMAT
