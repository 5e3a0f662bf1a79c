"""Finds the policy of a running Linen module, and the rules that match nothing.

Both jobs need the chain of modules above the running one, which lifted transforms hide: the module
that runs inside `nn.scan` or `nn.jit` is a copy without a parent, and `nn.jit` shares one trace
among modules of any name. Scope flags do cross those transforms and are in `nn.jit`'s cache key. So
where paths matter, each scope gets that chain as a flag.

Linen builds a model only as it runs, so rules are checked after a call, against a log of the
modules that the call created and ran.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jmp
from flax.core import Scope, freeze

from mpjax._src import rules
from mpjax._src.compat import linen_internals
from mpjax._src.frameworks import tags
from mpjax._src.rules import Anchor, Path, RuleSet, is_within
from mpjax._src.util import subclasses
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.objects import shadowing
from mpjax._src.util.trees import map_leaves

_FLAG = "mpjax_lineage"


class Step(NamedTuple):
    """One module in the chain from a model's root down to a running module."""

    path: Path
    cls: type


@dataclasses.dataclass(frozen=True)
class Position:
    """The policy and the rules at the innermost running module.

    A position is part of jit's cache key. Its path is left out of the key, because otherwise every
    `jnp` function would be traced anew in every module. The scope's flag puts the path into the key
    of `nn.jit`.
    """

    policy: jmp.Policy | None = None
    rules: tuple[RuleSet, ...] = ()  # the rule sets of `anchors`, without their paths
    anchors: tuple[Anchor, ...] = dataclasses.field(default=(), compare=False)
    path: Path | None = dataclasses.field(default=None, compare=False)
    cls: type = dataclasses.field(default=object, compare=False)
    label: Path = dataclasses.field(default=(), compare=False)  # the path that audit reports
    # Whether the module is in a separate model that the outer model calls `apply` on. No path
    # pattern of the outer model can match there.
    is_separate: bool = dataclasses.field(default=False, compare=False)
    # The path of whatever calls `apply` on this model, such as a `ToNNX`.
    prefix: Path = dataclasses.field(default=(), compare=False)

    def is_at(self, module: nn.Module) -> bool:
        """Whether one method of a module, or of its lifted subclass, is calling another."""
        return module.path == self.path and issubclass(self.cls, type(module))

    def has_entered(self, path: Path) -> bool:
        """Whether the module at `path` is the running one or one of its ancestors."""
        return self.path is not None and is_within(self.path, path)

    def rule_sets(self, path: Path) -> tuple[RuleSet, ...]:
        """Returns the rules in force, as they apply to the module at `path`."""
        return tuple(anchor.at(path) for anchor in self.anchors)


def descend(start: Position, module: nn.Module) -> tuple[Position, jmp.Policy | None]:
    """Returns the position of `module`, and the policy that begins on the way to it, if any."""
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
        tag, given = subclasses.tag_of(cls), tags.given_policy(cls)
        anchors, policy = position.anchors, None
        if tag and tag.is_inherited and position.policy is None:
            anchors = tuple(Anchor(rule_set, path) for rule_set in tag.rule_sets)
            policy = tag.policy
        elif given and given.rules:
            anchors = (*anchors, Anchor(RuleSet(given.rules), path))
        rule_sets = (anchor.at(path) for anchor in anchors)
        policy = rules.choose(rule_sets, cls, given) or policy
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


# The chain of modules above a running one


class _Flag:
    """A chain of modules, as the value of a scope's flag. `nn.jit` hashes it into its key."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps

    def __hash__(self) -> int:
        return hash(self.steps[-1].path)


def ancestors(module: nn.Module) -> list[nn.Module]:
    """Returns a module's chain of parents, outermost first, followed by the module itself."""
    chain = [module]
    while isinstance(chain[0].parent, nn.Module):
        chain.insert(0, chain[0].parent)
    return chain


def steps_to(module: nn.Module) -> list[Step]:
    """Returns the chain from the root to a module, even across a lifted transform."""
    chain = ancestors(module)
    steps = [Step(each.path, type(each)) for each in chain]
    flag = linen_internals.scope_of(chain[0]).flags.get(_FLAG)
    if flag is not None and flag.steps[-1].path == steps[0].path:
        return flag.steps + steps[1:]
    return steps


@contextlib.contextmanager
def flagging_children(module: nn.Module, prefix: Path) -> Iterator[None]:
    """Stores each submodule's chain of ancestors as a flag on its scope, and logs the submodule.

    This covers the submodules that exist already and those that are created inside the context.
    """
    scope, steps = linen_internals.scope_of(module), steps_to(module)

    def flag(child_scope: Scope, child: nn.Module, above: list[Step]) -> None:
        own = [*above, Step(child_scope.path, type(child))]
        for log in _open_logs.get():
            log.made.setdefault(Step(prefix + child_scope.path, type(child)), child)
        child_scope.flags = freeze({**child_scope.flags, _FLAG: _Flag(own)})
        for grandchild in linen_internals.bound_children(child):
            flag(linen_internals.scope_of(grandchild), grandchild, own)

    def push(name: str | None = None, *args: PyTree, **kwargs: PyTree) -> Scope:
        pushed = type(scope).push(scope, name, *args, **kwargs)
        if name and (child := linen_internals.children(module).get(name)) is not None:
            flag(pushed, child, steps)
        return pushed

    for child in linen_internals.bound_children(module):
        flag(linen_internals.scope_of(child), child, steps)
    with shadowing(scope, push=push):
        yield


# Rules that match nothing


