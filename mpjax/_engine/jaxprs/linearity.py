"""Whether the custom rules of a backward pass give scaled gradients for scaled cotangents."""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.jaxprs import calls, equations, kinds
from mpjax._engine.jaxprs.kinds import Kind


class _Terms(enum.Flag):
    """What a value is a sum of."""

    ZERO = 0
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = CONSTANT | LINEAR


_CLOSED_CALLS = "ffi_call", "io_callback", "pure_callback"


class _Observed(Exception):
    """A cotangent reaches an effect, such as a print."""


def obstacle(tangents: Iterable[JaxprEqn], *, trusts_kernels: bool) -> str | None:
    """Why a scale might change more than the size of the gradients of these equations.

    With `trusts_kernels`, whatever cannot be looked into is taken to be linear, as a true gradient
    is. That is a kernel, a callback or a hijax primitive.
    """
    for eqn in tangents:
        if eqn.primitive.name == "custom_lin":
            rule = f"the backward rule {eqn.params['bwd'].debug_info.func_src_info}"
            try:
                if not _is_linear(eqn, trusts_kernels):
                    return f"{rule} is not linear in its cotangent"
            except _Observed:
                return f"{rule} has an effect that reads its cotangent"
            except Exception as error:  # the rule is the model's own code, and may read values
                return f"{rule} raises {type(error).__name__} when it is traced"
        elif jax_internals.hijax_primitive(eqn) and not (trusts_kernels or any(calls.bodies(eqn))):
            return f"the rule of {kinds.name_of(eqn)} is out of reach"
    return None


def _is_linear(eqn: JaxprEqn, trusts_kernels: bool) -> bool:
    """For the tangent of a `custom_vjp`, whose first operands are its residuals."""
    count = eqn.params["num_res"]
    moved = [n for n, x in enumerate(eqn.outvars) if equations.is_inexact(x)]

    def gradients(*arrays: Array) -> Sequence[Array]:
        def tangents(*given: Array) -> list[Array]:
            results = jax_internals.apply_equation(eqn, [*arrays[:count], *given])
            return [results[n] for n in moved]

        zeros = (ad.instantiate_zeros(ad.Zero(x.aval)) for x in eqn.invars[count:])
        return jax.linear_transpose(tangents, *zeros)(list(arrays[count:]))

    types = [x.aval for x in (*eqn.invars[:count], *(eqn.outvars[n] for n in moved))]
    with jax_internals.as_when_traced(eqn):
        return all(of_results(jax.make_jaxpr(gradients)(*types), count, trusts_kernels))


def of_results(jaxpr: AnyJaxpr, constants: int, trusts_kernels: bool = False) -> list[bool]:
    """Whether each is linear in the inputs that follow the constant ones."""

    def step(eqn: JaxprEqn, operands: list[_Terms]) -> list[_Terms]:
        reads = any(_Terms.LINEAR in terms for terms in operands)
        if reads and jax_internals.has_side_effects(eqn) and not trusts_kernels:
            raise _Observed
        if eqn.primitive.name == "optimization_barrier":
            return operands
        return [_of_step(eqn, operands, trusts_kernels)] * len(eqn.outvars)

    def control(terms: _Terms) -> _Terms:
        return _Terms.OTHER if _Terms.LINEAR in terms else _Terms.ZERO

    count = len(jax_internals.body_of(jaxpr).invars)
    inputs = [_Terms.CONSTANT if n < constants else _Terms.LINEAR for n in range(count)]
    found = calls.propagate(jaxpr, inputs, _Terms.CONSTANT, step, control)
    return [_Terms.CONSTANT not in terms for terms in found]


def _of_step(eqn: JaxprEqn, operands: list[_Terms], trusts_kernels: bool) -> _Terms:
    name = eqn.primitive.name
    values = [x for x, atom in zip(operands, eqn.invars, strict=True) if equations.is_inexact(atom)]
    moves = [_Terms.LINEAR in terms for terms in operands]
    if _Terms.OTHER in operands or (any(moves) and not all(map(equations.is_inexact, eqn.outvars))):
        return _Terms.OTHER
    if name in ("convert_element_type", "broadcast_in_dim"):
        return operands[0]
    if kinds.is_a(eqn, Kind.PRODUCT | Kind.MATMUL) or name == "half_matmul":
        if moves[1] and (moves[0] or name == "div"):
            return _Terms.OTHER
        if _Terms.ZERO in operands[: 1 if name == "div" else 2]:
            return _Terms.ZERO
    elif values and (kinds.moves(eqn) or kinds.is_a(eqn, Kind.LINEAR) or name == "scatter-add"):
        return functools.reduce(operator.or_, values)
    elif any(moves) and not _may_be_linear(eqn, trusts_kernels):
        return _Terms.OTHER
    return _Terms.LINEAR if any(moves) else _Terms.CONSTANT


def _may_be_linear(eqn: JaxprEqn, trusts_kernels: bool) -> bool:
    is_closed = kinds.is_a(eqn, Kind.KERNEL | Kind.OPAQUE) or eqn.primitive.name in _CLOSED_CALLS
    return trusts_kernels if is_closed else jax_internals.has_transpose(eqn)
