"""Looks into Python objects, whether or not they are pytrees, and changes what they hold.

A call under a policy is traced, and may leave tracers in any object that it can reach. `Search`
finds and replaces them. `Snapshot` finds the objects that the call changed, and can undo that.
"""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

ITEM, ATTRIBUTE = "item", "attribute"
Key: TypeAlias = tuple[str, Any]
Contents: TypeAlias = dict[Key, Any]

_SCALARS = frozenset[type]([str, bytes, bool, int, float, type(None)])
_ATOMS: tuple[type, ...] = (*_SCALARS, type, types.ModuleType, jax.core.Tracer)
_SEQUENCES = (list, collections.deque)
_REBUILT = (tuple, types.MethodType)  # immutable, but a changed copy can be made
# Python can neither change nor rebuild these.
_SEALED = (Iterator, MappingView, set, frozenset, types.MappingProxyType, types.BuiltinMethodType)
CODE = (types.FunctionType, types.MethodType, types.CellType, functools.partial)
# The search does not enter objects from these packages: loggers, threads, meshes and the like refer
# to most of the process.
_CLOSED_PACKAGES = (sys.stdlib_module_names | {"jax", "jaxlib", "numpy"}) - {
    *("abc", "argparse", "builtins", "collections", "functools", "types")
}


def contents(value: object) -> Contents:
    """Returns an object's items and attributes.

    For a function, these include its closure and defaults, but not its globals.
    """
    if issubclass(type(value), _ATOMS):
        return {}
    held = {(ITEM, key): item for key, item in _items(value)}
    held.update({(ATTRIBUTE, name): item for name, item in attributes(value).items()})
    return held


def is_data(value: object) -> bool:
    """Whether an object holds data, unlike a function or iterator, whose contents are private."""
    return type(value) is set or not issubclass(type(value), (*CODE, *_SEALED))


def _items(value: Any) -> Iterable[tuple[object, object]]:
    cls = type(value)
    if issubclass(cls, dict):
        return list(value.items() if cls is collections.OrderedDict else dict.items(value))
    if issubclass(cls, (tuple, *_SEQUENCES)):
        return enumerate(list(value))
    if cls is types.MethodType:
        return enumerate((value.__func__, value.__self__))
    if cls is types.FunctionType:
        return enumerate(value.__closure__ or ())
    if issubclass(cls, functools.partial):
        return enumerate((value.func, value.args, value.keywords))
    if cls is np.ndarray:
        return enumerate(value.flat if value.dtype == object else ())
    return enumerate(gc.get_referents(value) if issubclass(cls, _SEALED) else ())


def attributes(value: object) -> dict[str, object]:
    """Returns an object's attributes and slots.

    For an object from `_CLOSED_PACKAGES`, such as a logger, it returns only deques and tracers.
    """
    cls: type = type(value)
    is_closed = str(cls.__module__).partition(".")[0] in _CLOSED_PACKAGES
    found = dict(dict_of(value))
    for name in _slots(cls):
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            found[name] = object.__getattribute__(value, name)
    if is_closed and not callable(value) and not jax.tree_util.is_tree_node(cls):
        return {k: x for k, x in found.items() if type(x) is collections.deque or _is_tracer(x)}
    return found


