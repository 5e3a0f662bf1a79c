"""Keeping Linen's variables valid across a trace that Linen does not know of."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn

from mpjax._boundary import widening
from mpjax._compat import flax_internals

_ABSENT = object()
_ABSENTS = itertools.repeat(_ABSENT)


class ScopeWatcher:
    """Finds the scopes that a traced call uses, so that their tracers can be replaced afterwards.

    It watches every module that runs, so a sibling or parent that the call closes over is safe too.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._trees: dict[int, _Tree] = {}
        self._undo_setups: list[Callable[[], None]] = []
        self._undo_names: dict[int, tuple[nn.Module, Callable[[], None]]] = {}
        self._places: list[tuple[dict[str, Any], str]] = []
        self._values: list[Any] = []
        for known in filter(None, (*modules, flax_internals.running_module())):
            self._watch(known)
        self._watched_throughout = set(self._trees)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the whole trace."""
        try:
            with nn.intercept_methods(self._intercept):
                yield
        finally:
            # What `setup` left on a module holds tracers, perhaps inside closures.
            for undo in reversed(self._undo_setups):
                undo()

    def roll_back(self) -> None:
        for tree in self._trees.values():
            tree.roll_back()
        for _, undo in self._undo_names.values():
            undo()

    def accounts_for(self, value: Any) -> bool:
        """True for a scope that need not be searched, which would take in the whole model."""
        return flax_internals.is_scope(value) and _key(value) in self._watched_throughout

    def written(self, *, keep_dtypes: bool) -> list[Any]:
        """What may hold new values. Call it inside the trace, last, and `store` outside it."""
        found: list[Any] = [self._values]
        for key, tree in self._trees.items():
            for collection, parent, name, old in tree.changes():
                if keep_dtypes and collection != "batch_stats" and old is not _ABSENT:
                    parent[name] = widening.stored_like(old, parent[name])
                self._places.append((parent, name))
                self._values.append(parent[name])
            found += tree.lists() if key in self._watched_throughout else tree.mutable().values()
        return found

    def store(self) -> None:
        for (parent, name), value in zip(self._places, self._values, strict=True):
            parent[name] = value

    def _watch(self, module: nn.Module) -> None:
        if module.scope is None:
            return
        if id(module) not in self._undo_names:
            self._undo_names[id(module)] = module, flax_internals.names_undoer(module)
        if (key := _key(module.scope)) not in self._trees:
            self._trees[key] = _Tree(flax_internals.top_scope(module.scope))

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        self._watch(context.module)
        if context.method_name == "setup":
            self._undo_setups.append(flax_internals.setup_undoer(context.module))
        return method(*args, **kwargs)


def _key(scope: Any) -> int:
    return id(flax_internals.variables_of(flax_internals.top_scope(scope)))


class _Tree:
    """The mutable variables and the random counters of a whole model, as they were."""

    def __init__(self, scope: Any) -> None:
        self._scope = scope
        self._counters = _Dicts(scope.rng_counters)
        self._collections = {name: _Dicts(tree) for name, tree in self.mutable().items()}

    def mutable(self) -> dict[str, Any]:
        collections = flax_internals.variables_of(self._scope).items()
        is_mutable = self._scope.is_mutable_collection
        return {n: tree for n, tree in collections if is_mutable(n) and isinstance(tree, dict)}

    def lists(self) -> Iterator[Any]:
        """The variables that may have been changed in place."""
        return itertools.chain.from_iterable(each.lists for each in self._collections.values())

    def changes(self) -> list[tuple[str, dict[str, Any], str, Any]]:
        """(collection, dict, key, old value) of each variable that has been written."""
        found = []
        for collection, tree in self.mutable().items():
            known = self._collections.get(collection)
            todo = known.changed() if known else [(tree, {})]
            for now, before in todo:
                differs = map(operator.is_not, now.values(), map(before.get, now, _ABSENTS))
                for name in itertools.compress(now, differs):
                    old = before.get(name, _ABSENT)
                    if isinstance(now[name], dict):
                        todo.append((now[name], old if isinstance(old, dict) else {}))
                    else:
                        found.append((collection, now, name, old))
        return found

    def roll_back(self) -> None:
        for now, before in self._counters.changed():
            now.clear()
            now.update(before)
        # New dicts stay, since the scopes of submodules refer to them.
        for _, parent, name, old in self.changes():
            if old is _ABSENT:
                del parent[name]
            else:
                parent[name] = old


class _Dicts:
    """Nested dicts, and a shallow copy of each.

    A layer can write anywhere in its model, so each layer with a policy of its own must look at all
    of it. No Python code runs for an entry here, which makes that cheap beside tracing the layer.
    """

    def __init__(self, root: dict[Any, Any]) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self.lists: list[Any] = []
        level = [root]
        while level:
            self._dicts += level
            values = list(itertools.chain.from_iterable(map(dict.values, level)))
            self.lists += filter(list.__instancecheck__, values)
            level = list(filter(dict.__instancecheck__, values))
        self._copies = list(map(dict.copy, self._dicts))

    def changed(self) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
        """Each dict that holds other values now, with its copy."""
        differs = map(operator.ne, _ids(self._dicts), _ids(self._copies))
        return list(itertools.compress(zip(self._dicts, self._copies, strict=True), differs))


def _ids(dicts: list[dict[Any, Any]]) -> Iterator[tuple[Any, ...]]:
    return map(tuple, map(functools.partial(map, id), map(dict.values, dicts)))
