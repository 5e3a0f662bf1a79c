"""The path of each module that runs, as the outermost transform's parameters name it."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping

import haiku as hk
import jax

from mpjax._compat import haiku_internals
from mpjax._dtypes import PyTree
from mpjax._rules import Path, Rules, RuleSet, relative


def split(name: str) -> Path:
    return tuple(name.split("/")) if name else ()


@dataclasses.dataclass
class _Lift:
    prefix: Path
    names: frozenset[str]
    arrays: list[weakref.ref[jax.Array]]  # which may be the tracers of a trace that ends sooner
    was_applied: bool = False


class Census:
    """The modules of one call.

    A transform inside it, as in `hk.layer_stack`, names its modules as if it stood alone. Their
    parameters are kept under the name of the `hk.lift` that gave them.
    """

    def __init__(self) -> None:
        self.classes: dict[Path, type | None] = {}
        self.reached: set[Path] = set()  # by a policy: they ran, or one of their submodules did
        self.rules: list[tuple[Rules, Path]] = []
        self._prefixes: dict[object, Path] = {}  # by transform
        self._lifts: list[_Lift] = []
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
        own, alike = set(map(id, jax.tree.leaves(params))), self._alike(frozenset(params or ()))
        same = [lift for lift in alike if any(id(array()) in own for array in lift.arrays)]
        candidates = same or [lift for lift in alike if not lift.was_applied] or alike
        if not candidates:
            return caller
        self._require_same_rules(candidates)
        candidates[-1].was_applied = True
        return candidates[-1].prefix

    def require_all_applied(self) -> None:
        """One that `jit` answered from its cache ran under the rules of another."""
        for lift in (lift for lift in self._lifts if not lift.was_applied):
            self._require_same_rules(self._alike(lift.names))

    def _alike(self, names: frozenset[str]) -> list[_Lift]:
        return [lift for lift in self._lifts if names and lift.names == names]

    def _require_same_rules(self, lifts: list[_Lift]) -> None:
        for rules, root in self.rules:
            sets = [RuleSet(rules, relative(lift.prefix, root)) for lift in lifts]
            if len({(each.progress(), *each.matches(None)) for each in sets}) > 1:
                names = " and ".join(repr("/".join(lift.prefix)) for lift in lifts)
                raise ValueError(
                    f"The rules treat {names} differently, but mpjax cannot tell which of them a "
                    "lifted transform is applied to. Pass each lift's parameters straight to "
                    "`apply`, outside jit, or give each inner transform its own with_policy."
                )

    def lift(self, name: str, caller: Path, run: Callable[[], PyTree]) -> object:
        self._lifting.append(prefix := self._prefix(caller) + split(name))
        try:
            params, state = run()
        finally:
            self._lifting.pop()
        arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
        self._lifts.append(_Lift(prefix, frozenset(params), list(map(weakref.ref, arrays))))
        return params, state

    def _prefix(self, caller: Path) -> Path:
        if (transform := haiku_internals.running_transform()) not in self._prefixes:
            self._prefixes[transform] = self.prefix_for(haiku_internals.parameters(), caller)
            haiku_internals.when_transform_ends(lambda: self._prefixes.pop(transform))
        return self._prefixes[transform]
