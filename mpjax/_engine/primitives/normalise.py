"""A norm's last steps, whose backward pass takes both of its sums in one reduction on a GPU."""

from collections.abc import Sequence

from jax import Array, lax
from jax.interpreters import ad

from mpjax._engine.primitives.define import Linear, batch_in_front, define
from mpjax._engine.primitives.half_sum import gradients, summed_to


def _jvp(primals: Sequence[Array], tangents: Sequence[Array | ad.Zero]) -> tuple[Array, Array]:
    (x, mean, factor, _), (dx, *others) = primals, tangents
    terms = [] if isinstance(dx, ad.Zero) else [dx * factor]
    if not all(isinstance(each, ad.Zero) for each in others):
        dmean, dfactor, dbias = map(ad.instantiate_zeros, others)
        terms.append(normalise_p.bind(x, mean, dfactor, dbias - dmean * factor))
    return normalise_p.bind(*primals), sum(terms[1:], terms[0])


def _transpose(cotangent: Array | ad.Zero, *operands: Linear) -> list[Array | None]:
    (x, mean, factor, _), whole = operands, ad.instantiate_zeros(cotangent)
    if not isinstance(factor, ad.UndefinedPrimal):
        return gradients(operands, [whole * factor, -whole * factor, whole, whole])
    if isinstance(x, ad.UndefinedPrimal) or isinstance(mean, ad.UndefinedPrimal):
        raise NotImplementedError("A norm cannot be transposed, as it is not linear. Use jax.vjp.")

    def together(*pair: Array) -> list[Array]:
        # XLA computes a cotangent inside the kernel of one reduction, but not of two.
        both = summed_to(factor.aval, lax.complex(*pair))
        return [both.real, both.imag]

    def apart(*pair: Array) -> list[Array]:
        return [summed_to(factor.aval, each) for each in pair]

    sums = lax.platform_dependent(whole * (x - mean), whole, cuda=together, default=apart)
    return [None, None, *gradients(operands[2:], sums)]


# fp32 operands of one rank. `x` has the result's shape, and `mean` and `bias` fit into `factor`'s.
normalise_p = define(
    "normalise", lambda _, x, mean, factor, bias: (x - mean) * factor + bias, lambda x, *_: x
)
ad.primitive_jvps[normalise_p] = _jvp
ad.primitive_transposes[normalise_p] = _transpose
batch_in_front(normalise_p)
