"""What mpjax needs of JAX beyond its public interface, named by purpose."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, source_info_util, traceback_util
from jax.extend import linear_util
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import batching

# JAX 0.10 has a separate class for a jaxpr with constants; later versions alias it.
_JAXPR_TYPES = (Jaxpr, getattr(core, "ClosedJaxpr", Jaxpr))
# The parameters in which custom_jvp and custom_vjp equations keep their rules.
FORWARD_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")
BACKWARD_RULE = "bwd"
RULE_PARAMS = (*FORWARD_RULES, BACKWARD_RULE, "out_trees")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))

# Tracebacks and source locations then skip mpjax's frames, as they skip JAX's own.
source_info_util.register_exclusion(_PACKAGE + os.sep)
traceback_util.register_exclusion(_PACKAGE)


def user_stacklevel() -> int:
    """For `warnings.warn`: the nearest caller outside JAX and mpjax."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    is_user = source_info_util.is_user_filename
    return next((level for level, (frame, _) in frames if is_user(frame.f_code.co_filename)), 1)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def body_of(jaxpr: Any) -> Jaxpr:
    """The equations and variables of a jaxpr, with or without constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Any) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def with_body(jaxpr: Any, body: Jaxpr) -> Any:
    """`body`, with the constants and in the form of `jaxpr`."""
    return body if body_of(jaxpr) is jaxpr else jaxpr.replace(jaxpr=body)


def evaluate(jaxpr: Any, *, consts: Sequence[Any] | None = None) -> list[Any]:
    """Runs a jaxpr that has no arguments, on its own constants or on others."""
    return core.eval_jaxpr(body_of(jaxpr), consts_of(jaxpr) if consts is None else consts)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new operations the source line, name scopes and mesh of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):  # noqa: SIM117
        with eqn.ctx.manager:
            yield


def apply_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    with context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def scope_names(eqn: JaxprEqn) -> Iterator[str]:
    """The `jax.named_scope`s around an equation, outermost first, within its own jaxpr."""
    return (entry.name for entry in eqn.source_info.name_stack.stack)


def source_lines(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """The lines outside JAX and mpjax that made an equation, innermost first."""
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    return ((frame.file_name, frame.start_line) for frame in frames)


def scan_operand_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def wrap_rule(rule: Any, around: Callable[..., Any]) -> Any:
    """A stored derivative rule that runs `around(call_rule, *args)` in place of `rule`."""
    return linear_util.wrap_init(
        lambda *args: around(rule.call_wrapped, *args), debug_info=rule.debug_info
    )


@contextlib.contextmanager
def transparent_higher_order_primitives() -> Iterator[None]:
    """Traces remat and custom derivatives to jaxprs, not to JAX's opt-in opaque forms."""
    with contextlib.ExitStack() as stack:
        for name in ("remat3", "custom_jvp3", "custom_vjp3"):
            flag = getattr(config, name, None)
            if flag is not None and flag.value:
                stack.enter_context(flag(False))
        yield


def batched_in_front(axis: Any, value: Any, dim: int | None) -> Any:
    """For batching rules: `value` with the mapped axis first, broadcast if it has none."""
    return batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis)


def current_trace() -> Any:
    return core.trace_ctx.trace


def belongs_to(value: Any, trace: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def is_eager() -> bool:
    return current_trace() is core.eval_trace


def varying_axes(value: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value is known to differ."""
    return frozenset(jax.typeof(value).manual_axis_type.varying)


def is_jax_function(eqn: JaxprEqn, name: str) -> bool:
    """Whether an equation is a call of the `jax.nn` function `name`, with JAX's own derivative."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body = body_of(eqn.params["call_jaxpr"])
    function, _, location = body.debug_info.func_src_info.partition(" at ")
    return (
        function == name
        and location.startswith(os.path.dirname(jax.__file__) + os.sep)
        and all(inner.primitive.name != "custom_jvp_call" for inner in body.eqns)
    )
