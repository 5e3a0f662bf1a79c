"""Keeping Linen's variables valid across a trace that Linen does not know of."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import flax.linen as nn
import jmp
from flax.core import Scope

from mpjax._boundary import widening
from mpjax._compat import flax_internals
from mpjax._dtypes import PyTree
from mpjax._frameworks import Loan
from mpjax._trees import Args, Function, Kwargs

_Dict = dict[str, PyTree]
_ABSENT = object()
_ABSENTS = itertools.repeat(_ABSENT)


class ScopeLoan(Loan):
    """Finds the scopes that a traced call uses, so that their tracers can be replaced afterwards.

    It watches every module that runs, so a sibling or parent that the call closes over is safe too.
    """

    def __init__(self, inputs: Args, policy: jmp.Policy | None) -> None:
        self._keeps_dtypes = widening.keeps_dtypes(policy)
        self._trees: dict[int, _Tree] = {}
        self._undo_setups: list[Callable[[], None]] = []
        self._undo_names: dict[int, tuple[nn.Module, Callable[[], None]]] = {}
        self._places: list[tuple[_Dict, str]] = []
        self._values: list[object] = []
        for known in (*inputs, flax_internals.running_module()):
            if isinstance(known, nn.Module):
                self._watch(known)
        self._watched_throughout = set(self._trees)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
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

    def accounts_for(self, value: PyTree) -> bool:
        """A search of a scope would take in the whole model."""
        return issubclass(type(value), Scope) and _key(value) in self._watched_throughout

    def collect(self, returned: Callable[[object, object], object]) -> object:
        found: list[object] = [self._values, flax_internals.interceptors()]
        for key, tree in self._trees.items():
            for collection, parent, name, old in tree.changes():
                if self._keeps_dtypes and collection != "batch_stats" and old is not _ABSENT:
                    parent[name] = widening.stored_like(old, parent[name])
                self._places.append((parent, name))
                self._values.append(parent[name])
            found += tree.lists() if key in self._watched_throughout else tree.mutable().values()
        return found

    def take_back(self) -> None:
        for (parent, name), value in zip(self._places, self._values, strict=True):
            parent[name] = value

    def _watch(self, module: nn.Module) -> None:
        if module.scope is None:
            return
        if id(module) not in self._undo_names:
            self._undo_names[id(module)] = module, flax_internals.names_undoer(module)
        if (key := _key(module.scope)) not in self._trees:
            self._trees[key] = _Tree(flax_internals.top_scope(module.scope))

    def _intercept(
        self, method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
    ) -> object:
        self._watch(context.module)
        if context.method_name == "setup":
            self._undo_setups.append(flax_internals.setup_undoer(context.module))
        return method(*args, **kwargs)


def _key(scope: Scope) -> int:
    return id(flax_internals.variables_of(flax_internals.top_scope(scope)))


class _Tree:
    """The mutable variables and the random counters of a whole model, as they were."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._counters = _Dicts(scope.rng_counters)
        self._collections = {name: _Dicts(tree) for name, tree in self.mutable().items()}

    def mutable(self) -> _Dict:
        collections = flax_internals.variables_of(self._scope).items()
        is_mutable = self._scope.is_mutable_collection
        return {n: tree for n, tree in collections if is_mutable(n) and isinstance(tree, dict)}

    def lists(self) -> Iterator[object]:
        """The variables that may have been changed in place."""
        return itertools.chain.from_iterable(each.lists for each in self._collections.values())

    def changes(self) -> list[tuple[str, _Dict, str, object]]:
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

    def __init__(self, root: _Dict) -> None:
        self._dicts: list[_Dict] = []
        self.lists: list[object] = []
        level = [root]
        while level:
            self._dicts += level
            values = list(itertools.chain.from_iterable(map(dict.values, level)))
            self.lists += filter(list.__instancecheck__, values)
            level = list(filter(dict.__instancecheck__, values))
        self._copies = list(map(dict.copy, self._dicts))

    def changed(self) -> list[tuple[_Dict, _Dict]]:
        """Each dict that holds other values now, with its copy."""
        differs = map(operator.ne, _ids(self._dicts), _ids(self._copies))
        return list(itertools.compress(zip(self._dicts, self._copies, strict=True), differs))


def _ids(dicts: list[_Dict]) -> Iterator[tuple[int, ...]]:
    return map(tuple, map(functools.partial(map, id), map(dict.values, dicts)))
