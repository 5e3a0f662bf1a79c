"""What a framework must tell mpjax, and how the rest of the package asks.

Nothing here names a framework. `_adapters/<library>.py` is imported once `<library>` has been.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

import jax
import jmp

from mpjax._src.rules import Carried, Path, RulesLike
from mpjax._src.util import objects as objects_lib
from mpjax._src.util import subclasses
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.objects import Contents
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, map_leaves, path_of

# From the gradients, and a test of whether some are good, to the result.
Guard: TypeAlias = Callable[[PyTree, Callable[[PyTree], jax.Array]], PyTree]


class Variable(NamedTuple):
    path: Path
    value: PyTree
    is_parameter: bool | None = None  # `None` if its framework does not say
    is_state: bool = False  # whether a call that changes it has changed the model


class Loan:
    """A framework's mutable state, lent to one call that may run in a trace of ours.

    The methods are called in this order. Only the last two are called outside that trace.
    """

    originals: Mapping[int, object] = {}  # by the id of each copy that `lend` has made

    def lend(self, leaf: object, pairs: Pairs) -> object:
        """What the call gets for a leaf of its inputs. Containers that are copied go in `pairs`."""
        return leaf

    def running(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        """Whatever holds the call's writes. Its tracers and copies will be replaced in place.

        `returned(new, old)` gives a value that was written over another as it is to be stored.
        """
        return None

    def accounts_for(self, value: object) -> bool:
        """Whether an object need not be searched for tracers, since `collect` has them all."""
        return False

    def note_reached(self, objects: Sequence[object]) -> None:
        """All the objects that outlive the trace."""

    def take_back(self) -> None:
        """Applies the writes to the originals."""

    def roll_back(self) -> None:
        """Leaves no mark of the call."""


class Adapter:
    """The first three methods are required. The defaults suit a framework of plain pytrees."""

    name: str  # of what `with_policy` takes, for error messages

    def owns(self, model: object) -> bool:
        raise NotImplementedError

    def with_policy(self, model: object, policy: jmp.Policy, rules: RulesLike | None) -> object:
        raise NotImplementedError

    def carried_by(self, model: object) -> Carried | None:
        return subclasses.carried_by(model)

    def why_not_callable(self, fn: object) -> str | None:
        """The cause and the repair, for an object that only looks like a function."""
        return None

    # Paths and parameters

    def variables(self, node: object) -> Iterable[Variable] | None:
        """What a node holds, if it is this framework's and its pytree would not say."""
        return None

    def with_paths(self, leaf: object) -> object:
        """For audit: a lent object without a policy, made to mark its modules' paths."""
        return leaf

    def marking_paths(self) -> AbstractContextManager[object]:
        """For audit: meanwhile, modules that run under no policy mark their paths."""
        return contextlib.nullcontext()

    # State

    lent_types: tuple[type, ...] = ()  # they hold state by reference, so a call gets copies
    bound_types: tuple[type, ...] = ()  # they belong to a model that is running

    def contents(self, value: object, *, users_only: bool) -> Contents:
        """Where an object of those types may hold arrays, or only where its user may write."""
        return {} if users_only else objects_lib.contents(value)

    def copier(self, fn: Callable[[PyTree], object]) -> Callable[[object], object]:
        """Copies lent objects with `fn` applied to their leaves. What is shared stays so."""
        return lambda value: value

    def loan(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> Loan:
        """Without a policy, half arrays are lent as they are stored."""
        return Loan()

    def refusing_training(self) -> AbstractContextManager[object]:
        """For `for_inference`: raises `Training` if a model changes its state or draws numbers."""
        return contextlib.nullcontext()

    # Gradients

    def value_and_grad(
        self, fn: Function, argnums: object, args: Args, kwargs: Kwargs, *, widens: bool
    ) -> PyTree | None:
        """As `jax.value_and_grad` with `has_aux`, if the arguments need the framework's own.

        With `widens`, the half parameters in lent objects are differentiated in fp32.
        """
        return None

    def guard(self, state: object, primals: Args, inputs: PyTree) -> Guard | None:
        """Called before the forward pass, if that may change what a bad step must leave alone."""
        return None


class Training(Exception):
    """Its text says what a model did that it would not do in evaluation."""

    def __init__(self, text: str, *, changes_state: bool) -> None:
        super().__init__(text)
        self.changes_state = changes_state


class _Loaded(NamedTuple):
    adapters: tuple[Adapter, ...]
    lent_types: tuple[type, ...]
    bound_types: tuple[type, ...]


_LIBRARIES = {"equinox": "equinox", "flax": "flax.adapters", "haiku": "haiku"}


@functools.cache
def _load(*libraries: str) -> _Loaded:
    modules = (importlib.import_module(f"{__package__}.{_LIBRARIES[name]}") for name in libraries)
    found = tuple(adapter for module in modules for adapter in module.ADAPTERS)
    lent = tuple(cls for adapter in found for cls in adapter.lent_types)
    return _Loaded(found, lent, tuple(cls for adapter in found for cls in adapter.bound_types))


def _loaded() -> _Loaded:
    return _load(*filter(sys.modules.get, _LIBRARIES))


def adapters() -> tuple[Adapter, ...]:
    return _loaded().adapters


def folders() -> tuple[str, ...]:
    """Where the frameworks' own lines are, which a report skips on its way to the user's."""
    libraries = filter(None, map(sys.modules.get, _LIBRARIES))
    return tuple(os.path.join(folder, "") for each in libraries for folder in each.__path__)


def owner_of(model: object) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.owns(model)), None)


def is_lent(value: object) -> bool:
    return issubclass(type(value), _loaded().lent_types)


def is_bound(value: object) -> bool:
    return issubclass(type(value), _loaded().bound_types)


def contents(value: object, *, users_only: bool = False) -> Contents:
    """As `_objects.contents`, but a framework speaks for its own objects."""
    for adapter in adapters():
        if issubclass(type(value), (adapter.lent_types, adapter.bound_types)):
            return adapter.contents(value, users_only=users_only)
    return objects_lib.contents(value)


@contextlib.contextmanager
def entering(contexts: Iterable[AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def map_arrays(fn: Callable[[PyTree], object], tree: PyTree) -> PyTree:
    """Maps over a tree without entering lent objects: what they hold is state."""
    return map_leaves(fn, tree, is_lent)


def map_state(fn: Callable[[PyTree], object], tree: PyTree) -> PyTree:
    """Maps over a tree and over copies of the lent objects in it."""
    copiers = [(adapter.lent_types, adapter.copier(fn)) for adapter in adapters()]

    def mapped(leaf: object) -> object:
        return next((copy for types, copy in copiers if isinstance(leaf, types)), fn)(leaf)

    return map_leaves(mapped, tree, is_lent, keep_unchanged=False)


def variables(tree: PyTree) -> Iterator[Variable]:
    """Those of every framework, and the other leaves, with the paths that their gradients have."""

    def held_by(node: object) -> Iterable[Variable] | None:
        answers = (adapter.variables(node) for adapter in adapters())
        return next((answer for answer in answers if answer is not None), None)

    for keys, node in jax.tree.leaves_with_path(tree, lambda node: held_by(node) is not None):
        for variable in held_by(node) or [Variable((), node)]:
            yield variable._replace(path=path_of(keys) + variable.path)
