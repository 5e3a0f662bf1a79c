"""Rules: which module gets which policy."""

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


def is_within(path: Path, ancestor: Path) -> bool:
    return path[: len(ancestor)] == ancestor


def relative(path: Path, ancestor: Path) -> Path | None:
    """The way from `ancestor` down to `path`, if there is one."""
    return path[len(ancestor) :] if is_within(path, ancestor) else None


@dataclasses.dataclass(frozen=True)
class Carried:
    """What `with_policy` gives a module."""

    policy: jmp.Policy
    rules: Rules = ()


@dataclasses.dataclass(frozen=True)
class RuleSet:
    """Rules in force, and the path from the module that was given them, if there is one."""

    rules: Rules
    path: Path | None = ()

    def below(self, names: Path | None) -> "RuleSet":
        return RuleSet(
            self.rules, None if self.path is None or names is None else self.path + names
        )

    def progress(self) -> Hashable:
        """Equal for two paths if every pattern matches the same paths below them."""
        if self.path is None:
            return self.rules
        text = "".join(f"{name}/" for name in self.path)
        texts = [selector for selector, _ in self.rules if isinstance(selector, str)]
        starts = (pattern[:end] for pattern in texts for end in range(len(pattern) + 1))
        return self.rules, tuple(fnmatch.fnmatchcase(text, start) for start in starts)

    def matches(self, cls: type | None) -> Iterable[tuple[Selector, jmp.Policy]]:
        return (rule for rule in self.rules if selects(rule[0], self.path, cls))


class InForce(NamedTuple):
    """The rules and the policy that hold at a path."""

    path: Path = ()
    rule_sets: tuple[RuleSet, ...] = ()
    policy: jmp.Policy | None = None

    def below(self, names: Path) -> "InForce":
        rule_sets = tuple(rule_set.below(names) for rule_set in self.rule_sets)
        return InForce(self.path + names, rule_sets, self.policy)

    def at(self, cls: type | None, carried: Carried | None) -> tuple["InForce", jmp.Policy | None]:
        """What holds in the module there, and its own policy if it does not inherit one."""
        given = (RuleSet(carried.rules),) if carried and carried.rules else ()
        own = choose(self.rule_sets + given, cls, carried)
        return InForce(self.path, self.rule_sets + given, own or self.policy), own


def parse_rules(rules: RulesLike | None, module_types: tuple[type, ...]) -> Rules:
    example = "rules={'encoder/block_0': 'float32', Attention: 'float32'}"
    if rules is None:
        return ()
    if not isinstance(rules, Mapping):
        raise TypeError(
            f"`rules` must be a dict from path patterns or module classes to policies, not a "
            f"{type(rules).__name__}. For example: {example}."
        )
    parsed = []
    for key, policy in rules.items():
        is_class = isinstance(key, type) and issubclass(key, module_types)
        if not is_class and not isinstance(key, str):
            name = module_types[0].__module__.partition("._")[0].removesuffix(".module")
            shown = key if isinstance(key, type | tuple) else type(key)
            raise TypeError(
                f"A key of `rules` must be a path pattern or a subclass of {name}.Module, but one "
                f"is {shown!r}. A pattern reaches modules of any kind. For example: {example}."
            )
        try:
            parsed.append((subclasses.original(key) if is_class else key, get_policy(policy)))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the rule for {key!r}: {error}") from None
    return tuple(parsed)


def selects(selector: Selector, path: Path | None, cls: type | None) -> bool:
    if isinstance(selector, str):
        return bool(path) and fnmatch.fnmatchcase("/".join(path or ()), selector)
    return cls is not None and issubclass(cls, selector)


def choose(
    rule_sets: Iterable[RuleSet], cls: type | None, carried: Carried | None
) -> jmp.Policy | None:
    """A module's compute and param dtypes, or `None` if it inherits them. Outermost rules win."""
    for rule_set in rule_sets:
        for _, policy in rule_set.matches(cls):
            return policy
    return carried and carried.policy


def unmatched(rules: Rules, modules: Collection[tuple[Path, type | None]]) -> list[Selector]:
    return [s for s, _ in rules if not any(selects(s, path, cls) for path, cls in modules)]


def patterns(rules: Rules) -> Rules:
    """What can be checked in one call, where a branch not taken may hide the module of a class."""
    return tuple(rule for rule in rules if isinstance(rule[0], str))


def require_matched(
    rules: Rules, owner: str, modules: Collection[tuple[Path, type | None]]
) -> None:
    for selector in unmatched(rules, modules):
        raise unmatched_error(selector, owner, modules)


def unmatched_error(
    selector: Selector, owner: str, modules: Collection[tuple[Path, type | None]]
) -> ValueError:
    if isinstance(selector, str):
        wanted, hint = selector, "Patterns are case-sensitive, and join names with '/'."
        known = {"/".join(path): "/".join(path) for path, _ in modules if path}
    else:
        wanted, hint = selector.__name__, "It has no module of that class."
        known = {
            f"{'/'.join(path)} ({cls.__name__})": cls.__name__
            for path, cls in modules
            if cls and path
        }

    def likeness(shown: str) -> float:
        tail = "/".join(known[shown].split("/")[-wanted.lstrip("*/").count("/") - 1 :])
        return max(
            difflib.SequenceMatcher(None, wanted.lower(), text.lower()).ratio()
            for text in (known[shown], tail)
        )

    nearest = sorted(sorted(known), key=likeness, reverse=True)[:5]
    listing = (
        f"Nearest paths: {', '.join(map(repr, nearest))}" if nearest else "It has no submodules"
    )
    return ValueError(
        f"The rule for {wanted!r} matches no module in {owner}. {hint} {listing}. "
        "Correct the rule or remove it."
    )
