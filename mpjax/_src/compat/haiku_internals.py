"""What mpjax needs of Haiku beyond its public interface, named by purpose."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import haiku as hk
from haiku._src import base, lift
from haiku._src.module import NameScopeModule

from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import Function


@contextlib.contextmanager
def hooks(
    *, create: Function, get: Function, get_state: Function, set_state: Function
) -> Iterator[None]:
    """Installs parameter and state hooks, as `hk.custom_creator` and its relatives do.

    Haiku's public versions cannot be entered from outside a transform.
    """
    with (
        base.param_creator_stack(create),
        base.param_getter_stack(get),
        base.state_getter_stack(get_state),
        base.state_setter_stack(set_state),
    ):
        yield


def running_transform() -> object | None:
    """Returns an object that identifies the running `init` or `apply`, or `None` outside one."""
    return base.current_context() if base.inside_transform() else None


def when_transform_ends(callback: Callable[[], object]) -> None:
    base.current_context().add_teardown_callback(callback)


def running_modules() -> list[hk.Module]:
    return [each.module for each in base.current_frame().module_stack]


def lifted_name(module: hk.Module) -> str | None:
    """Returns the name under which an `hk.lift` module stores parameters, or else `None`."""
    return module.prefix_name if isinstance(module, lift.LiftingModule) else None


def is_name_scope(module: hk.Module) -> bool:
    return isinstance(module, NameScopeModule)


def parameters() -> Mapping[str, Mapping[str, PyTree]]:
    return base.current_frame().params


def stored_state(module_name: str, name: str) -> PyTree | None:
    pair: PyTree = (base.current_frame().state or {}).get(module_name, {}).get(name)
    return pair and pair.current


def variables() -> list[object]:
    """The live parameters and state."""
    frame = base.current_frame()
    return [frame.params, frame.state]


def names_taken() -> list[object]:
    """The live counters and sets from which new modules get their names."""
    frame = base.current_frame()
    return [*frame.counter_stack, *frame.used_names_stack]


def allowing_this_trace() -> AbstractContextManager[object]:
    """Returns a context in which `hk.experimental.check_jax_usage` accepts the current trace."""
    return base.push_jax_trace_level()
