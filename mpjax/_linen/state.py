"""Keeping Linen's variables valid across a trace that Linen does not know of."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax

from mpjax._compat import flax_internals, jax_internals
from mpjax._dtypes import cast, is_float


class ScopeWatcher:
    """Finds the variables that a traced call writes, to replace their tracers afterwards.

    It watches every module that runs, so a sibling or parent that the call closes over is safe too.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self._scopes: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._undo_setups: list[Callable[[], None]] = []
        self._written: list[tuple[dict[str, Any], str]] = []
        for known in (module, flax_internals.running_module()):
            if known is not None:
                self._watch(known)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the whole trace. If that fails, the variables are as they were."""
        try:
            with nn.intercept_methods(self._intercept):
                yield
        except BaseException:
            self.roll_back()
            raise
        finally:
            # What `setup` left on a module holds tracers, perhaps inside closures.
            for undo in reversed(self._undo_setups):
                undo()

    def roll_back(self) -> None:
        for scope, before in self._scopes.values():
            for path, parent, name in list(_entries(scope)):
                if path in before:
                    parent[name] = before[path]
                else:
                    del parent[name]

    def written(self) -> list[Any]:
        """The new values. Call it inside the trace, last."""
        trace, values = jax_internals.current_trace(), []
        for scope, before in self._scopes.values():
            for path, parent, name in _entries(scope):
                new, old = parent[name], before.get(path)
                if new is old:
                    continue
                if any(jax_internals.belongs_to(leaf, trace) for leaf in jax.tree.leaves(new)):
                    self._written.append((parent, name))
                    values.append(new if path[0] == "batch_stats" else _in_dtypes_of(old, new))
        return values

    def write(self, values: list[Any]) -> None:
        for (parent, name), value in zip(self._written, values, strict=True):
            parent[name] = value

    def _watch(self, module: nn.Module) -> None:
        if module.scope is None:
            return
        scope = flax_internals.top_scope(module.scope)
        key = id(flax_internals.variables_of(scope))
        if key not in self._scopes:
            self._scopes[key] = (
                scope,
                {path: parent[name] for path, parent, name in _entries(scope)},
            )

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        self._watch(context.module)
        if context.method_name == "setup":
            self._undo_setups.append(flax_internals.setup_undoer(context.module))
        return method(*args, **kwargs)


def _entries(scope: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any], str]]:
    """(path, dict, key) of each mutable variable."""
    collections = flax_internals.variables_of(scope).items()
    todo: list[Any] = [
        ((name,), tree) for name, tree in collections if scope.is_mutable_collection(name)
    ]
    while todo:
        path, tree = todo.pop()
        for name, value in tree.items():
            if isinstance(value, dict):
                todo.append(((*path, name), value))
            else:
                yield (*path, name), tree, name


def _in_dtypes_of(old: Any, new: Any) -> Any:
    if old is None or len({jax.tree.structure(old), jax.tree.structure(new)}) > 1:
        return new
    return jax.tree.map(lambda a, b: cast(b, a.dtype) if is_float(a) else b, old, new)


@contextlib.contextmanager
def shadowing(bound: Any, **attributes: Any) -> Iterator[None]:
    """Changes attributes of a bound module or its scope, which `apply` made, for one call."""
    own = vars(bound)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
