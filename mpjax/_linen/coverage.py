"""Finding the rules that match nothing, though Linen builds a model only as it runs."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn

from mpjax import _rules, _subclasses
from mpjax._compat import flax_internals
from mpjax._linen.lineage import Step
from mpjax._linen.position import is_within
from mpjax._rules import Path


@dataclasses.dataclass
class Log:
    made: set[Step] = dataclasses.field(default_factory=set)
    ran: set[Step] = dataclasses.field(default_factory=set)


class _OpenLogs(threading.local):
    def __init__(self) -> None:
        self.stack: list[Log] = []


_logs = _OpenLogs()


@contextlib.contextmanager
def logging_modules() -> Iterator[Log]:
    _logs.stack.append(Log())
    try:
        yield _logs.stack[-1]
    finally:
        _logs.stack.pop()


def note_made(step: Step) -> None:
    for log in _logs.stack:
        log.made.add(step)


def note_run(step: Step) -> None:
    for log in _logs.stack:
        log.ran.add(step)


@functools.lru_cache(maxsize=64)
def _seen_before(rules: _rules.Rules) -> dict[Path, type]:
    """Nothing runs inside a module that `nn.jit` finds in its cache, so earlier calls must tell."""
    return {}


def check(owner: nn.Module, rules: _rules.Rules, log: Log, *, is_whole_call: bool) -> None:
    """Raises if a rule can match nothing in `owner`, counting the parts that did not run."""
    seen, ran = _seen_before(rules), {step.path for step in log.ran}
    idle = {step.path for step in log.made} - ran
    steps = log.made | log.ran | {Step(owner.path, type(owner))}
    seen.update(steps)
    steps |= {
        Step(path, cls)
        for path, cls in list(seen.items())
        if any(path[:end] in idle for end in range(len(path)))
    }
    if not owner.is_initializing():
        # In `apply`, a branch not taken may hide the only module of a class.
        rules = tuple(rule for rule in rules if isinstance(rule[0], str))
    depth = len(owner.path)
    modules: set[tuple[Path, Any]] = {
        (path[depth:], cls) for path, cls in steps if is_within(path, owner.path)
    }
    if not _rules.unmatched(rules, modules):
        return
    for tree in owner.variables.values():
        modules.update((path, None) for path in _module_paths(tree))
    unopened = []
    for child in _declared_descendants(owner):
        modules.add((child.path[depth:], type(child)))
        if child.path not in ran and _may_build_modules(child):
            unopened.append("/".join(child.path[depth:]) + "/")
    for selector in _rules.unmatched(rules, modules):
        if not any(_may_match_below(selector, prefix, is_whole_call) for prefix in unopened):
            raise _rules.unmatched_error(selector, type(owner), modules)


def _module_paths(tree: Any, path: Path = ()) -> Iterator[Path]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield (*path, name)
            yield from _module_paths(value, (*path, name))


def _declared_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in flax_internals.bound_children(module, run_setup=True):
        yield child
        yield from _declared_descendants(child)


def _may_build_modules(module: nn.Module) -> bool:
    cls = _subclasses.original(type(module))
    leaf_layers = ("linear", "normalization", "stochastic", "activation")
    if cls.__module__ in {f"flax.linen.{name}" for name in leaf_layers}:
        return False
    return any(hasattr(value, "compact") for base in cls.__mro__ for value in vars(base).values())


def _may_match_below(selector: _rules.Selector, prefix: str, is_whole_call: bool) -> bool:
    if not isinstance(selector, str):
        return not is_whole_call
    if selector.startswith(prefix):
        return True
    literal = re.split(r"[*?[]", selector)[0]
    return not is_whole_call and literal != selector and prefix.startswith(literal)
