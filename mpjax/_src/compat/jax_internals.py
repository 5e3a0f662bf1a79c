"""What mpjax needs of JAX beyond its public interface, named by purpose."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeAlias, TypeGuard

import jax
from jax._src import config, core, custom_derivatives, sharding_impls, traceback_util
from jax._src.interpreters.ad import LinearizeTrace, fancy_transposes
from jax._src.interpreters.batching import AxisData, BatchTrace, BatchTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTrace, DynamicJaxprTracer
from jax._src.lax import other
from jax._src.nn import functions
from jax._src.ops import special
from jax._src.source_info_util import Transform, is_user_filename, user_frames
from jax.core import AbstractValue, ShapedArray, Trace
from jax.experimental.jet import JetTrace
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, find_top_trace
from jax.interpreters import ad, batching, partial_eval

# JAX 0.10 has a separate class for a jaxpr with constants; later versions alias it.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal
StoredRule: TypeAlias = linear_util.WrappedFun | Callable[..., object]
# The parameters in which equations keep rules that JAX traces only when it needs them.
JAXPR_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk", "transpose_thunk")
PYTHON_RULES = ("bwd", "rule")
BACKWARD_RULES = ("bwd", "transpose_thunk")
LINEAR_RULES = ("jvp_jaxpr_fun", *BACKWARD_RULES)  # they take tangents or cotangents
DERIVATIVE_RULES = (*JAXPR_RULES, "bwd", "out_trees")
ShardingTypeError = core.ShardingTypeError
UNNAMED = core.DebugInfo("mpjax", "mpjax", None, None)  # for a jaxpr that we make
_JAX = os.path.dirname(jax.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__))

# Tracebacks and source locations then skip mpjax's frames, as they skip JAX's own.
source_info_util.register_exclusion(_PACKAGE + os.sep)
traceback_util.register_exclusion(_PACKAGE)


def warn(message: str) -> None:
    """Warns on the line of the nearest caller outside JAX and mpjax."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    level = next((n for n, (frame, _) in frames if is_user_filename(frame.f_code.co_filename)), 2)
    warnings.warn(message, stacklevel=level)


def is_jaxpr(value: object) -> TypeGuard[AnyJaxpr]:
    return isinstance(value, AnyJaxpr)


def body_of(jaxpr: AnyJaxpr) -> Jaxpr:
    """The equations and variables of a jaxpr, with or without constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: AnyJaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def with_body(jaxpr: AnyJaxpr, body: Jaxpr) -> AnyJaxpr:
    """Returns `body` with the constants of `jaxpr`, closed if `jaxpr` is closed."""
    return body if body_of(jaxpr) is jaxpr else jaxpr.replace(jaxpr=body)


def evaluate(jaxpr: AnyJaxpr, *args: object, consts: Sequence[object] | None = None) -> list[Any]:
    """Runs a jaxpr, on its own constants or on others."""
    consts = consts_of(jaxpr) if consts is None else consts
    return jax.core.eval_jaxpr(body_of(jaxpr), consts, *args)


def trace_on_types(fn: Callable[..., Any], avals: Sequence[AbstractValue]) -> ClosedJaxpr:
    """Traces a function of flat arguments with these abstract values, to a closed jaxpr."""
    wrapped = linear_util.wrap_init(fn, debug_info=UNNAMED)
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return ClosedJaxpr(jaxpr, consts)


def trace_like(eqn: JaxprEqn, fn: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    """As `trace_on_types`, with the mesh and the `shard_map` axes of an equation."""
    with as_when_traced(eqn):
        return trace_on_types(fn, avals)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new operations the source line, name scopes and mesh of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):  # noqa: SIM117
        with eqn.ctx.manager:
            yield


def apply_equation(eqn: JaxprEqn, operands: Sequence[object]) -> list[jax.Array]:
    """Runs one equation on these operands, and always returns a list."""
    with context_of(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def scope_names(eqn: JaxprEqn) -> Iterator[str]:
    """The `jax.named_scope`s around an equation, outermost first, within its own jaxpr."""
    return (entry.name for entry in eqn.source_info.name_stack.stack)


def source_lines(eqn: JaxprEqn) -> Iterator[tuple[str, int]]:
    """The lines outside JAX and mpjax that made an equation, innermost first."""
    frames = user_frames(eqn.source_info.traceback)
    return ((frame.file_name, frame.start_line) for frame in frames)


def scan_operand_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def with_more_operands(eqn: JaxprEqn, place: int, atoms: Sequence[Atom]) -> JaxprEqn:
    """Returns a scan, `while`, `cond` or remat with `atoms` inserted as constants at `place`.

    Its jaxprs must already have the matching inputs.
    """
    params, count = dict(params_of(eqn)), len(atoms)
    for name in {"num_consts", "body_nconsts"}.intersection(params):
        params[name] += count
    if "ft_in" in params:
        from jax._src import flattree  # JAX 0.10 has none

        consts, *others = params["ft_in"].unpack()
        params["ft_in"] = flattree.pack((flattree.nones(len(consts) + count), *others))
    if isinstance(flags := params.get("prevent_cse"), tuple):
        params["prevent_cse"] = *flags[:place], *[any(flags)] * count, *flags[place:]
    invars = [*eqn.invars[:place], *atoms, *eqn.invars[place:]]
    return with_params(eqn.replace(invars=invars), params)


def has_no_shardings(eqn: JaxprEqn) -> bool:
    """Whether a call leaves shardings and layouts to the compiler."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    layouts = (*eqn.params.get("in_layouts", ()), *eqn.params.get("out_layouts", ()))
    return all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings) and not any(
        layout is not None for layout in layouts
    )


