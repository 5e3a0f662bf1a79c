"""Finding the rules that match nothing, though Linen builds a model only as it runs."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator, Mapping

import flax.linen as nn
import jax

from mpjax import _rules, _subclasses
from mpjax._compat import flax_internals
from mpjax._context import setting
from mpjax._dtypes import PyTree
from mpjax._linen.lineage import Step
from mpjax._rules import Path, is_within
from mpjax._trees import map_leaves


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
        is_jitted = _has_jitted_methods(_subclasses.original(step.cls))
        if is_jitted or not (module is owner or id(module) in log.ran_unlifted):
            seen = _seen_inside(step, _described(module, {}))
            seen.update(each for each in steps if is_within(each.path, step.path))
            if is_jitted or step.path not in ran:
                steps |= seen
    return steps


def check(owner: nn.Module, rules: _rules.Rules, log: Sightings, *, is_whole_call: bool) -> None:
    """Raises if a rule can match nothing in `owner`, counting the parts that did not run."""
    steps, ran = _steps(owner, log), {step.path for step in log.ran}
    if not owner.is_initializing():
        rules = _rules.patterns(rules)
    depth = len(owner.path)
    modules: set[tuple[Path, type | None]] = {
        (path[depth:], cls) for path, cls in steps if is_within(path, owner.path)
    }
    if not _rules.unmatched(rules, modules):
        return
    for tree in owner.variables.values():
        modules.update((path, None) for path in _module_paths(tree))
    unopened = []
    for path, cls in _declared(owner):
        modules.add((path, cls))
        if owner.path + path not in ran and _may_build_modules(cls):
            unopened.append("/".join(path) + "/")
    for selector in _rules.unmatched(rules, modules):
        if not any(_may_match_below(selector, prefix, is_whole_call) for prefix in unopened):
            raise _rules.unmatched_error(selector, type(owner).__name__, modules)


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
        twin = flax_internals.unbound_as(owner, _subclasses.original(type(owner)))
        jax.eval_shape(nn.init(look, twin), dict.fromkeys(owner.scope.rngs, jax.random.key(0)))
    else:
        look(owner)
    return found


def _declared_descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in flax_internals.bound_children(module, run_setup=True):
        yield child
        yield from _declared_descendants(child)


def _may_build_modules(cls: type) -> bool:
    cls = _subclasses.original(cls)
    if cls in flax_internals.LEAF_LAYERS:
        return False
    return any(
        map(flax_internals.is_compact, (x for base in cls.__mro__ for x in vars(base).values()))
    )


def _may_match_below(selector: _rules.Selector, prefix: str, is_whole_call: bool) -> bool:
    if not isinstance(selector, str):
        return not is_whole_call
    if selector.startswith(prefix):
        return True
    literal = re.split(r"[*?[]", selector)[0]
    return not is_whole_call and literal != selector and prefix.startswith(literal)
