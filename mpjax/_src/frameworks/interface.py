"""What a framework must tell mpjax, and how the rest of the package asks.

A framework's objects are of three kinds. Most are plain pytrees. Stateful objects, such as NNX
modules, hold mutable state by reference, so a call under a policy works on copies of them. Bound
objects, such as Linen's scopes, belong to a model that is running, and are never copied.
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

from mpjax._src.frameworks import tags
from mpjax._src.rules import GivenPolicy, Path
from mpjax._src.util import objects, subclasses
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, map_leaves, named_leaves

# Each has an adapter of the same name in this package. Where two could answer, the first does.
_LIBRARIES = "equinox", "flax.nnx", "flax.linen", "haiku"

# Takes the gradients and a test of whether some are good, and returns the gradients to use.
Guard: TypeAlias = Callable[[PyTree, Callable[[PyTree], jax.Array]], PyTree]


class Variable(NamedTuple):
    """A parameter, a piece of state or any other leaf of a model."""

    path: Path
    value: PyTree
    is_parameter: bool | None = None  # `None` if its framework does not say
    is_state: bool = False  # whether a call that changes it has changed the model


class CallState:
    """Keeps a framework's mutable state right across one call, which may run in a trace of ours.

    The methods are called in this order. Only the last two are called outside that trace.
    """

    originals: Mapping[int, object] = {}  # by the id of each copy that `copy_in` has made

    def copy_in(self, leaf: object, pairs: Pairs) -> object:
        """Returns what the call gets for a leaf of its inputs. Copied containers go in `pairs`."""
        return leaf

    def running(self) -> AbstractContextManager[object]:
        """Returns a context to enter around the model's code."""
        return contextlib.nullcontext()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        """Returns whatever holds the call's writes. Its tracers and copies are replaced in place.

        `returned(new, old)` gives a value that was written over another as it is to be stored.
        """
        return None

    def accounts_for(self, value: object) -> bool:
        """Whether an object need not be searched for tracers, since `collect` has them all."""
        return False

    def note_reached(self, found: Sequence[object]) -> None:
        """Receives all the objects that outlive the trace."""

    def write_back(self) -> None:
        """Applies the writes to the originals."""

    def roll_back(self) -> None:
        """Undoes what a failed call has changed."""


class Adapter:
    """One framework. It must set the first two attributes and define `with_policy`.

    The other defaults suit a framework whose modules are plain pytrees.
    """

    name: str  # of what `with_policy` takes, for error messages
    module_type: type  # the base class of its modules
    stateful_types: tuple[type, ...] = ()
    bound_types: tuple[type, ...] = ()

    # Policies

    def with_policy(self, model: PyTree, given: GivenPolicy) -> object:
        raise NotImplementedError

    def subclass(self, cls: type, tag: tags.Tag) -> type:
        """Returns the generated class with this tag, for loading a pickle that holds one."""
        raise NotImplementedError

    def owns(self, model: object) -> bool:
        return issubclass(subclasses.class_of(model), self.module_type)

    def given_policy(self, model: object) -> GivenPolicy | None:
        return tags.given_policy(model)

    def bridged_types(self, model: object) -> tuple[type, ...]:
        """Returns more base classes that rules may name, if a model mixes two frameworks."""
        return ()

    def why_not_callable(self, fn: object) -> str | None:
        """Returns the cause and the repair, for an object that only looks like a function."""
        return None

    # Paths and parameters

    def variables(self, node: object) -> Iterable[Variable] | None:
        """Returns what a node holds, if it is this framework's and its pytree would not say."""
        return None

    def with_paths(self, leaf: object) -> object:
        """For audit: makes a stateful object that has no policy mark its modules' paths."""
        return leaf

    def marking_paths(self) -> AbstractContextManager[object]:
        """For audit: returns a context in which modules under no policy mark their paths."""
        return contextlib.nullcontext()

    # Mutable state

    def contents(self, value: object, *, users_only: bool) -> objects.Contents:
        """Where a stateful or bound object may hold arrays, or only where its user may write."""
        return {} if users_only else objects.contents(value)

    def copier(self, fn: Callable[[PyTree], object]) -> Callable[[object], object]:
        """Returns a function that copies stateful objects, with `fn` applied to their leaves."""
        return lambda value: value

    def call_state(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> CallState:
        """Begins a call. Without a policy, it gets half arrays as they are stored."""
        return CallState()

    def refusing_training(self) -> AbstractContextManager[object]:
        """For `for_inference`: raises `Training` if a model changes its state or draws numbers."""
        return contextlib.nullcontext()

    # Gradients

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, upcasts: bool
    ) -> PyTree | None:
        """As `jax.value_and_grad` with `has_aux`, if the arguments need the framework's own.

        With `upcasts`, the half parameters in stateful objects are differentiated in fp32.
        """
        return None

    def guard(self, state: object, primals: Args, inputs: PyTree) -> Guard | None:
        """Called before the forward pass, if that may change what a bad step must leave alone."""
        return None


