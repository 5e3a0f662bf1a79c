"""Equations that hold jaxprs, such as `jit`, `scan` and `custom_vjp`. All are "calls" here.

This module finds a call's jaxprs, matches their inputs and outputs with the call's operands and
results, and searches them for matmuls, effects and custom derivative rules.
"""

import enum
import functools
import operator
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import equations, kinds
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region

Fact = TypeVar("Fact", bound=enum.Flag)


# For each mpjax primitive that holds a Python function: how to get that function's equations.
HIDDEN_EQUATIONS: dict[Primitive, Callable[[JaxprEqn], Iterable[JaxprEqn]]] = {}

# The names of the loops, branches and calls around an equation, and then of its own primitive.
Nesting: TypeAlias = tuple[str, ...]
F = TypeVar("F", bound=Callable[..., object])
_OURS = "mpjax.rule"
_RULES = frozenset({*jax_internals.JAXPR_RULES, *jax_internals.PYTHON_RULES})
# JAX's custom rules for these functions are pure and are true derivatives, so passes may move them.
_PLAIN_FUNCTIONS = "_softmax", "logaddexp", "relu", "relu6"
_immovable_cache = weakref.WeakKeyDictionary[AnyJaxpr, tuple[Nesting, ...]]()


class Body(NamedTuple):
    """One jaxpr of a call."""

    jaxpr: AnyJaxpr
    operands: list[int] | None  # for each input, the index of the call's operand; `None` if unknown
    gives_results: bool  # whether the jaxpr's outputs are the call's results


def bodies(eqn: JaxprEqn) -> Iterator[Body]:
    """The jaxprs among the parameters of an equation."""
    for name, value in jax_internals.params_of(eqn).items():
        for item in value if isinstance(value, tuple) else (value,):
            if jax_internals.is_jaxpr(item):
                yield _body(eqn, name, item)


