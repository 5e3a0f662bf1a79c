"""Decides which module gets which policy, from the `rules` of `with_policy`.

A rule pairs a selector, which is a path pattern or a module class, with a policy. Nothing here
depends on a framework: an adapter supplies each module's path and class.
"""

import dataclasses
import difflib
import fnmatch
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jmp

from mpjax._src.policy import PolicyLike, get_policy
from mpjax._src.util import subclasses

Selector = str | type
RulesLike = Mapping[Any, PolicyLike]
Rules = tuple[tuple[Selector, jmp.Policy], ...]
Path = tuple[str, ...]
Modules = Collection[tuple[Path, type | None]]  # each module's path, and its class if that is known

_EXAMPLE = "For example: rules={'encoder/block_0': 'float32', Attention: 'float32'}."


def parse_rules(rules: RulesLike | None, module_types: tuple[type, ...]) -> Rules:
    """Checks a user's `rules`, whose classes must derive from one of `module_types`."""
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            "`rules` must be a dict from path patterns or module classes to policies, not a "
            f"{type(rules).__name__}. {_EXAMPLE}"
        )
    parsed = []
    for key, policy in (rules or {}).items():
        is_class = isinstance(key, type) and issubclass(key, module_types)
        if not is_class and not isinstance(key, str):
            name = module_types[0].__module__.partition("._")[0].removesuffix(".module")
            shown = key if isinstance(key, type | tuple) else type(key)
            raise TypeError(
                f"A key of `rules` must be a path pattern or a subclass of {name}.Module, but one "
                f"is {shown!r}. A pattern reaches modules of any kind. {_EXAMPLE}"
            )
        try:
            parsed.append((subclasses.original(key) if is_class else key, get_policy(policy)))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the rule for {key!r}: {error}") from None
    return tuple(parsed)


@dataclasses.dataclass(frozen=True)
class GivenPolicy:
    """The policy and the rules that a user passed to `with_policy`."""

    policy: jmp.Policy
    rules: Rules = ()


@dataclasses.dataclass(frozen=True)
class RuleSet:
    """One module's rules, as they apply to another module at `path` below it.

    The path is `None` for a module that is not a descendant. Only a class rule can select such a
    module.
    """

    rules: Rules
    path: Path | None = ()

    def below(self, names: Path | None) -> "RuleSet":
        path = None if self.path is None or names is None else self.path + names
        return RuleSet(self.rules, path)

    def matches(self, cls: type | None) -> Iterable[tuple[Selector, jmp.Policy]]:
        """Yields the rules that select the module, given its class."""
        return (rule for rule in self.rules if _selects(rule[0], self.path, cls))

    def progress(self) -> Hashable:
        """Returns a key that says how far each pattern has matched this path.

        If two paths have equal keys, the patterns match the same submodules below both.
        """
        if self.path is None:
            return self.rules
        text = "".join(f"{name}/" for name in self.path)
        texts = [selector for selector, _ in self.rules if isinstance(selector, str)]
        starts = (pattern[:end] for pattern in texts for end in range(len(pattern) + 1))
        return self.rules, tuple(fnmatch.fnmatchcase(text, start) for start in starts)


class Anchor(NamedTuple):
    """A rule set and the path where it applies, for frameworks that build modules as they run."""

    rule_set: RuleSet
    path: Path

    def at(self, path: Path) -> RuleSet:
        """Returns the rule set as it applies to the module at another path of that tree."""
        return self.rule_set.below(relative(path, self.path))


class InForce(NamedTuple):
    """The rules and the policy that hold at a path, in a walk down a tree of modules."""

    path: Path = ()
    rule_sets: tuple[RuleSet, ...] = ()
    policy: jmp.Policy | None = None

    def below(self, names: Path) -> "InForce":
        rule_sets = tuple(rule_set.below(names) for rule_set in self.rule_sets)
        return InForce(self.path + names, rule_sets, self.policy)

    def enter(self, cls: type | None, given: GivenPolicy | None) -> tuple["InForce", bool]:
        """Returns the rules and policy inside this module, and whether the policy is inherited."""
        rule_sets = self.rule_sets + ((RuleSet(given.rules),) if given and given.rules else ())
        own = choose(rule_sets, cls, given)
        return InForce(self.path, rule_sets, own or self.policy), own is None


def choose(
    rule_sets: Iterable[RuleSet], cls: type | None, given: GivenPolicy | None
) -> jmp.Policy | None:
    """Returns a module's policy, or `None` if it inherits one. The outermost rule set wins."""
    matching = (policy for rule_set in rule_sets for _, policy in rule_set.matches(cls))
    return next(matching, given and given.policy)


def _selects(selector: Selector, path: Path | None, cls: type | None) -> bool:
    if isinstance(selector, str):
        return bool(path) and fnmatch.fnmatchcase("/".join(path or ()), selector)
    return cls is not None and issubclass(cls, selector)


def is_within(path: Path, ancestor: Path) -> bool:
    return path[: len(ancestor)] == ancestor


def relative(path: Path, ancestor: Path) -> Path | None:
    """Returns `path` relative to `ancestor`, or `None` if it is not within `ancestor`."""
    return path[len(ancestor) :] if is_within(path, ancestor) else None


def patterns(rules: Rules) -> Rules:
    """Returns only the rules with path patterns, which one `apply` can check.

    A class rule cannot be checked there, because its module may be in a branch that did not run.
    """
    return tuple(rule for rule in rules if isinstance(rule[0], str))


def unmatched(rules: Rules, modules: Modules) -> Rules:
    return tuple(rule for rule in rules if not any(_selects(rule[0], *each) for each in modules))


def require_matched(rules: Rules, owner: str, modules: Modules) -> None:
    """Raises a `ValueError` that lists the nearest paths, if a rule selects none of the modules."""
    for selector, _ in unmatched(rules, modules):
        paths = [("/".join(path), cls) for path, cls in modules if path]
        if isinstance(selector, str):
            wanted, hint = selector, "Patterns are case-sensitive, and join names with '/'."
            known = {path: path for path, _ in paths}
        else:
            wanted, hint = selector.__name__, "It has no module of that class."
            known = {f"{path} ({cls.__name__})": cls.__name__ for path, cls in paths if cls}
        nearest = sorted(known, key=lambda shown: (-_likeness(wanted, known[shown]), shown))[:5]
        listing = f"Nearest paths: {', '.join(map(repr, nearest))}"
        raise ValueError(
            f"The rule for {wanted!r} matches no module in {owner}. {hint} "
            f"{listing if nearest else 'It has no submodules'}. Correct the rule or remove it."
        )


def _likeness(pattern: str, path: str) -> float:
    """Returns the similarity of a pattern to a path, from 0 to 1.

    It is the better of two scores: for the whole path, and for as many of its last names as the
    pattern has.
    """
    tail = "/".join(path.split("/")[-pattern.lstrip("*/").count("/") - 1 :])
    matchers = (difflib.SequenceMatcher(None, pattern.lower(), x.lower()) for x in (path, tail))
    return max(matcher.ratio() for matcher in matchers)
