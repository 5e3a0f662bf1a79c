"""Proving that a backward pass is linear in its cotangents, as loss scaling requires.

JAX's own transposes always are. A `custom_vjp` need not be: it may clip its cotangent, say. So its
rule is traced, and the jaxpr is checked equation by equation.
"""

import enum
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.kinds import Kind

_CLOSED_CALLS = "ffi_call", "io_callback", "pure_callback"
_OWN_TRANSPOSES = "custom_linear_solve", "linear_call"
_SUMS = "complex", "scatter-add", "scatter-sub"


class _Terms(enum.Flag):
    """Which kinds of terms a value is a sum of. `OTHER` also stands for anything nonlinear."""

    ZERO = 0
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    OTHER = CONSTANT | LINEAR


class _Observed(Exception):
    """Raised when a cotangent reaches an effect, such as a print."""


def backward_rule(eqn: JaxprEqn) -> AnyJaxpr | str:
    """Traces the backward rule of a `custom_lin`, the equation for a `custom_vjp`'s tangent.

    The jaxpr takes the residuals and cotangents, and gives the gradients. If the rule cannot be
    traced, this returns the name of the error.
    """
    count = eqn.params["num_res"]
    moved = [n for n, x in enumerate(eqn.outvars) if equations.is_inexact(x)]

    def gradients(*arrays: Array) -> Sequence[Array]:
        def tangents(*given: Array) -> list[Array]:
            results = jax_internals.apply_equation(eqn, [*arrays[:count], *given])
            return [results[n] for n in moved]

        zeros = (ad.instantiate_zeros(ad.Zero(x.aval)) for x in eqn.invars[count:])
        return jax.linear_transpose(tangents, *zeros)(list(arrays[count:]))

    types = [x.aval for x in (*eqn.invars[:count], *(eqn.outvars[n] for n in moved))]
    try:
        with jax_internals.as_when_traced(eqn):
            return jax.make_jaxpr(gradients)(*types)
    except Exception as error:  # the rule is the model's own code, and may read values
        return type(error).__name__


def obstacle(eqn: JaxprEqn, rule: AnyJaxpr | str | None, *, trusts_kernels: bool) -> str | None:
    """Why loss scaling might change the gradients of a tangent equation, or `None` if it cannot.

    `rule` is the equation's `backward_rule`, if it has one. With `trusts_kernels`, code that cannot
    be inspected is assumed to be linear, as a true gradient is. Such code is a kernel, a callback,
    a hijax primitive, or a transpose that the model supplies.
    """
    if rule is None:
        is_closed = jax_internals.hijax_primitive(eqn) and not any(calls.bodies(eqn))
        is_doubtful = (is_closed or eqn.primitive.name in _OWN_TRANSPOSES) and not trusts_kernels
        return f"the rule of {kinds.name_of(eqn)} cannot be inspected" if is_doubtful else None
    name = f"the backward rule {eqn.params['bwd'].debug_info.func_src_info}"
    if isinstance(rule, str):
        return f"{name} raises {rule} when it is traced"
    try:
        is_linear = all(linear_outputs(rule, eqn.params["num_res"], trusts_kernels))
    except _Observed:
        return f"{name} has an effect that reads its cotangent"
    return None if is_linear else f"{name} is not linear in its cotangent"


def linear_outputs(jaxpr: AnyJaxpr, constants: int, trusts_kernels: bool = False) -> list[bool]:
    """Whether each output of a jaxpr is linear in the inputs after the first `constants`."""

    def step(eqn: JaxprEqn, operands: list[_Terms]) -> list[_Terms]:
        reads = any(_Terms.LINEAR in terms for terms in operands)
        if reads and jax_internals.has_side_effects(eqn) and not trusts_kernels:
            raise _Observed
        if eqn.primitive.name == "optimization_barrier":
            return operands
        return [_result_terms(eqn, operands, trusts_kernels)] * len(eqn.outvars)

    def control(terms: _Terms) -> _Terms:
        return _Terms.OTHER if _Terms.LINEAR in terms else _Terms.ZERO

    count = len(jax_internals.body_of(jaxpr).invars)
    inputs = [_Terms.CONSTANT if n < constants else _Terms.LINEAR for n in range(count)]
    found = calls.propagate(jaxpr, inputs, _Terms.CONSTANT, step, control)
    return [_Terms.CONSTANT not in terms for terms in found]


def is_affine(eqn: JaxprEqn, active: Sequence[bool]) -> bool:
    """Whether an equation is known to be affine in its `active` operands, taken together."""
    if _is_product(eqn):
        return not (active[1] and (active[0] or eqn.primitive.name == "div"))
    return kinds.moves(eqn) or kinds.is_a(eqn, Kind.LINEAR) or eqn.primitive.name in _SUMS


def _is_product(eqn: JaxprEqn) -> bool:
    return kinds.is_a(eqn, Kind.PRODUCT | Kind.MATMUL) or eqn.primitive.name == "half_matmul"


def _result_terms(eqn: JaxprEqn, operands: list[_Terms], trusts_kernels: bool) -> _Terms:
    """The terms of an equation's results, from the terms of its operands."""
    name = eqn.primitive.name
    values = [x for x, atom in zip(operands, eqn.invars, strict=True) if equations.is_inexact(atom)]
    moves = [_Terms.LINEAR in terms for terms in operands]
    if _Terms.OTHER in operands or (any(moves) and not all(map(_has_range, eqn.outvars))):
        return _Terms.OTHER
    product = eqn.params.get("matmul") or eqn.params.get("attention")
    if getattr(product, "loss_scale", False) and not any(moves):
        # The rule calls a pullback on a cotangent of its own, which does not have the loss scale.
        return _Terms.OTHER
    if any(moves) and abs(eqn.params.get("fill_value") or 0) > 0:
        return _Terms.OTHER
    if name in ("convert_element_type", "broadcast_in_dim"):
        return operands[0]
    if _is_product(eqn):
        if not is_affine(eqn, moves):
            return _Terms.OTHER
        if _Terms.ZERO in operands[: 1 if name == "div" else 2]:
            return _Terms.ZERO
    elif values and is_affine(eqn, moves):
        return calls.union(values, _Terms.ZERO)
    elif any(moves) and not _may_be_linear(eqn, len(values), trusts_kernels):
        return _Terms.OTHER
    return _Terms.LINEAR if any(moves) else _Terms.CONSTANT


def _has_range(var: Atom) -> bool:
    """Whether a value's dtype can hold a scaled cotangent. Integers and fp8 would saturate."""
    return equations.is_inexact(var) and equations.dtype(var).itemsize > 1


def _may_be_linear(eqn: JaxprEqn, operands: int, trusts_kernels: bool) -> bool:
    """Whether an equation that `is_affine` does not know counts as linear.

    It does if it has a transpose and one floating operand. With several, a transpose does not tell
    a sum from a product.
    """
    is_closed = kinds.is_a(eqn, Kind.KERNEL | Kind.OPAQUE) or eqn.primitive.name in _CLOSED_CALLS
    is_known = not is_closed and jax_internals.has_transpose(eqn)
    return (is_known and operands == 1) or (trusts_kernels and (is_closed or is_known))
