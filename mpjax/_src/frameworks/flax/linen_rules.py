"""The chain of modules above a running one.

Lifted transforms hide it: the module that runs inside `nn.scan` or `nn.jit` is a parentless copy,
and `nn.jit` shares one trace among modules of any name. Scope flags do cross those transforms and
are in `nn.jit`'s cache key, so where paths matter each scope gets its lineage as a flag.

Where a running Linen module stands among the policies and rules around it.

Finding the rules that match nothing, though Linen builds a model only as it runs.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jmp
from flax.core import Scope, freeze

from mpjax._src.compat import flax_internals
from mpjax._src.frameworks.flax.linen_state import shadowing
from mpjax._src.rules import (
    Carried,
    Path,
    Rules,
    RuleSet,
    Selector,
    choose,
    is_within,
    patterns,
    relative,
    unmatched,
    unmatched_error,
)
from mpjax._src.util import subclasses
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import map_leaves

_FLAG = "mpjax_lineage"


class Step(NamedTuple):
    path: Path
    cls: type


class _Flag:
    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps

    def __hash__(self) -> int:
        return hash(self.steps[-1].path)


def ancestors(module: nn.Module) -> list[nn.Module]:
    """Outermost first, ending with the module itself."""
    chain = [module]
    while isinstance(chain[0].parent, nn.Module):
        chain.insert(0, chain[0].parent)
    return chain


def steps_to(module: nn.Module) -> list[Step]:
    chain = ancestors(module)
    steps = [Step(each.path, type(each)) for each in chain]
    flag = flax_internals.scope_of(chain[0]).flags.get(_FLAG)
    if flag is not None and flag.steps[-1].path == steps[0].path:
        return flag.steps + steps[1:]
    return steps


@contextlib.contextmanager
def flagging_children(module: nn.Module, note: Callable[[Step, nn.Module], None]) -> Iterator[None]:
    """Flags the scopes of the submodules that exist, and of those made meanwhile."""
    scope, steps = flax_internals.scope_of(module), steps_to(module)

    def flag(child_scope: Scope, child: nn.Module, above: list[Step]) -> None:
        own = [*above, Step(child_scope.path, type(child))]
        note(own[-1], child)
        child_scope.flags = freeze({**child_scope.flags, _FLAG: _Flag(own)})
        for grandchild in flax_internals.bound_children(child):
            flag(flax_internals.scope_of(grandchild), grandchild, own)

    def push(name: str | None = None, *args: PyTree, **kwargs: PyTree) -> Scope:
        pushed = type(scope).push(scope, name, *args, **kwargs)
        if name and (child := flax_internals.child_named(module, name)) is not None:
            flag(pushed, child, steps)
        return pushed

    for child in flax_internals.bound_children(module):
        flag(flax_internals.scope_of(child), child, steps)
    with shadowing(scope, push=push):
        yield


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
    tag = subclasses.tag_of(module)
    return tag if isinstance(tag, Carried) else None


def descend(start: Position, module: nn.Module) -> tuple[Position, jmp.Policy | None]:
    """The position of `module`, and the policy that begins on the way to it, if any."""
    *above, own = steps_to(module)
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
        tag = subclasses.tag_of(cls)
        anchors, policy = position.anchors, None
        if isinstance(tag, Inherited) and position.policy is None:
            anchors = tuple(Anchor(rule_set, path) for rule_set in tag.rule_sets)
            policy = tag.policy
        elif isinstance(tag, Carried) and tag.rules:
            anchors = (*anchors, Anchor(RuleSet(tag.rules), path))
        rule_sets = (anchor.at(path) for anchor in anchors)
        policy = choose(rule_sets, cls, carried_by(cls)) or policy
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


@dataclasses.dataclass
class Sightings:
    made: dict[Step, nn.Module] = dataclasses.field(default_factory=dict)
    ran: set[Step] = dataclasses.field(default_factory=set)
    ran_unlifted: set[int] = dataclasses.field(default_factory=set)  # the ids of modules

    def below(self, prefix: Path) -> "Sightings":
        def shortened(step: Step) -> Step:
            return Step(step.path[len(prefix) :], step.cls)

        made = {shortened(step): module for step, module in self.made.items()}
        return Sightings(made, set(map(shortened, self.ran)), self.ran_unlifted)


_open_logs = contextvars.ContextVar[tuple[Sightings, ...]]("open_logs", default=())


@contextlib.contextmanager
def logging_modules() -> Iterator[Sightings]:
    with setting(_open_logs, (*_open_logs.get(), Sightings())) as logs:
        yield logs[-1]


def note_made(prefix: Path, step: Step, module: nn.Module) -> None:
    for log in _open_logs.get():
        log.made.setdefault(Step(prefix + step.path, step.cls), module)


def note_run(step: Step, module: nn.Module | None = None) -> None:
    for log in _open_logs.get():
        log.ran.add(step)
        if log.made.get(step) is module:
            log.ran_unlifted.add(id(module))


@functools.lru_cache(maxsize=1024)
def _seen_inside(step: Step, fields: int) -> set[Step]:
    """Nothing runs inside a module that `nn.jit` finds in its cache, so an equal one must tell."""
    return set()


def _described(module: nn.Module, known: dict[int, int]) -> int:
    """Equal for modules of one class with equal fields, which need not be hashable."""

    def field(value: object) -> object:
        return _described(value, known) if isinstance(value, nn.Module) else value

    if id(module) not in known:
        fields = map_leaves(field, flax_internals.fields_of(module))
        known[id(module)] = hash((type(module), repr(fields)))
    return known[id(module)]


@functools.lru_cache(maxsize=256)
def _has_jitted_methods(cls: type) -> bool:
    methods = inspect.getmembers(cls, inspect.isfunction)
    return any(flax_internals.is_jitted(method) for _, method in methods)


def _steps(owner: nn.Module, log: Sightings) -> set[Step]:
    own = Step(owner.path, type(owner))
    steps, ran = {*log.made, *log.ran, own}, {step.path for step in log.ran}
    for step, module in [*log.made.items(), (own, owner)]:
        is_jitted = _has_jitted_methods(subclasses.original(step.cls))
        if is_jitted or not (module is owner or id(module) in log.ran_unlifted):
            seen = _seen_inside(step, _described(module, {}))
            seen.update(each for each in steps if is_within(each.path, step.path))
            if is_jitted or step.path not in ran:
                steps |= seen
    return steps


def check(owner: nn.Module, rules: Rules, log: Sightings, *, is_whole_call: bool) -> None:
    """Raises if a rule can match nothing in `owner`, counting the parts that did not run."""
    steps, ran = _steps(owner, log), {step.path for step in log.ran}
    if not owner.is_initializing():
        rules = patterns(rules)
    depth = len(owner.path)
    modules: set[tuple[Path, type | None]] = {
        (path[depth:], cls) for path, cls in steps if is_within(path, owner.path)
    }
    if not unmatched(rules, modules):
        return
    for tree in owner.variables.values():
        modules.update((path, None) for path in _module_paths(tree))
    unopened = []
    for path, cls in _declared(owner):
        modules.add((path, cls))
        if owner.path + path not in ran and _may_build_modules(cls):
            unopened.append("/".join(path) + "/")
    for selector in unmatched(rules, modules):
        if not any(_may_match_below(selector, prefix, is_whole_call) for prefix in unopened):
            raise unmatched_error(selector, type(owner).__name__, modules)


def _module_paths(tree: PyTree, path: Path = ()) -> Iterator[Path]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield (*path, name)
            yield from _module_paths(value, (*path, name))


def _declared(owner: PyTree) -> list[Step]:
    """The modules that `setup` makes, at any depth, with their paths from `owner`."""
    found: list[Step] = []

    def look(module: nn.Module) -> None:
        depth = len(module.path)
        found.extend(Step(each.path[depth:], type(each)) for each in _declared_descendants(module))

    if owner.is_initializing():  # or their `setup` would add variables that the call never made
        twin = flax_internals.unbound_as(owner, subclasses.original(type(owner)))
        jax.eval_shape(nn.init(look, twin), dict.fromkeys(owner.scope.rngs, jax.random.key(0)))
    else:
        look(owner)
    return found


def _declared_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in flax_internals.bound_children(module, run_setup=True):
        yield child
        yield from _declared_descendants(child)


def _may_build_modules(cls: type) -> bool:
    cls = subclasses.original(cls)
    if cls in flax_internals.LEAF_LAYERS:
        return False
    return any(
        map(flax_internals.is_compact, (x for base in cls.__mro__ for x in vars(base).values()))
    )


def _may_match_below(selector: Selector, prefix: str, is_whole_call: bool) -> bool:
    if not isinstance(selector, str):
        return not is_whole_call
    if selector.startswith(prefix):
        return True
    literal = re.split(r"[*?[]", selector)[0]
    return not is_whole_call and literal != selector and prefix.startswith(literal)
