"""Casts what Linen modules read and store, and keeps their scopes valid across our trace.

A module reaches its variables through `param` and `variable`, which are replaced on the bound
module while one of its methods runs. Its writes go into the nested dicts of its scope. Linen does
not know of our trace, so `ScopeState` finds those writes and replaces their tracers afterwards.
"""

import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import flax.linen as nn
import jax
import jmp
from flax.core import Scope
from flax.core.scope import Variable
from jax.typing import DTypeLike

from mpjax._src import batchnorm
from mpjax._src.call import upcasting
from mpjax._src.compat import linen_internals
from mpjax._src.compat.linen_internals import model_id
from mpjax._src.frameworks import common, interface
from mpjax._src.rules import Path, is_within
from mpjax._src.util.context import setting
from mpjax._src.util.dtypes import PyTree, upcast
from mpjax._src.util.objects import shadowing
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves

# The paths of new parameters that are yet to be rounded, and the dtype for each.
_unrounded = contextvars.ContextVar[dict[Path, DTypeLike | None]]("unrounded")


def casting_variables(module: nn.Module, dtype: DTypeLike | None) -> AbstractContextManager[None]:
    """Meanwhile new parameters are stored in `dtype`, and half variables may be read as fp32."""
    cls = type(module)

    def param(name: str, init_fn: Function, *args: object, **kwargs: object) -> PyTree:
        draw = _initializer(module, name, init_fn, dtype)
        return upcasting.read_parameters(cls.param(module, name, draw, *args, **kwargs))

    def variable(
        col: str, name: str, init_fn: Function | None = None, *args: object, **kwargs: object
    ) -> object:
        if col == "params" and init_fn is not None:
            init_fn = _initializer(module, name, init_fn, dtype)
        found = cls.variable(module, col, name, init_fn, *args, **kwargs)
        if type(found) is Variable and col != "params":
            found.__class__, vars(found)["owner"] = _CastingVariable, module
        return found

    def get_variable(col: str, *args: PyTree, **kwargs: PyTree) -> object:
        value = cls.get_variable(module, col, *args, **kwargs)
        return upcasting.read_state(value, module) if _is_state(module, col) else value

    def put_variable(col: str, name: str, value: object) -> None:
        old: PyTree = cls.get_variable(module, col, name)
        cls.put_variable(module, col, name, _written(module, col, old, value))

    accessors = param, variable, get_variable, put_variable
    return shadowing(module, **{accessor.__name__: accessor for accessor in accessors})


@contextlib.contextmanager
def rounding_afterwards(module: nn.Module) -> Iterator[None]:
    """Postpones rounding, for a module that transforms its layers' new parameters in `init`."""
    with setting(_unrounded, dict[Path, DTypeLike | None]()) as dtypes:
        yield
    layers = with_field_modules(module)
    for (*path, name), dtype in dtypes.items():
        layer = next(each for each in layers if is_within(tuple(path), each.path))
        tree: PyTree = linen_internals.scope_of(layer).variables()["params"]
        for step in path[len(layer.path) :]:
            tree = tree[step]
        tree[name] = common.rounded(tree[name], _unless_postponed((*path, name), dtype))


def with_field_modules(module: nn.Module) -> list[nn.Module]:
    """Returns the module, and those in its fields at any depth, each once."""
    found, seen = [module], {id(module)}
    for each in found:
        fields = list(linen_internals.fields_of(each).values())
        for leaf in jax.tree.leaves(fields, interface.is_framework_object):
            if isinstance(leaf, nn.Module) and id(leaf) not in seen:
                seen.add(id(leaf))
                found.append(leaf)
    return found


def _initializer(module: nn.Module, name: str, init: Function, dtype: DTypeLike | None) -> Function:
    is_new = not module.has_variable("params", name)  # or Linen only asks for the shape
    now = _unless_postponed((*module.path, name), dtype) if is_new else None
    return common.initializer(init, now)


def _unless_postponed(path: Path, dtype: DTypeLike | None) -> DTypeLike | None:
    """The dtype to round a new parameter to now, or `None` within `rounding_afterwards`."""
    if (waiting := _unrounded.get(None)) is None:
        return dtype
    waiting[path] = dtype
    return None


def _is_state(module: nn.Module, collection: str) -> bool:
    """False for parameters, and for running averages, which become fp32: half ones would stall."""
    is_average = collection == "batch_stats" and not isinstance(module, nn.SpectralNorm)
    return collection != "params" and not is_average