def hijax_primitive(eqn: JaxprEqn) -> object:
    """The object that defines an equation of JAX's experimental hijax, or `None`."""
    return eqn.params.get("_prim")


def is_hijax(eqn: JaxprEqn) -> bool:
    """Whether JAX will expand the equation into others before it compiles."""
    avals = [atom.aval for atom in eqn.invars]
    return any(aval.is_high for aval in avals) or eqn.primitive.is_high(*avals, **eqn.params)


def expand_hijax(eqn: JaxprEqn, *operands: object) -> list[jax.Array]:
    return jax.tree.leaves(eqn.primitive.to_lojax(*operands, **eqn.params))


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    """The parameters of an equation, or of its hijax primitive."""
    return getattr(hijax_primitive(eqn) or eqn, "params", {})


def with_params(eqn: JaxprEqn, params: dict[str, object]) -> JaxprEqn:
    hijax = hijax_primitive(eqn)
    return eqn.replace(params=params if hijax is None else {"_prim": type(hijax)(**params)})


def wrap_rule(rule: StoredRule, around: Callable[..., object]) -> StoredRule:
    """Returns a custom rule for an equation to store, which calls `around(rule, *args)`."""
    if not isinstance(rule, linear_util.WrappedFun):
        return lambda *args: around(rule, *args)
    return linear_util.wrap_init(
        lambda *args: around(rule.call_wrapped, *args), debug_info=rule.debug_info
    )


@contextlib.contextmanager
def transparent_higher_order_primitives() -> Iterator[None]:
    """Traces scans and custom derivatives to jaxprs, not to JAX's opt-in opaque forms."""
    with contextlib.ExitStack() as stack:
        for name in ("scan3", "custom_jvp3", "custom_vjp3"):
            flag = getattr(config, name, None)
            if flag is not None and flag.value:
                stack.enter_context(flag(False))
        yield


def batched_in_front(axis: AxisData, value: jax.Array, dim: int | None) -> jax.Array:
    """For batching rules: `value` with the mapped axis first, broadcast if it has none."""
    return batching.bdim_at_front(value, dim, axis.size, axis.explicit_mesh_axis)


def current_trace() -> Trace:
    return find_top_trace(())


def belongs_to(value: object, trace: Trace) -> bool:
    """Whether a value is a tracer of this very trace."""
    return isinstance(value, jax.core.Tracer) and value._trace is trace


