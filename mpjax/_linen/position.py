"""Where a running Linen module stands among the policies and rules around it."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jmp

from mpjax import _rules, _subclasses
from mpjax._linen import lineage
from mpjax._rules import Carried, Path, RuleSet, is_within, relative


@dataclasses.dataclass(frozen=True)
class Inherited:
    """The tag of a submodule that was taken out of its parent to be called directly."""

    policy: jmp.Policy
    rule_sets: tuple[RuleSet, ...]


class Anchor(NamedTuple):
    """A rule set as it stands at the module with this path. Only its descendants can match."""

    rule_set: RuleSet
    path: Path

    def at(self, path: Path) -> RuleSet:
        return self.rule_set.below(relative(path, self.path))


@dataclasses.dataclass(frozen=True)
class Position:
    """The innermost running module.

    It is part of jit's cache key. The path is left out of that, or every `jnp` function would be
    traced anew in every module; `lineage` puts it into the key of `nn.jit`.
    """

    policy: jmp.Policy | None = None
    rules: tuple[RuleSet, ...] = ()
    anchors: tuple[Anchor, ...] = dataclasses.field(default=(), compare=False)
    path: Path | None = dataclasses.field(default=None, compare=False)
    cls: type = dataclasses.field(default=object, compare=False)
    label: Path = dataclasses.field(default=(), compare=False)  # the path that audit reports
    is_separate: bool = dataclasses.field(default=False, compare=False)
    prefix: Path = dataclasses.field(default=(), compare=False)  # of what applies it: a ToNNX, say

    def is_at(self, module: nn.Module) -> bool:
        """Whether one method of a module, or of its lifted subclass, is calling another."""
        return module.path == self.path and issubclass(self.cls, type(module))

    def has_entered(self, path: Path) -> bool:
        return self.path is not None and is_within(self.path, path)

    def rule_sets(self, path: Path) -> tuple[RuleSet, ...]:
        return tuple(anchor.at(path) for anchor in self.anchors)


def carried_by(module: nn.Module | type) -> Carried | None:
    tag = _subclasses.tag_of(module)
    return tag if isinstance(tag, Carried) else None


def descend(start: Position, module: nn.Module) -> tuple[Position, jmp.Policy | None]:
    """The position of `module`, and the policy that begins on the way to it, if any."""
    *above, own = lineage.steps_to(module)
    steps = [step for step in above if not start.has_entered(step.path)] + [own]
    position, begun = start, None
    if start.path is not None and not own.path and module.name and not start.is_separate:
        # A child that is applied to other variables, as a tied head is, still has its own path.
        anchors = tuple(Anchor(each, ()) for each in start.rule_sets((*start.path, module.name)))
        position = dataclasses.replace(start, anchors=anchors, prefix=(*start.label, module.name))
    elif start.path is not None and not own.path:
        # A model applied inside another: its paths say nothing of the outer variable tree.
        anchors = tuple(Anchor(anchor.rule_set.below(None), ()) for anchor in start.anchors)
        position = dataclasses.replace(start, anchors=anchors, is_separate=True)
    for path, cls in steps:
        tag = _subclasses.tag_of(cls)
        anchors, policy = position.anchors, None
        if isinstance(tag, Inherited) and position.policy is None:
            anchors = tuple(Anchor(rule_set, path) for rule_set in tag.rule_sets)
            policy = tag.policy
        elif isinstance(tag, Carried) and tag.rules:
            anchors = (*anchors, Anchor(RuleSet(tag.rules), path))
        rule_sets = (anchor.at(path) for anchor in anchors)
        policy = _rules.choose(rule_sets, cls, carried_by(cls)) or policy
        begun = policy or begun
        position = dataclasses.replace(
            position,
            policy=policy or position.policy,
            rules=tuple(anchor.rule_set for anchor in anchors),
            anchors=anchors,
            path=path,
            cls=cls,
            label=position.label if position.is_separate else position.prefix + path,
        )
    return position, begun