def _is_tracer(value: object) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def dict_of(value: object) -> dict[str, Any]:
    """As `vars`, but bypasses `__getattribute__`, and gives `{}` if there is no `__dict__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> tuple[str, ...]:
    built_in: dict[type, tuple[str, ...]] = {
        types.CellType: ("cell_contents",),
        types.FunctionType: ("__defaults__", "__kwdefaults__"),
    }
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    declared = (name for each in members for name, m in each if inspect.ismemberdescriptor(m))
    return built_in.get(cls) or tuple(declared)


def _put(holder: Any, key: Key, value: object) -> None:
    """Sets one item or attribute, bypassing the `__setattr__` of a frozen class."""
    kind, name = key
    if kind == ATTRIBUTE and name in dict_of(holder):
        dict_of(holder)[name] = value
    elif kind == ATTRIBUTE:
        object.__setattr__(holder, name, value)
    elif isinstance(holder, dict):
        dict.__setitem__(holder, name, value)
    elif isinstance(holder, functools.partial):
        state = [holder.func, holder.args, holder.keywords, vars(holder)]
        state[name] = value
        holder.__setstate__(tuple(state))  # type: ignore[attr-defined]
    elif isinstance(holder, np.ndarray):
        holder[np.unravel_index(name, holder.shape)] = value
    else:
        holder[name] = value


def update(holder: Any, new: Contents) -> None:
    """Makes a mutable object hold exactly `new`."""
    old = contents(holder)
    items = {name: value for (kind, name), value in new.items() if kind == ITEM}
    if isinstance(holder, set):
        holder.clear()
        holder.update(items.values())
        return
    if list(items) != [name for kind, name in old if kind == ITEM]:
        holder.clear()
        holder.update(items) if isinstance(holder, dict) else holder.extend(items.values())
    for kind, name in old.keys() - new.keys():
        if kind == ATTRIBUTE:
            object.__delattr__(holder, name)
    for key, value in new.items():
        if key not in old or old[key] is not value:
            _put(holder, key, value)


def mapped(fn: Callable[[Key, object], object], holder: Any) -> Any:
    """A copy with `fn` applied to its contents, or the object itself if that changes nothing."""
    old = contents(holder)
    new = {key: fn(key, value) for key, value in old.items()}
    if are_same(old, new):
        return holder
    items: list[Any] = [value for (kind, _), value in new.items() if kind == ITEM]
    if isinstance(holder, types.MethodType):
        return types.MethodType(*items)
    twin = tuple.__new__(type(holder), items) if isinstance(holder, tuple) else copy.copy(holder)
    update(twin, new)
    return twin


def are_same(first: Contents, second: Contents) -> bool:
    return list(first) == list(second) and all(map(operator.is_, first.values(), second.values()))


def _without_scalars(held: Contents) -> Iterator[tuple[Key, object]]:
    """Yields the items that are not strings or numbers.

    The loop runs in C, because an object such as a tokenizer's vocabulary has very many items.
    """
    is_scalar = map(_SCALARS.__contains__, map(type, held.values()))
    return itertools.compress(held.items(), map(operator.not_, is_scalar))


def reachable(
    root: object, contents_of: Callable[[object], Contents] = contents
) -> Iterator[tuple[Any, Contents]]:
    """Yields each object reachable from `root` once, depth first, with its contents.

    Strings and numbers are left out.
    """
    seen, todo = {}, [root]
    while todo:
        if id(value := todo.pop()) not in seen:
            seen[id(value)] = value
            yield value, (held := contents_of(value))
            todo += reversed([item for _, item in _without_scalars(held)])


class Snapshot:
    """A record of the contents of all mutable objects reachable from `root`."""

    def __init__(self, root: object, contents_of: Callable[[object], Contents] = contents) -> None:
        self._contents_of = contents_of
        self._held = {
            id(holder): (holder, held)
            for holder, held in reachable(root, contents_of)
            if is_data(holder) or type(holder) is types.CellType
        }

    def holders(self) -> list[object]:
        """Returns the objects that the snapshot has recorded."""
        return [holder for holder, _ in self._held.values()]

    def before(self, holder: object) -> Contents:
        """Returns what an object held when the snapshot was taken."""
        return self._held[id(holder)][1] if id(holder) in self._held else {}

    def changed(self) -> list[object]:
        return [h for h, held in self._held.values() if not are_same(held, self._contents_of(h))]

    def restore(self) -> None:
        for holder in self.changed():
            now = self._contents_of(holder)
            unseen = {key: value for key, value in contents(holder).items() if key not in now}
            update(holder, {**unseen, **self.before(holder)})


class Search:
    """Finds the objects reachable from `roots` that satisfy `is_target`, and can replace them."""

    def __init__(
        self,
        roots: Sequence[object],
        is_target: Callable[[object], bool],
        contents_of: Callable[[object], Contents] = contents,
    ) -> None:
        reached = list(reachable(roots, lambda x: {} if is_target(x) else contents_of(x)))
        self.targets = {id(value): value for value, _ in reached if is_target(value)}
        self.others = [value for value, _ in reached if id(value) not in self.targets]
        self._places = [
            (holder, key, value)
            for holder, held in reached
            for key, value in _without_scalars(held)
            if not (key[0] == ITEM and isinstance(holder, _REBUILT)) and self._is_stale(value)
        ]

    def sealed(self) -> list[object]:
        """Returns the objects that hold a target and cannot be changed, such as generators."""
        return [h for h, (kind, _), _ in self._places if kind == ITEM and isinstance(h, _SEALED)]

    def replace(self, new: Mapping[int, object]) -> None:
        """Replaces each target with `new[id(target)]` where possible, rebuilding any tuples."""
        sealed = set(map(id, self.sealed()))

        def replaced(key: Key, value: object) -> object:
            if id(value) in self.targets:
                return new[id(value)]
            return mapped(replaced, value) if issubclass(type(value), _REBUILT) else value

        for holder, key, value in self._places:
            if id(holder) not in sealed and (after := replaced(key, value)) is not value:
                _put(holder, key, after)

    def _is_stale(self, value: object) -> bool:
        """Whether a value is a target, or a tuple or method that must be rebuilt to replace one."""
        if id(value) in self.targets:
            return True
        is_rebuilt = issubclass(type(value), _REBUILT)
        return is_rebuilt and any(self._is_stale(item) for _, item in _items(value))


@contextlib.contextmanager
def shadowing(holder: object, **attributes: object) -> Iterator[None]:
    """Gives an object these attributes for the length of a block, even if its class is frozen."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)