def is_eager() -> bool:
    """Whether no JAX transformation is running."""
    return current_trace() is core.eval_trace


def varying_axes(value: object) -> frozenset[Hashable]:
    """The `shard_map` axes along which a value is known to differ."""
    return frozenset(jax.typeof(value).manual_axis_type.varying)


def varying_alike(*values: jax.Array) -> Sequence[jax.Array]:
    """The values, typed as varying over the same `shard_map` axes."""
    axes = frozenset().union(*map(varying_axes, values))
    missing = (tuple(axes - varying_axes(value)) for value in values)
    return [
        jax.lax.pcast(value, more, to="varying") if more else value
        for value, more in zip(values, missing, strict=True)
    ]


def has_side_effects(eqn: JaxprEqn) -> bool:
    return len(without_side_effects(eqn.effects)) < len(eqn.effects)


def without_side_effects(effects: Iterable[Any]) -> frozenset[Any]:
    """Returns only the effects that record the use of a named axis, which are harmless."""
    return frozenset(effect for effect in effects if isinstance(effect, core.NamedAxisEffect))


def axis_names() -> tuple[Hashable, ...]:
    """The axes that a `vmap`, `pmap` or `shard_map` around the running code has bound."""
    return core.get_axis_env().axis_names()


def with_these_axes(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a custom rule so that it sees the current named axes when JAX calls it later."""
    sizes = tuple(core.get_axis_env().axis_sizes.items())

    def resumed(*args: Any) -> Any:
        with core.extend_axis_env_nd(sizes):
            return rule(*args)

    return resumed


def has_transpose(eqn: JaxprEqn) -> bool:
    return eqn.primitive in ad.primitive_transposes or eqn.primitive in fancy_transposes


def sharded_as(value: jax.Array, aval: ShapedArray) -> jax.Array:
    """Returns `value`, resharded if needed to the explicit sharding of `aval`."""
    is_same = jax.typeof(value).sharding.spec == aval.sharding.spec
    return value if is_same else jax.sharding.reshard(value, aval.sharding)


def typed_as(value: jax.Array, aval: ShapedArray) -> jax.Array:
    """Gives a replicated value the explicit sharding and the varying axes of `aval`."""
    value, axes = sharded_as(value, aval), tuple(aval.manual_axis_type.varying)
    return jax.lax.pcast(value, axes, to="varying") if axes else value


@contextlib.contextmanager
def as_when_traced(eqn: JaxprEqn) -> Iterator[None]:
    """A context with the mesh and the `shard_map` axes in which an equation was traced."""
    types = (getattr(var.aval, "manual_axis_type", None) for var in eqn.outvars)
    is_checked = any(each and each.varying for each in types)
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        sizes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        with core.extend_axis_env_nd(sizes), config._check_vma(is_checked):
            yield


def is_partly_manual(aval: Any) -> bool:
    """Whether a value is under a `shard_map` that leaves some mesh axes to the compiler."""
    mesh = aval.sharding.mesh
    return 0 < len(mesh.manual_axes) < len(mesh.axis_names)


def is_unreduced(aval: Any) -> bool:
    """Whether each device holds one term of a sum that has yet to be reduced across devices."""
    return bool(aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced)


def defers_a_sum(aval: ShapedArray) -> bool:
    """Whether the value is unreduced, or its cotangent is."""
    return is_unreduced(aval) or bool(aval.sharding.spec.reduced or aval.manual_axis_type.reduced)


def fully_reduced(value: jax.Array) -> jax.Array:
    """Reshards a value so that it is neither reduced nor unreduced, doing any pending sum."""
    aval = jax.typeof(value)
    plain = aval.sharding.spec.update(reduced=frozenset(), unreduced=frozenset())
    return sharded_as(value, aval.update(sharding=aval.sharding.update(spec=plain)))


def reduced_for(scalar: jax.Array, value: jax.Array) -> jax.Array:
    """`scalar`, typed so that it may multiply an unreduced value."""
    aval = jax.typeof(value)
    if axes := aval.sharding.spec.unreduced:
        scalar = jax.reshard(scalar, aval.sharding.update(spec=jax.P(reduced=axes)))
    if axes := aval.manual_axis_type.unreduced:
        scalar = jax.lax.pcast(scalar, tuple(axes), to="reduced")
    return scalar


def has_typed_sharding(aval: AbstractValue) -> bool:
    """Whether a type says how its value is spread: on explicit axes, or under `shard_map`."""
    sharding = getattr(aval, "sharding", None)
    return sharding is not None and bool(sharding.mesh.explicit_axes or sharding.mesh.manual_axes)


def is_under_jet() -> bool:
    """Whether `jax.experimental.jet` is running, which knows only JAX's commonest primitives."""
    return any(isinstance(trace, JetTrace) for trace in _running_traces())


def derivative_order() -> int:
    """How many derivatives are being taken of the code that is running."""
    return sum(isinstance(trace, ad.JVPTrace | LinearizeTrace) for trace in _running_traces())


def tangent_equations() -> list[JaxprEqn]:
    """Inside `jax.vjp`: the equations so far that the backward pass will transpose."""
    trace: Any = current_trace()
    if not isinstance(trace, LinearizeTrace):
        raise NotImplementedError(
            "mpjax needs JAX's direct linearization to scale a loss. Leave the flag "
            "jax_use_direct_linearize at its default."
        )
    return trace.tangent_trace.frame.get_eqns()


def staging() -> Any:
    """The trace of the innermost jaxpr under construction, if there is one."""
    traces = current_trace(), *(getattr(x, "parent_trace", None) for x in _running_traces())
    return next((x for x in traces if isinstance(x, DynamicJaxprTrace)), None)


def staged_equations() -> list[JaxprEqn] | None:
    """The equations so far of the innermost jaxpr under construction, if there is one."""
    return None if (trace := staging()) is None else trace.frame.get_eqns()


@contextlib.contextmanager
def staging_all_or_nothing(ended: Sequence[Trace]) -> Iterator[None]:
    """Takes back what a block has staged if it raises, or leaks a tracer of the `ended` traces.

    Such a leak raises too. JAX would report it only when the finished jaxpr is called. Only
    effects, leaks and their readers are removed, since a cache may hold any other result.
    """
    eqns, consts = staging().frame.tracing_eqns, staging().frame.constvar_to_val
    start = len(eqns)

    def leaked() -> list[Var]:
        return [var for var, x in consts.items() if any(belongs_to(x, each) for each in ended)]

    try:
        yield
        for var in leaked():
            raise core.escaped_tracer_error(consts[var])
    except BaseException:
        gone, staged, eqns[start:] = set(map(id, leaked())), eqns[start:], []
        for eqn in staged:
            reads = (id(x.val) for x in getattr(eqn, "in_tracers", ()))
            if getattr(eqn, "effects", ()) or not gone.isdisjoint(reads):
                gone.update(map(id, eqn.outvars))
            else:
                eqns.append(eqn)
        for var in leaked():
            del consts[var]
        raise


def staged_atoms(values: Sequence[Any]) -> dict[int, Atom] | None:
    """Returns the atom in the jaxpr under construction for each value that has one, by index.

    Returns `None` if a transformation other than `vmap` is running inside that jaxpr's trace.
    """
    if not all(isinstance(trace, BatchTrace) for trace in _running_traces()):
        return None
    while any(isinstance(x, BatchTracer) for x in values):
        values = [x.val if isinstance(x, BatchTracer) else x for x in values]
    return {n: x.val for n, x in enumerate(values) if belongs_to(x, staging())}


def stage(jaxpr: Jaxpr) -> list[jax.Array]:
    """Adds a jaxpr's equations to the jaxpr under construction, and returns their results.

    The inputs of `jaxpr` must be variables of the jaxpr under construction.
    """
    with core.set_current_trace(trace := staging()):
        return evaluate(jaxpr, *(DynamicJaxprTracer(trace, x.aval, x) for x in jaxpr.invars))


def mapped_like(value: object, whole: jax.Array) -> Any:
    """Wraps the batched array `whole` in the same `vmap` tracers and batch axes as `value`."""
    if not isinstance(value, BatchTracer):
        return whole
    return BatchTracer(value._trace, mapped_like(value.val, whole), value.batch_dim)


def _running_traces(until: Any = DynamicJaxprTrace) -> Iterator[Trace]:
    """The running transformations, innermost first, up to a trace of the class `until`.

    By default the search stops at a jaxpr under construction, because that jaxpr may be cached, and
    run later without the transformations around it.
    """
    trace: Trace | None = current_trace()
    while trace is not None and not isinstance(trace, until):
        yield trace
        trace = getattr(trace, "parent_trace", None)


def repetitions() -> frozenset[str]:
    """Which of "vmap" and "loop" stand between the running code and its innermost derivative.

    This looks beyond jaxprs that may be cached, so it may only choose between programs that
    compute the same function.
    """
    found = set()
    for trace in _running_traces(until=ad.JVPTrace | LinearizeTrace):
        if isinstance(trace, BatchTrace):
            found.add("vmap")
        elif isinstance(trace, DynamicJaxprTrace) and trace.frame.debug_info:
            found.update(["loop"] * (trace.frame.debug_info.traced_for in ("scan", "fori_loop")))
    return frozenset(found)


def is_in_a_derivative(eqn: JaxprEqn) -> bool:
    return Transform("jvp") in eqn.source_info.name_stack.stack


def is_in_a_backward_pass(eqn: JaxprEqn) -> bool:
    return Transform("transpose") in eqn.source_info.name_stack.stack


def is_from_jax(jaxpr: AnyJaxpr) -> bool:
    """Whether a jaxpr was traced from JAX's own code. Only used to show users their lines."""
    return body_of(jaxpr).debug_info.func_src_info.partition(" at ")[2].startswith(_JAX)


def is_jax_function(eqn: JaxprEqn, name: str) -> bool:
    """Whether an equation is a call of JAX's function `name`, with JAX's own derivative rule."""
    return (
        eqn.primitive.name == "custom_jvp_call"
        and len(eqn.outvars) == 1  # a transformation may add results
        and body_of(eqn.params["call_jaxpr"]).debug_info.func_name == name
        and _as_written(eqn.params["jvp_jaxpr_fun"]) is _JAX_RULES.get(name)
    )


def _as_written(rule: object) -> object:
    """Unwraps a rule to the function given to `defjvp`, stopping at any unknown wrapper."""
    while isinstance(rule, linear_util.WrappedFun) or _home(rule) in _STAGING_MODULES:
        if isinstance(rule, linear_util.WrappedFun):
            rule = rule.f
        elif len(inner := _enclosed(rule, "fn", "jvp", "jvp_jaxpr_fun", "rule")) == 1:
            rule = inner[0]
        else:
            break
    return rule


def _home(fn: object) -> str | None:
    """The module that defines a function. `functools.wraps` would copy `__module__`."""
    return fn.__globals__.get("__name__") if isinstance(fn, FunctionType) else None


def _enclosed(fn: Any, *names: str) -> list[Any]:
    """The values that a function closes over under any of these names."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return [cell.cell_contents for name, cell in cells if name in names]


def _has_its_own_rule(fn: jax.custom_jvp) -> bool:
    """Whether a function of JAX still has JAX's rule. Guided backprop may replace one."""
    parts = _enclosed(fn.jvp, "jvps") if _home(fn.jvp) == custom_derivatives.__name__ else []
    return all(_home(part) == fn.__module__ for part in (parts[0] if parts else [fn.jvp]))


# These modules wrap a custom rule in another closure each time they stage or transform a call.
_STAGING_MODULES = DynamicJaxprTrace.__module__, custom_derivatives.__name__, __name__
_JAX_RULES = {
    name: fn.jvp
    for module in (functions, other, special)
    for name, fn in vars(module).items()
    if isinstance(fn, jax.custom_jvp) and _has_its_own_rule(fn)
}