@dataclasses.dataclass
class _Log:
    """The modules that were made during one call, and those that ran."""

    made: dict[Step, nn.Module] = dataclasses.field(default_factory=dict)
    ran: set[Step] = dataclasses.field(default_factory=set)
    ran_unlifted: set[int] = dataclasses.field(default_factory=set)  # the ids of modules

    def without_prefix(self, prefix: Path) -> "_Log":
        def shortened(step: Step) -> Step:
            return Step(step.path[len(prefix) :], step.cls)

        made = {shortened(step): module for step, module in self.made.items()}
        return _Log(made, set(map(shortened, self.ran)), self.ran_unlifted)


_open_logs = contextvars.ContextVar[tuple[_Log, ...]]("open_logs", default=())


def log_run(step: Step, module: nn.Module | None = None) -> None:
    """Records that a module has run, for every check of rules that is waiting for a call to end."""
    for log in _open_logs.get():
        log.ran.add(step)
        if log.made.get(step) is module:
            log.ran_unlifted.add(id(module))


@contextlib.contextmanager
def checking_rules(module: nn.Module, outer: Position, method_name: str) -> Iterator[None]:
    """Logs the modules of a method call, and then raises if a rule has matched none of them.

    It checks the rules of `module` and of those ancestors that were not already running.
    """
    entered = (x for x in ancestors(module) if x is module or not outer.has_entered(x.path))
    owners = [(x, given.rules) for x in entered if (given := tags.given_policy(x)) and given.rules]
    log = _Log()
    with setting(_open_logs, (*_open_logs.get(), log)) if owners else contextlib.nullcontext():
        yield
    for owner, own in owners:
        is_whole_call = owner is module and method_name == "__call__"
        _check(owner, own, log.without_prefix(outer.prefix), is_whole_call)


def _check(owner: nn.Module, own: rules.Rules, log: _Log, is_whole_call: bool) -> None:
    """Raises if a rule can match nothing in `owner`, counting the parts that did not run."""
    ran = {step.path for step in log.ran}
    steps, depth = _known_steps(owner, log, ran), len(owner.path)
    own = own if owner.is_initializing() else rules.patterns(own)
    modules: set[tuple[Path, type | None]] = {
        (path[depth:], cls) for path, cls in steps if is_within(path, owner.path)
    }
    if not rules.unmatched(own, modules):
        return
    for tree in owner.variables.values():
        modules.update((path, None) for path in _module_paths(tree))
    modules.update(declared := _declared(owner))
    unopened = [p for p, cls in declared if owner.path + p not in ran and _may_build_modules(cls)]
    for rule in own:
        if not any(_may_match_below(rule[0], path, is_whole_call) for path in unopened):
            rules.require_matched((rule,), type(owner).__name__, modules)


def _known_steps(owner: nn.Module, log: _Log, ran: set[Path]) -> set[Step]:
    """Returns the logged modules, and those that earlier calls found inside jitted modules."""
    own = Step(owner.path, type(owner))
    steps = {*log.made, *log.ran, own}
    for step, module in [*log.made.items(), (own, owner)]:
        is_jitted = _has_jitted_methods(subclasses.original(step.cls))
        if is_jitted or not (module is owner or id(module) in log.ran_unlifted):
            seen = _seen_inside(step, _fingerprint(module, {}))
            seen.update(each for each in steps if is_within(each.path, step.path))
            if is_jitted or step.path not in ran:
                steps |= seen
    return steps


@functools.lru_cache(maxsize=1024)
def _seen_inside(step: Step, fingerprint: int) -> set[Step]:
    """Returns the shared set of submodules seen so far inside modules that equal this one.

    The set is needed because no submodule runs, or is logged, when `nn.jit` hits its cache.
    """
    return set()


def _fingerprint(module: nn.Module, known: dict[int, int]) -> int:
    """Returns a hash of a module's class and fields, which themselves need not be hashable."""

    def field(value: object) -> object:
        return _fingerprint(value, known) if isinstance(value, nn.Module) else value

    if id(module) not in known:
        fields = map_leaves(field, linen_internals.fields_of(module))
        known[id(module)] = hash((type(module), repr(fields)))
    return known[id(module)]


@functools.lru_cache(maxsize=256)
def _has_jitted_methods(cls: type) -> bool:
    return any(linen_internals.is_jitted(x) for _, x in inspect.getmembers(cls, inspect.isfunction))


def _module_paths(tree: PyTree, path: Path = ()) -> Iterator[Path]:
    """Yields the path of each module that has variables in a collection."""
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

    # Use a copy during `init`, or running each `setup` would add variables that the call never
    # made.
    if owner.is_initializing():
        twin = linen_internals.unbound_as(owner, subclasses.original(type(owner)))
        jax.eval_shape(nn.init(look, twin), dict.fromkeys(owner.scope.rngs, jax.random.key(0)))
    else:
        look(owner)
    return found


def _declared_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in linen_internals.bound_children(module, run_setup=True):
        yield child
        yield from _declared_descendants(child)


def _may_build_modules(cls: type) -> bool:
    """Whether a class has a compact method, whose submodules are unknown until it runs."""
    is_leaf = subclasses.original(cls) in linen_internals.LEAF_LAYERS
    members = (x for base in subclasses.original(cls).__mro__ for x in vars(base).values())
    return not is_leaf and any(map(linen_internals.is_compact, members))


def _may_match_below(selector: rules.Selector, path: Path, is_whole_call: bool) -> bool:
    """Whether a rule may be meant for the inside of the module at `path`, which has not run."""
    if not isinstance(selector, str):
        return not is_whole_call
    prefix, literal = "/".join(path) + "/", re.split(r"[*?[]", selector)[0]
    has_early_wildcard = literal != selector and prefix.startswith(literal)
    return selector.startswith(prefix) or (has_early_wildcard and not is_whole_call)
