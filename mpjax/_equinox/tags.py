"""What a module of a wrapped model knows of its place. Pickles name these classes."""

import dataclasses

import equinox as eqx
import jmp

from mpjax import _frameworks, _subclasses
from mpjax._dtypes import DType
from mpjax._equinox import state
from mpjax._rules import Carried, Path

ADDRESS = "_mpjax_address"


@dataclasses.dataclass(frozen=True)
class Standing:
    """The tag of its class."""

    policy: jmp.Policy  # for the compute and param dtypes
    is_inherited: bool
    carried: Carried | None
    is_root: bool  # no policy holds above it
    half: DType | None = None  # what a BatchNorm's arrays were, under `params=keep`


@dataclasses.dataclass(frozen=True)
class Address:
    """A static field. All are equal, so that like layers still stack and share jit's cache."""

    path: Path = dataclasses.field(compare=False)


def is_module(value: object) -> bool:
    return issubclass(type(value), eqx.Module)


def of(module: object) -> Standing | None:
    return _subclasses.tag_of(type(module)) if is_module(module) else None


def is_whole(value: object) -> bool:
    """Whether the arrays in it are not those of the module that holds it."""
    return is_module(value) or state.is_state(value) or _frameworks.is_lent(value)


def address_of(module: object) -> Address | None:
    """`None` while the module is being built."""
    return vars(module).get(ADDRESS)


def dynamic_fields(module: eqx.Module) -> dict[str, object]:
    own, fields = vars(module), dataclasses.fields(module)
    return {f.name: own[f.name] for f in fields if f.name in own and not f.metadata.get("static")}


def changed(module: eqx.Module, cls: type, attributes: dict[str, object]) -> eqx.Module:
    """A copy of that class, with those attributes. Its `__init__` does not run."""
    copy: eqx.Module = object.__new__(cls)
    vars(copy).update(vars(module) | attributes)
    return copy
