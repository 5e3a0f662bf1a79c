"""What a wrapped module stores about its policy and its path.

The policy is in a `Tag` on the module's class. The path is on the instance, so that identical
layers share one class. Pickles store the fields of all these classes by name: see `pickles`.
"""

import dataclasses

import jmp
from jax.typing import DTypeLike

from mpjax._src.ir import regions
from mpjax._src.rules import GivenPolicy, Path, RuleSet
from mpjax._src.util import subclasses
from mpjax._src.util.dtypes import DType


@dataclasses.dataclass(frozen=True)
class Tag:
    """The policy of all instances of a generated class.

    Attributes:
      policy: gives the compute and param dtypes. It is `None` only for a model under `audit`.
      is_inherited: whether it is the parent's policy, and not the module's own or a rule's.
      given: what the user passed to `with_policy` for this very module, if anything.
      rule_sets: the rules from above, for a module that makes its submodules as it runs.
      half: the dtype that a BatchNorm's arrays had before they became fp32, under `params=keep`.
      is_root: whether no enclosing module has a policy. Only Equinox uses this.
    """

    policy: jmp.Policy | None
    is_inherited: bool = True
    given: GivenPolicy | None = None
    rule_sets: tuple[RuleSet, ...] = ()
    half: DType | None = None
    is_root: bool = False


def given_policy(module: object) -> GivenPolicy | None:
    """Returns what the user passed to `with_policy` for this module or class, if anything."""
    return (tag := subclasses.tag_of(module)) and tag.given


def output_dtype(module: object) -> DTypeLike | None:
    """Returns the dtype that a module's outputs are cast to, or `None` for no cast.

    Only a policy given to this very module casts them. A rule or a parent's policy does not.
    """
    return given.policy.output_dtype if (given := given_policy(module)) else None


@dataclasses.dataclass(frozen=True)
class Address:
    """An Equinox module's path.

    All addresses compare equal, so that identical layers still stack and share jit's cache.
    """

    path: Path = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Label:
    """An NNX module's path. As with `Address`, the path is not compared, except under `audit`."""

    path: str
    was_half: bool = False  # whether `with_policy` upcast parameters, for the advice in errors

    @property
    def names(self) -> Path:
        return tuple(self.path.split("/")) if self.path else ()

    def __eq__(self, other: object) -> bool:
        is_audit = regions.mode().inspecting
        return isinstance(other, Label) and (not is_audit or self.path == other.path)

    def __hash__(self) -> int:
        return 0
