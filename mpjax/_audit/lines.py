"""Naming an equation as its author would: by its module, and by a line of their own code."""

import functools
import os
import sysconfig
import traceback
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from mpjax import _frameworks
from mpjax._compat import jax_internals
from mpjax._engine.jaxprs.regions import Region

_MPJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Location(NamedTuple):
    name: str  # of its row in the report: the module's path, or else the line
    line: str  # the innermost that is not in an installed package


def locate(eqn: JaxprEqn, region: Region) -> Location:
    line = library = None
    frameworks = _frameworks.folders()
    for file, number in jax_internals.source_lines(eqn):
        if not (_is_installed(file) or file.startswith(frameworks)):
            line = _shortened(file, number)
            break
        if library is None and not file.startswith(frameworks):
            library = _shortened(file, number)
    if line is None or library is None:
        line = line or library or _caller()
        return Location(region.path or line, line)
    # One call of the user's may lead to every layer of a library's model.
    return Location(region.path or f"{line} > {library}", line)


def _caller() -> str:
    """The line that called `audit`. A model of stock layers alone has none of the user's."""
    places = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))
    return next((_shortened(*at) for at in places if not _is_installed(at[0])), "<unknown>:0")


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((_MPJAX, _STANDARD_LIBRARY, "<frozen"))


def _shortened(file: str, number: int) -> str:
    return f"{os.sep.join(file.split(os.sep)[-2:])}:{number}"