def held_by(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The top-level equations of a call's jaxprs."""
    return (inner for body in bodies(eqn) for inner in jax_internals.body_of(body.jaxpr).eqns)


def at_any_depth(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations, each followed by all those that are nested in it."""
    for eqn in eqns:
        yield eqn
        yield from at_any_depth(HIDDEN_EQUATIONS.get(eqn.primitive, held_by)(eqn))


def _body(eqn: JaxprEqn, name: str, jaxpr: AnyJaxpr) -> Body:
    inner, operands = jax_internals.body_of(jaxpr), list(range(len(eqn.invars)))
    if name == "cond_jaxpr":
        first = eqn.params["cond_nconsts"]
        return Body(jaxpr, operands[:first] + operands[first + eqn.params["body_nconsts"] :], False)
    # The body does not receive a branch index, or the constants of a `while` condition.
    skipped = len(operands) - len(inner.invars)
    if skipped < 0 or not kinds.is_a(eqn, Kind.CALL):
        return Body(jaxpr, None, False)
    return Body(jaxpr, operands[skipped:], len(inner.outvars) == len(eqn.outvars))


def map_bodies(eqn: JaxprEqn, fn: Callable[[Body], AnyJaxpr]) -> JaxprEqn:
    """The equation with `fn(body)` in place of each jaxpr, or `eqn` itself if none changes."""
    old = jax_internals.params_of(eqn)
    new = dict(old)
    for name, value in old.items():
        items = value if isinstance(value, tuple) else (value,)
        mapped = [fn(_body(eqn, name, x)) if jax_internals.is_jaxpr(x) else x for x in items]
        if any(after is not before for after, before in zip(mapped, items, strict=True)):
            new[name] = getattr(value, "_make", tuple)(mapped) if items is value else mapped[0]
    is_same = all(new[name] is value for name, value in old.items())
    return eqn if is_same else jax_internals.with_params(eqn, new)


def carries(eqn: JaxprEqn) -> list[tuple[int, int]]:
    """For a loop: the index of each carried value among the operands, and among the results."""
    if eqn.primitive.name == "scan":
        first, count = jax_internals.scan_operand_counts(eqn)
    elif eqn.primitive.name == "while":
        first, count = len(eqn.invars) - len(eqn.outvars), len(eqn.outvars)
    else:
        return []
    return [(first + index, index) for index in range(count)]


def unchanged_carries(eqn: JaxprEqn) -> list[tuple[int, int]]:
    """The `carries` of a loop that every iteration returns unchanged."""
    if not (found := carries(eqn)):
        return []
    body = next(body for body in bodies(eqn) if body.gives_results)
    origins = _operands_returned(body)
    return [(operand, result) for operand, result in found if origins[result] == operand]


def _operands_returned(body: Body) -> list[int | None]:
    """For each output of a body, the index of the operand that it returns unchanged, or `None`.

    An operand may pass through nested calls, branches and loops on its way to the output.
    """
    jaxpr = jax_internals.body_of(body.jaxpr)
    origins = dict(zip(map(id, jaxpr.invars), body.operands or (), strict=False))
    for eqn in jaxpr.eqns:
        pairs = unchanged_carries(eqn)
        if kinds.is_a(eqn, Kind.PLAIN | Kind.REMAT) or eqn.primitive.name == "cond":
            returned = zip(*(_operands_returned(inner) for inner in bodies(eqn)), strict=True)
            same = ((each[0], n) for n, each in enumerate(returned) if len(set(each)) == 1)
            pairs = [(operand, n) for operand, n in same if operand is not None]
        for operand, result in pairs:
            if id(eqn.invars[operand]) in origins:
                origins[id(eqn.outvars[result])] = origins[id(eqn.invars[operand])]
    return [origins.get(id(atom)) for atom in jaxpr.outvars]


def steps(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations inside a call at any depth, except calls. A non-call yields itself."""
    if not kinds.is_a(eqn, Kind.CALL | Kind.SOLVER):
        yield eqn
        return
    for inner in held_by(eqn):
        yield from steps(inner)


def union(some: Iterable[Fact], start: Fact) -> Fact:
    """Returns the union of `start` and all the flags in `some`."""
    return functools.reduce(operator.or_, some, start)


def propagate(
    jaxpr: AnyJaxpr,
    inputs: Sequence[Fact],
    constant: Fact,
    step: Callable[[JaxprEqn, list[Fact]], list[Fact]],
    control: Callable[[Fact], Fact] | None = None,
) -> list[Fact]:
    """Propagates flags forwards, through calls and loops, and returns the flags of the outputs.

    Args:
      jaxpr: the program to analyse.
      inputs: the flags of its inputs.
      constant: the flags of a constant that is not zero.
      step: maps the flags of an equation's operands to the flags of its results. It gets a call
        only if the call's operands cannot be matched with the inputs of its jaxprs.
      control: maps the flags of a branch's index or a loop's condition to what the results gain.
    """
    body, none = jax_internals.body_of(jaxpr), type(constant)(0)
    known = dict(zip(body.invars, inputs, strict=True))

    def read(atom: Atom) -> Fact:
        if isinstance(atom, Literal):
            return constant if np.any(atom.val) else none
        return known.get(atom, constant)

    def through_call(eqn: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        results, before = [none] * len(eqn.outvars), None
        deciders = operands[:1] if eqn.primitive.name == "cond" else []
        while before != operands:
            before = list(operands)
            for inner in bodies(eqn):
                given = [operands[n] for n in inner.operands or ()]
                found = propagate(inner.jaxpr, given, constant, step, control)
                if inner.gives_results:
                    results = [old | new for old, new in zip(results, found, strict=True)]
                else:
                    deciders += found
            for operand, result in carries(eqn):
                operands[operand] |= results[result]
        gained = union(map(control, deciders), none) if control else none
        return [result | gained for result in results]

    for eqn in body.eqns:
        is_open = kinds.is_a(eqn, Kind.CALL) and all(x.operands is not None for x in bodies(eqn))
        found = (through_call if is_open else step)(eqn, list(map(read, eqn.invars)))
        known.update(zip(eqn.outvars, found, strict=True))
    return list(map(read, body.outvars))


def regions_in(region: Region, eqn: JaxprEqn) -> Iterator[Region]:
    """Yields `region`, which is the equation's own, and the region of each nested equation."""
    yield region
    if kinds.is_a(eqn, Kind.CALL):
        yield from all_regions(region, held_by(eqn))


def all_regions(outer: Region, eqns: Iterable[JaxprEqn]) -> Iterator[Region]:
    """The region of each equation at any depth, given that their jaxpr lies in `outer`."""
    return (region for eqn in eqns for region in regions_in(outer.at(eqn), eqn))


def holds_a_matmul(eqn: JaxprEqn) -> bool:
    return any(kinds.is_a(step, Kind.MATMUL) for step in steps(eqn))


def is_closed(eqn: JaxprEqn) -> bool:
    """Whether passes stay out of an equation's jaxprs: it is a kernel, opaque, or unknown."""
    return kinds.is_a(eqn, Kind.KERNEL | Kind.OPAQUE) or not kinds.kind_of(eqn)


def reason_out_of_reach(eqn: JaxprEqn) -> str | None:
    """Why the fp32 matmuls inside an `is_closed` equation stay fp32, or `None` if it has none."""
    if eqn.primitive.name == "call_exported":
        text = eqn.params["exported"].mlir_module()
        has_matmuls = re.search(r"stablehlo\.(dot_general|convolution).*xf32>, ", text) is not None
    else:
        found = (matmul for matmul, _ in matmuls_out_of_reach(eqn))
        has_matmuls = any(any(map(equations.is_float32, each.invars[:2])) for each in found)
    return f"it is inside {kinds.name_of(eqn)}" if has_matmuls else None


def matmuls_out_of_reach(eqn: JaxprEqn) -> Iterator[tuple[JaxprEqn, int]]:
    """The matmuls inside an equation, at any depth, each with how often it runs, if known."""
    grid = getattr(eqn.params.get("grid_mapping"), "grid", ())
    runs = eqn.params.get("length", 1) if eqn.primitive.name == "scan" else equations.count(grid)
    for inner in _contents(eqn):
        if kinds.is_a(inner, Kind.MATMUL):
            yield inner, runs
        else:
            yield from ((found, runs * n) for found, n in matmuls_out_of_reach(inner))


def _contents(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
    """The equations directly inside an equation. A hijax primitive is expanded to find them."""
    if any(bodies(eqn)) or not is_closed(eqn) or not jax_internals.is_hijax(eqn):
        return held_by(eqn)
    expand = functools.partial(jax_internals.expand_hijax, eqn)
    try:
        with eqn.ctx.manager:
            return jax_internals.trace_on_types(expand, [x.aval for x in eqn.invars]).eqns
    except (NameError, NotImplementedError):  # it needs a mapped axis, or cannot be expanded
        return []


def with_our_rule(fn: F) -> F:
    """Marks a function that a pass inserts, so that its custom rule is not taken for the model's.

    The rule must be a true derivative, since later passes may move or repeat the function.
    """
    return jax.named_scope(_OURS)(fn)


def has_own_rule(eqn: JaxprEqn) -> bool:
    """Whether an equation has a custom derivative or batching rule that the model gave it."""
    return not (
        _RULES.isdisjoint(eqn.params)
        or _OURS in jax_internals.scope_names(eqn)
        or any(jax_internals.is_jax_function(eqn, name) for name in _PLAIN_FUNCTIONS)
    )


def immovable(eqns: Iterable[JaxprEqn]) -> tuple[Nesting, ...]:
    """Lists the equations that must run where, and as often as, the model says.

    These are the equations with an effect or a custom rule, at any depth, and those that may hide
    one, such as kernels. A custom rule may differ from the true derivative, and may have an effect
    that its equation does not show. The editor requires that a rewrite leaves this list unchanged.
    """
    return tuple(each for eqn in eqns for each in _immovable_in_equation(eqn))


def _immovable_in_equation(eqn: JaxprEqn) -> Iterable[Nesting]:
    if not kinds.is_a(eqn, Kind.CALL):
        may_hide_one = kinds.is_a(eqn, Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE)
        return [(kinds.name_of(eqn),)] if eqn.effects or may_hide_one or has_own_rule(eqn) else []
    call = () if kinds.is_a(eqn, Kind.PLAIN) else (kinds.name_of(eqn),)
    inner = [(*call, *each) for body in bodies(eqn) for each in _immovable_in_jaxpr(body.jaxpr)]
    return [call, *inner] if has_own_rule(eqn) else inner


def _immovable_in_jaxpr(jaxpr: AnyJaxpr) -> tuple[Nesting, ...]:
    if jaxpr not in _immovable_cache:
        _immovable_cache[jaxpr] = immovable(jax_internals.body_of(jaxpr).eqns)
    return _immovable_cache[jaxpr]
