"""A half-precision matmul whose weight gradient comes out in fp32.

JAX's own transpose gives a gradient the dtype of the cotangent, so a weight gradient would be
rounded to half before it is summed over devices. The primitive's operands are

    lhs, rhs, lhs_half, rhs_half, *others

Values come from the half copies, which all matmuls that read a tensor share. Derivatives flow
through `lhs` and `rhs`, so that the cotangents of those matmuls are summed in fp32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32
from mpjax._engine import matmuls, primitive
from mpjax._engine.primitive import to


@dataclasses.dataclass(frozen=True)
class Matmul:
    op: Primitive
    params: tuple[tuple[str, Any], ...]
    result: Any
    weights: tuple[bool, bool]  # the operands whose gradients are wanted in fp32

    @classmethod
    def of(cls, eqn: JaxprEqn, result: Any, weights: tuple[bool, bool]) -> "Matmul":
        params = {**eqn.params, "precision": None, "preferred_element_type": result}
        return cls(eqn.primitive, tuple(params.items()), result, weights)

    def params_for(self, result: Any) -> dict[str, Any]:
        return {**dict(self.params), "preferred_element_type": result}

    def __call__(self, *half_operands: Any) -> Any:
        return self.op.bind(*half_operands, **dict(self.params))

    def __repr__(self) -> str:
        return self.op.name


def _bind(matmul: Matmul, half: Any, lhs: Any, rhs: Any, *others: Any) -> Any:
    return half_matmul_p.bind(lhs, rhs, to(lhs, half), to(rhs, half), *others, matmul=matmul)


def _replay(jaxpr: Any, args: Sequence[Any], half: Any, result: Any, weights: Any) -> list[Any]:
    """Runs a trace of one of JAX's own rules, with this primitive for the matmul in it.

    The rules' other equations only move data, so they take any dtype.
    """
    body = jax_internals.body_of(jaxpr)
    values = dict(zip((*body.constvars, *body.invars), (*jaxpr.consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in body.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if matmuls.is_matmul(eqn):
            results = [_bind(Matmul.of(eqn, result, weights), half, *operands)]
        else:
            results = jax_internals.apply_equation(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _run(platform: str, _lhs: Any, _rhs: Any, *operands: Any, matmul: Matmul) -> Any:
    half = operands[0].dtype
    if matmul.op is lax.conv_general_dilated_p:
        # On a GPU, asking a convolution for an fp32 result makes it an fp32 convolution.
        has_fp32_result = platform == "tpu"
    else:
        # On CPUs with bf16 instructions, some layouts of bf16 x bf16 = f32 fail at run time.
        has_fp32_result = platform != "cpu" or half != jnp.bfloat16
    result = matmul.result if has_fp32_result else half
    return to(matmul.op.bind(*operands, **matmul.params_for(result)), matmul.result)


def _abstract_eval(_lhs: Any, _rhs: Any, *operands: Any, matmul: Matmul) -> Any:
    return matmul.op.abstract_eval(*operands, **dict(matmul.params))[0]


def _jvp(primals: Any, tangents: Any, *, matmul: Matmul) -> tuple[Any, Any]:
    _, _, lhs, rhs, *others = primals
    if matmul.result == lhs.dtype:
        out = matmul(lhs, rhs, *others)  # JAX's primitive, which checkpoint policies recognise
    else:
        out = half_matmul_p.bind(*primals, matmul=matmul)
    terms = [
        _bind(matmul, lhs.dtype, *operands, *others)
        for operands in ((tangents[0], rhs), (lhs, tangents[1]))
        if not any(isinstance(operand, ad.Zero) for operand in operands)
    ]
    if not terms:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(ad.add_tangents, terms)


def _jax_transpose(matmul: Matmul, side: int, aval: Any, cotangent: Any, *known: Any) -> Any:
    operands = list(known)
    operands.insert(side, ad.UndefinedPrimal(aval))
    rule = ad.get_primitive_transpose(matmul.op)
    gradient = rule(cotangent, *operands, **matmul.params_for(aval.dtype))[side]
    return ad.instantiate_zeros(gradient)


def _transpose(cotangent: Any, *args: Any, matmul: Matmul) -> list[Any]:
    gradients: list[Any] = [None] * len(args)
    if isinstance(cotangent, ad.Zero):
        return gradients
    side = 0 if ad.is_undefined_primal(args[0]) else 1
    known = [args[3 - side], *args[4:]]
    half, aval = known[0].dtype, args[side].aval
    operands = [to(cotangent, half), *known]
    jaxpr = jax.make_jaxpr(_jax_transpose, static_argnums=(0, 1, 2))(
        matmul, side, aval.update(dtype=half, weak_type=False), *operands
    )
    result = FLOAT32 if matmul.weights[side] else half
    (gradient,) = _replay(jaxpr, operands, half, result, (False, matmul.weights[1 - side]))
    gradients[side] = to(gradient, aval.dtype)
    return gradients


def _batch(_axis: Any, args: Any, dims: Any, *, matmul: Matmul) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return half_matmul_p.bind(*args, matmul=matmul), None
    half = args[2].dtype
    operands, in_axes = [*args[:2], *args[4:]], (*dims[:2], *dims[4:])

    def batched(*operands: Any) -> Any:
        return jax.vmap(functools.partial(matmul.op.bind, **matmul.params_for(half)), in_axes)(
            *operands
        )

    jaxpr = jax.make_jaxpr(batched)(to(args[0], half), to(args[1], half), *args[4:])
    return _replay(jaxpr, operands, half, matmul.result, matmul.weights)[0], 0


half_matmul_p = primitive.define("half_matmul", _run, _abstract_eval)
ad.primitive_jvps[half_matmul_p] = _jvp
ad.primitive_transposes[half_matmul_p] = _transpose
batching.fancy_primitive_batchers[half_matmul_p] = _batch