class Training(Exception):
    """A model did something that it would not do in evaluation. The text says what."""

    def __init__(self, text: str, *, changes_state: bool) -> None:
        super().__init__(text)
        self.changes_state = changes_state


def adapters() -> tuple[Adapter, ...]:
    """Returns the adapter of each framework that has been imported so far."""
    return _load(*filter(sys.modules.get, _LIBRARIES))


@functools.cache
def _load(*libraries: str) -> tuple[Adapter, ...]:
    return tuple(importlib.import_module(f"{__package__}.{name}").ADAPTER for name in libraries)


def folders() -> tuple[str, ...]:
    """Returns where the frameworks' source is, which a report skips on its way to the user's."""
    libraries = filter(None, (sys.modules.get(name.partition(".")[0]) for name in _LIBRARIES))
    return tuple(os.path.join(folder, "") for each in libraries for folder in each.__path__)


def owner_of(model: object) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.owns(model)), None)


def is_stateful(value: object) -> bool:
    """Whether an object holds mutable state by reference, so that a call must work on a copy."""
    return issubclass(type(value), _types(adapters())[0])


def is_bound(value: object) -> bool:
    """Whether an object belongs to a model that is running."""
    return issubclass(type(value), _types(adapters())[1])


def is_framework_object(value: object) -> bool:
    """Whether an object is stateful or bound, so that only its adapter should look inside."""
    return issubclass(type(value), _types(adapters()))


@functools.cache  # it is asked for every leaf
def _types(loaded: tuple[Adapter, ...]) -> tuple[tuple[type, ...], tuple[type, ...]]:
    return sum((a.stateful_types for a in loaded), ()), sum((a.bound_types for a in loaded), ())


def contents(value: object, *, users_only: bool = False) -> objects.Contents:
    """As `objects.contents`, but an adapter answers for its own objects."""
    for adapter in adapters():
        if issubclass(type(value), (adapter.stateful_types, adapter.bound_types)):
            return adapter.contents(value, users_only=users_only)
    return objects.contents(value)


@contextlib.contextmanager
def entering(contexts: Iterable[AbstractContextManager[object]]) -> Iterator[None]:
    """Enters several contexts, such as one from each adapter."""
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def map_arrays(fn: Callable[[PyTree], object], tree: PyTree) -> PyTree:
    """Maps over a tree, in which each stateful object is one leaf."""
    return map_leaves(fn, tree, is_stateful)


def map_state(fn: Callable[[PyTree], object], tree: PyTree) -> PyTree:
    """Maps over a tree and over copies of the stateful objects in it."""
    copiers = [(adapter.stateful_types, adapter.copier(fn)) for adapter in adapters()]

    def mapped(leaf: object) -> object:
        return next((copy for types, copy in copiers if isinstance(leaf, types)), fn)(leaf)

    return map_leaves(mapped, tree, is_stateful, keep_unchanged=False)


def variables(tree: PyTree) -> Iterator[Variable]:
    """Yields every framework's variables and all other leaves, with their gradients' paths."""

    def held_by(node: object) -> Iterable[Variable] | None:
        answers = (adapter.variables(node) for adapter in adapters())
        return next((answer for answer in answers if answer is not None), None)

    for path, node in named_leaves(tree, lambda node: held_by(node) is not None):
        for variable in held_by(node) or [Variable((), node)]:
            yield variable._replace(path=path + variable.path)
