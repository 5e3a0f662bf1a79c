"""Recomputing the fp32 arithmetic between matmuls in the backward pass, in place of storing it.

Left alone, autodiff saves the fp32 intermediates of every GELU and norm. Here each stretch of cheap
equations becomes a `jax.checkpoint`, so that only its inputs are saved: half matmul results, for
the most part. The forward pass computes the same values.
"""

from collections.abc import Iterable
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, primitives

from mpjax._dtypes import FLOAT32
from mpjax._engine import equations, hints
from mpjax._engine.half_matmul import half_matmul_p
from mpjax._engine.walk import Place

_CALLS = frozenset({"jit", "custom_jvp_call"})
_REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_sum"})
# Their derivatives need no saved values.
_LINEAR = frozenset({
    "add", "add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "iota",
    "neg", "pad", "pvary", "reduce_precision", "reduce_sum", "reshape", "rev", "slice",
    "split", "squeeze", "stack", "stop_gradient", "sub", "transpose", "unstack",
})  # fmt: skip
# XLA stores their results rather than compute them twice.
_COSTLY = frozenset({
    "cos", "erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "rsqrt",
    "sin", "sqrt", "tanh",
})  # fmt: skip
# They and their derivatives are bounded.
_BOUNDED = frozenset({"erf", "erfc", "logistic", "tanh"})
_CHEAP = _LINEAR | _REDUCTIONS | _COSTLY | {
    "abs", "and", "clamp", "div", "eq", "ge", "gt", "integer_pow", "is_finite", "le", "lt", "max",
    "min", "mul", "ne", "not", "or", "select_n", "sign", "square",
}  # fmt: skip


def recompute_between_matmuls(jaxpr: Jaxpr, place: Place) -> Jaxpr:
    if place.in_derivative_rule or place.in_remat:  # the author has chosen what to save
        return jaxpr
    readers = equations.readers(jaxpr.eqns, jaxpr.outvars)
    order = {eqn: index for index, eqn in enumerate(jaxpr.eqns)}
    waiting: dict[Var, JaxprEqn] = {}
    eqns: list[JaxprEqn] = []

    def take_ancestors(atoms: Iterable[Any]) -> list[JaxprEqn]:
        taken, todo = [], list(equations.variables(atoms))
        while todo:
            if (eqn := waiting.get(todo.pop())) is not None:
                taken.append(eqn)
                for var in eqn.outvars:
                    del waiting[var]
                todo.extend(equations.variables(eqn.invars))
        return sorted(taken, key=order.__getitem__)

    def emit(atoms: Iterable[Any], consumer: JaxprEqn | None) -> None:
        for stretch in _cut_at_stored_values(take_ancestors(atoms), consumer, readers):
            eqns.extend(_checkpointed(stretch, readers, jaxpr))

    # A stretch is all that one consumer needs, even if other matmuls stand between its equations.
    for eqn in jaxpr.eqns:
        if not eqn.effects and _names(eqn) <= _CHEAP:
            waiting.update(dict.fromkeys(eqn.outvars, eqn))
            continue
        if eqn.primitive is half_matmul_p:
            emit(eqn.invars[1:4:2], eqn)
            emit(eqn.invars, eqn)
        else:
            for atom in eqn.invars:
                emit([atom], eqn)
        eqns.append(eqn)
    for atom in jaxpr.outvars:
        emit([atom], None)
    return jaxpr.replace(eqns=eqns)


def _steps(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
    if eqn.primitive.name not in _CALLS:
        return [eqn]
    return [s for jaxpr in equations.inner_jaxprs(eqn) for e in jaxpr.eqns for s in _steps(e)]


def _names(eqn: JaxprEqn) -> set[str]:
    return {step.primitive.name for step in _steps(eqn)}


def _cut_at_stored_values(
    eqns: list[JaxprEqn], consumer: JaxprEqn | None, readers: dict[Var, list[Any]]
) -> list[list[JaxprEqn]]:
    """Starts a new stretch after a large value that later code reads: a residual stream, say."""
    largest = max((equations.size(var) for eqn in eqns for var in eqn.outvars), default=0)
    inside = set(eqns)
    stretches: list[list[JaxprEqn]] = [[]]
    for eqn in eqns:
        stretches[-1].append(eqn)
        if any(
            equations.size(var) == largest
            and any(
                r not in inside and not _is_matmul(r) and r is not consumer for r in readers[var]
            )
            for var in eqn.outvars
        ):
            stretches.append([])
    return stretches


def _is_matmul(reader: JaxprEqn | None) -> bool:
    return reader is not None and reader.primitive is half_matmul_p


def _checkpointed(
    stretch: list[JaxprEqn], readers: dict[Var, list[Any]], parent: Jaxpr
) -> list[JaxprEqn]:
    steps = [step for eqn in stretch for step in _steps(eqn)]
    largest = max((equations.size(v) for step in steps for v in step.outvars), default=0)
    names = {step.primitive.name for step in steps if equations.size(step.outvars[0]) == largest}
    if names <= _LINEAR:
        return stretch
    inside, made = set(stretch), equations.producers(stretch)
    read = dict.fromkeys(var for eqn in stretch for var in equations.variables(eqn.invars))
    inputs = [var for var in read if var not in made]
    outputs = [var for var in made if any(reader not in inside for reader in readers[var])]
    binders, eqns = inputs, stretch
    if names & _COSTLY:
        large = [
            v for v in outputs if (equations.size(v), equations.dtype(v)) == (largest, FLOAT32)
        ]
        consumers = {reader for var in large for reader in readers[var]} - inside
        is_activation = names & _COSTLY <= _BOUNDED and all(map(_is_matmul, consumers))
        binders, eqns = hints.keep_in_half(inputs, stretch, largest, is_activation)
    body = Jaxpr((), binders, outputs, eqns, debug_info=parent.debug_info.with_unknown_names())
    last = stretch[-1]
    call = last.replace(
        primitive=primitives.remat_p,
        invars=list[Any](inputs),
        outvars=outputs,
        params={"jaxpr": body, "prevent_cse": False, "differentiated": False, "policy": _is_small},
        source_info=last.source_info.replace(name_stack=source_info_util.new_name_stack()),
    )
    return [call]


def _is_small(primitive: Primitive, *_: Any, **__: Any) -> bool:
    return primitive.name in _REDUCTIONS