def _written(module: nn.Module, collection: str, old: PyTree, new: PyTree) -> PyTree:
    """The value to store when a module writes `new` over `old`."""
    if _is_state(module, collection):
        new = upcasting.written_state(old, new, module)
    elif collection == "batch_stats" and isinstance(module, nn.BatchNorm) and old is not None:
        new = jax.tree.map(batchnorm.last_finite, new, old)
    return batchnorm.marked(new, old) if collection == "batch_stats" else new


class _CastingVariable(Variable[PyTree]):
    """What `self.variable` returns under a policy: it casts on reading and on writing."""

    owner: nn.Module

    @property
    def value(self) -> object:
        value = Variable.value.fget(self)  # type: ignore[attr-defined]
        if _is_state(self.owner, self.collection):
            return upcasting.read_state(value, self.owner)
        # A checkpoint may hold half statistics.
        return map_leaves(upcast, value) if isinstance(self.owner, nn.BatchNorm) else value

    @value.setter
    def value(self, new: PyTree) -> None:
        old = Variable.value.fget(self)  # type: ignore[attr-defined]
        Variable.value.fset(self, _written(self.owner, self.collection, old, new))  # type: ignore[attr-defined]


# Keeping scopes valid across a trace

_Dict = dict[str, PyTree]
_ABSENT = object()
_ABSENTS = itertools.repeat(_ABSENT)


class ScopeState(interface.CallState):
    """Finds the scopes that a traced call uses, so that their tracers can be replaced afterwards.

    It watches every module that runs, so a sibling or parent that the call closes over is safe too.
    """

    def __init__(self, inputs: Args, policy: jmp.Policy | None) -> None:
        self._keeps_dtypes = upcasting.applies_to(policy)
        self._models: dict[int, _ModelSnapshot] = {}
        self._undo_setups = contextlib.ExitStack()
        self._undo_names: dict[int, tuple[nn.Module, Callable[[], None]]] = {}
        self._places: list[tuple[_Dict, str]] = []  # the dict and key of each write
        self._values: list[object] = []  # what was written there
        for known in (*inputs, linen_internals.running_module()):
            if isinstance(known, nn.Module):
                self._watch(known)
        self._watched_throughout = set(self._models)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # What `setup` leaves on a module holds tracers, perhaps inside closures.
        with self._undo_setups, nn.intercept_methods(self._intercept):
            yield

    def roll_back(self) -> None:
        for model in self._models.values():
            model.roll_back()
        for _, undo in self._undo_names.values():
            undo()

    def accounts_for(self, value: PyTree) -> bool:
        """True for the model's own scopes, a search of which would take in all its variables."""
        return issubclass(type(value), Scope) and model_id(value) in self._watched_throughout

    def collect(self, returned: Callable[[object, object], object]) -> object:
        found: list[object] = [self._values, linen_internals.interceptors()]
        for key, model in self._models.items():
            for collection, parent, name, old in model.changes():
                if self._keeps_dtypes and collection != "batch_stats" and old is not _ABSENT:
                    parent[name] = upcasting.stored_like(old, parent[name])
                self._places.append((parent, name))
                self._values.append(parent[name])
            found += model.lists() if key in self._watched_throughout else model.mutable().values()
        return found

    def write_back(self) -> None:
        for (parent, name), value in zip(self._places, self._values, strict=True):
            parent[name] = value

    def _watch(self, module: nn.Module) -> None:
        if module.scope is None:
            return
        if id(module) not in self._undo_names:
            self._undo_names[id(module)] = module, linen_internals.names_undoer(module)
        if (key := model_id(module.scope)) not in self._models:
            self._models[key] = _ModelSnapshot(linen_internals.top_scope(module.scope))

    def _intercept(
        self, method: Function, args: Args, kwargs: Kwargs, context: nn.module.InterceptorContext
    ) -> object:
        self._watch(context.module)
        if context.method_name == "setup":
            self._undo_setups.callback(linen_internals.setup_undoer(context.module))
        return method(*args, **kwargs)


class _ModelSnapshot:
    """The mutable variables and the random counters of a whole model, as they were."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._counters = _Dicts(scope.rng_counters)
        self._collections = {name: _Dicts(tree) for name, tree in self.mutable().items()}

    def mutable(self) -> _Dict:
        """Returns the live collections that the call may write to."""
        collections = linen_internals.variables_of(self._scope).items()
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
