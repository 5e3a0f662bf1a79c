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

# Each library has an adapter of the same name in this package. If two adapters could handle an
# object, the earlier one does.
_LIBRARIES = "equinox", "flax.nnx", "flax.linen", "haiku"

# A guard undoes a bad step's changes to state. It takes the gradients and a function that says
# whether given gradients are good, and returns the gradients to use.
Guard: TypeAlias = Callable[[PyTree, Callable[[PyTree], jax.Array]], PyTree]


class Variable(NamedTuple):
    """A parameter, a piece of state or any other leaf of a model."""

    path: Path
    value: PyTree
    is_parameter: bool | None = None  # `None` if its framework does not say
    is_state: bool = False  # whether `for_inference` refuses a call that writes it


class CallState:
    """Keeps a framework's mutable state correct across one call, which mpjax may be tracing.

    A traced call runs the methods from `copy_in` to `note_reached` in order, inside mpjax's trace,
    and then `write_back` outside it. If the call fails or is only inspected, `roll_back` runs
    instead of `write_back`. An untraced call uses only `copy_in`, `running`, `collect` and, if
    anything was copied, `write_back`.
    """

    originals: Mapping[int, object] = {}  # the original of each copy, by the copy's id

    def copy_in(self, leaf: object, pairs: Pairs) -> object:
        """Returns what the call gets for a leaf of its inputs. Copied containers go in `pairs`."""
        return leaf

    def running(self) -> AbstractContextManager[object]:
        """Returns a context to enter around the model's code."""
        return contextlib.nullcontext()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        """Returns the objects that hold the call's writes.

        The caller replaces the tracers and copies inside them in place.

        `returned(new, old)` gives the value to store when the call has written `new` over `old`.
        """
        return None

    def accounts_for(self, value: object) -> bool:
        """Whether `collect` covers all of an object's tracers, so that it need not be searched."""
        return False

    def note_reached(self, found: Sequence[object]) -> None:
        """Receives the objects that outlive the trace, apart from its tracers and the copies."""

    def write_back(self) -> None:
        """Applies the writes to the originals."""

    def roll_back(self) -> None:
        """Undoes what a failed call has changed."""


class Adapter:
    """The interface to one framework.

    A subclass must set `name` and `module_type`, and define `with_policy`. If it generates classes
    that may be pickled, it must define `subclass` too. The other defaults suit a framework whose
    modules are plain pytrees.
    """

    name: str  # describes what `with_policy` takes, for error messages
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
        """Returns an error message and its fix if `fn` only looks callable, or else `None`."""
        return None

    # Paths and parameters

    def variables(self, node: object) -> Iterable[Variable] | None:
        """Returns the variables of a node of this framework, or `None` for a plain pytree."""
        return None

    def with_paths(self, leaf: object) -> object:
        """For audit: makes a stateful object that has no policy mark its modules' paths."""
        return leaf

    def marking_paths(self) -> AbstractContextManager[object]:
        """For audit: returns a context in which modules under no policy mark their paths."""
        return contextlib.nullcontext()

    # Mutable state

    def contents(self, value: object, *, users_only: bool) -> objects.Contents:
        """Returns the parts of a stateful or bound object that may hold arrays.

        With `users_only`, it returns only the parts that the user's code may write to.
        """
        return {} if users_only else objects.contents(value)

    def copier(self, fn: Callable[[PyTree], object]) -> Callable[[object], object]:
        """Returns a function that copies stateful objects, with `fn` applied to their leaves."""
        return lambda value: value

    def new_variable(self, value: jax.Array) -> object:
        """Returns a stateful object that holds one array, and has no metadata."""
        raise NotImplementedError

    def call_state(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> CallState:
        """Returns the state for a new call. With no policy, half arrays are not upcast."""
        return CallState()

    def refusing_training(self) -> AbstractContextManager[object]:
        """Returns a context that raises `Training` if a model changes state or uses an RNG."""
        return contextlib.nullcontext()

    # Gradients

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, upcasts: bool
    ) -> PyTree | None:
        """As `jax.value_and_grad` with `has_aux`, but through the framework's own transform.

        Returns `None` if the arguments do not need that transform.

        With `upcasts`, the half parameters in stateful objects are differentiated in fp32.
        """
        return None

    def guard(self, state: object, primals: Args, inputs: PyTree) -> Guard | None:
        """Returns a `Guard` if the step may change state that a bad step must leave alone.

        It is called before the forward pass, so that the guard can record the old values.
        """
        return None


class Training(Exception):
    """A model did something that it would not do in evaluation. The text says what."""


class ChangesState(Training):
    """The error of `for_inference` adds that a model which writes state cannot be frozen."""


def adapters() -> tuple[Adapter, ...]:
    """Returns the adapter of each framework that has been imported so far."""
    return _load(*filter(sys.modules.get, _LIBRARIES))


@functools.cache
def _load(*libraries: str) -> tuple[Adapter, ...]:
    return tuple(importlib.import_module(f"{__package__}.{name}").ADAPTER for name in libraries)


def folders() -> tuple[str, ...]:
    """Returns the frameworks' source folders, which `audit` skips to find the user's line."""
    libraries = filter(None, (sys.modules.get(name.partition(".")[0]) for name in _LIBRARIES))
    return tuple(os.path.join(folder, "") for each in libraries for folder in each.__path__)


def owner_of(model: object) -> Adapter | None:
    return next((adapter for adapter in adapters() if adapter.owns(model)), None)


def is_stateful(value: object) -> bool:
    """Whether an object holds mutable state by reference, so that a call must work on a copy."""
    return issubclass(type(value), _types(adapters())[0])


def is_bound(value: object) -> bool:
    """Whether an object has one of an adapter's `bound_types`, as every Linen module has."""
    return issubclass(type(value), _types(adapters())[1])


def is_framework_object(value: object) -> bool:
    """Whether an object is stateful or bound, so that only its adapter should look inside."""
    return issubclass(type(value), _types(adapters()))


@functools.cache  # this is called for every leaf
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


def new_variable(like: object, value: jax.Array) -> object:
    """Returns a plain variable of the framework that the stateful object `like` belongs to."""
    return next(a for a in adapters() if isinstance(like, a.stateful_types)).new_variable(value)


def variables(tree: PyTree) -> Iterator[Variable]:
    """Yields a tree's variables and other leaves, with the paths that gradients use."""

    def held_by(node: object) -> Iterable[Variable] | None:
        answers = (adapter.variables(node) for adapter in adapters())
        return next((answer for answer in answers if answer is not None), None)

    for path, node in named_leaves(tree, lambda node: held_by(node) is not None):
        for variable in held_by(node) or [Variable((), node)]:
            yield variable._replace(path=path + variable.path)
