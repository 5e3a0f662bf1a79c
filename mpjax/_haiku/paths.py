"""The path of each module that runs, as the outermost transform's parameters name it."""

from collections.abc import Callable, Mapping

import haiku as hk
import jax

from mpjax._compat import haiku_internals
from mpjax._dtypes import PyTree
from mpjax._rules import Path


def split(name: str) -> Path:
    return tuple(name.split("/")) if name else ()


class Census:
    """The modules of one call.

    A transform inside it, as in `hk.layer_stack`, names its modules as if it stood alone. Their
    parameters are kept under the name of the `hk.lift` that gave them.
    """

    def __init__(self) -> None:
        self.classes: dict[Path, type | None] = {}
        self._prefixes: dict[object, Path] = {}  # by transform
        self._lifts: list[tuple[Path, Mapping[str, PyTree]]] = []
        self._lifting: list[Path] = []

    def path_of(self, module: hk.Module, caller: Path) -> Path:
        """Notes it too, with the modules around it, which may still be in `__init__`."""
        for each in (*haiku_internals.running_modules(), module):
            if hasattr(each, "module_name"):
                path = self._prefix(caller) + split(each.module_name)
                self.classes[path] = type(each)
        return path

    def prefix_for(self, params: Mapping[str, PyTree] | None, caller: Path) -> Path:
        """Of a transform that is about to run on these parameters."""
        if self._lifting:
            return self._lifting[-1]
        own = set(map(id, jax.tree.leaves(params)))
        alike = [lift for lift in reversed(self._lifts) if params and set(lift[1]) == set(params)]
        same = [lift for lift in alike if not own.isdisjoint(map(id, jax.tree.leaves(lift[1])))]
        return next((prefix for prefix, _ in same or alike), caller)

    def lift(self, name: str, caller: Path, run: Callable[[], PyTree]) -> object:
        self._lifting.append(prefix := self._prefix(caller) + split(name))
        try:
            params, state = run()
        finally:
            self._lifting.pop()
        self._lifts.append((prefix, params))
        return params, state

    def _prefix(self, caller: Path) -> Path:
        if (transform := haiku_internals.running_transform()) not in self._prefixes:
            self._prefixes[transform] = self.prefix_for(haiku_internals.parameters(), caller)
        return self._prefixes[transform]
