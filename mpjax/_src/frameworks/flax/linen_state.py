"""Casts what Linen modules read and store, and keeps their scopes valid across mpjax's trace.

A module reaches its variables through `param`, `variable`, `get_variable` and `put_variable`. All
four are replaced on the bound module while one of its methods runs. The module's writes go into the
nested dicts of its scope. Linen does not know of mpjax's trace, so `ScopeState` finds those writes
and replaces their tracers with real values afterwards.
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
    """Returns a context in which a module casts its variables as it reads and writes them.

    Inside the context, new parameters are stored in `dtype`, and half variables may be read as
    fp32.
    """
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
        return upcasting.read_state(value, module) if _keeps_stored_dtype(module, col) else value

    def put_variable(col: str, name: str, value: object) -> None:
        old: PyTree = cls.get_variable(module, col, name)
        cls.put_variable(module, col, name, _written(module, col, old, value))

    accessors = param, variable, get_variable, put_variable
    return shadowing(module, **{accessor.__name__: accessor for accessor in accessors})


@contextlib.contextmanager
def rounding_afterwards(module: nn.Module) -> Iterator[None]:
    """Delays the rounding of new parameters to their storage dtype until the context ends.

    This is for a module, such as `WeightNorm`, that transforms its layers' new parameters in
    `init`.
    """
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
    """Returns the module and all modules held in its fields at any depth, each once."""
    found, seen = [module], {id(module)}
    for each in found:
        fields = list(linen_internals.fields_of(each).values())
        for leaf in jax.tree.leaves(fields, interface.is_framework_object):
            if isinstance(leaf, nn.Module) and id(leaf) not in seen:
                seen.add(id(leaf))
                found.append(leaf)
    return found


def _initializer(module: nn.Module, name: str, init: Function, dtype: DTypeLike | None) -> Function:
    """Wraps a parameter's initializer, so that a new parameter is rounded to `dtype`."""
    # If the parameter exists, Linen calls the initializer only to check the stored shape.
    is_new = not module.has_variable("params", name)
    now = _unless_postponed((*module.path, name), dtype) if is_new else None
    return common.initializer(init, now)


def _unless_postponed(path: Path, dtype: DTypeLike | None) -> DTypeLike | None:
    """Returns `dtype`, or inside `rounding_afterwards` saves it for later and returns `None`."""
    if (waiting := _unrounded.get(None)) is None:
        return dtype
    waiting[path] = dtype
    return None


def _keeps_stored_dtype(module: nn.Module, collection: str) -> bool:
    """Whether a collection is ordinary state, whose writes keep the stored dtype.

    Parameters are not such state. Nor are running averages, which become fp32 because small updates
    would round away in half precision. `SpectralNorm`'s `batch_stats` are not averages.
    """
    is_average = collection == "batch_stats" and not isinstance(module, nn.SpectralNorm)
    return collection != "params" and not is_average


def _written(module: nn.Module, collection: str, old: PyTree, new: PyTree) -> PyTree:
    """Returns the value to store when a module writes `new` over `old`."""
    if _keeps_stored_dtype(module, collection):
        new = upcasting.written_state(old, new, module)
    elif collection == "batch_stats" and isinstance(module, nn.BatchNorm) and old is not None:
        new = jax.tree.map(batchnorm.last_finite, new, old)
    # The mark lets `mpjax.grad` restore the old statistics after a step with bad gradients.
    return batchnorm.marked(new, old) if collection == "batch_stats" else new


class _CastingVariable(Variable[PyTree]):
    """What `self.variable` returns under a policy: it casts on reading and on writing."""

    owner: nn.Module

    @property
    def value(self) -> object:
        value = Variable.value.fget(self)  # type: ignore[attr-defined]
        if _keeps_stored_dtype(self.owner, self.collection):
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
        # The attributes that `setup` assigns hold tracers, perhaps inside closures, so each `setup`
        # is undone when the trace ends.
        with self._undo_setups, nn.intercept_methods(self._intercept):
            yield

    def roll_back(self) -> None:
        for model in self._models.values():
            model.roll_back()
        for _, undo in self._undo_names.values():
            undo()

    def accounts_for(self, value: PyTree) -> bool:
        """Whether `value` is a scope of a model that was already running when the call began.

        `collect` reports the writes to such a scope. Searching the scope for tracers would visit
        every variable of the model.
        """
        return issubclass(type(value), Scope) and model_id(value) in self._watched_throughout

    def collect(self, returned: Callable[[object, object], object]) -> object:
        """Records each variable that the call wrote, and returns the objects that may hold tracers.

        Unless the policy has `params=keep`, each written value is first cast back to the dtype of
        the old one. Values in `batch_stats` are not cast here.
        """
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
    """A record of a whole model's mutable variables and RNG counters, to detect or undo writes."""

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
        """Returns the variables that are Python lists, which a call may have changed in place."""
        return itertools.chain.from_iterable(each.lists for each in self._collections.values())

    def changes(self) -> list[tuple[str, _Dict, str, object]]:
        """Returns (collection, dict, key, old value) for each variable that has been written."""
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
    """A tree of nested dicts, with a shallow copy of each dict to compare against later.

    A layer can write anywhere in its model, so each layer with a policy of its own must check all
    of the model's variables. The loops over entries use `map`, `filter` and `itertools`, which run
    in C, so the check is cheap compared with tracing the layer.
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
        """Returns each dict whose values have changed, paired with its earlier copy."""
        differs = map(operator.ne, _ids(self._dicts), _ids(self._copies))
        return list(itertools.compress(zip(self._dicts, self._copies, strict=True), differs))


def _ids(dicts: list[_Dict]) -> Iterator[tuple[int, ...]]:
    return map(tuple, map(functools.partial(map, id), map(dict.values, dicts)))
