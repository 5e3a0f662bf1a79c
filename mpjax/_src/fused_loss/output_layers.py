"""Running output layers, and the per-token function after them, as one `in_chunks`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._src.fused_loss import chunks
from mpjax._src.fused_loss.chunks import ChunkOperand, Result, TokenFunction
from mpjax._src.ir.define import nonzero
from mpjax._src.passes.half_matmul import half_dot
from mpjax._src.util.dtypes import FLOAT16, DType


class Layer(NamedTuple):
    """An output layer. It takes fp32 features, as (tokens, *contracted), and gives fp32 logits."""

    summed: tuple[int, ...]  # the dimensions of the weights
    half: DType | None
    precision: lax.PrecisionLike  # without a half dtype

    def __call__(self, features: Array, weights: Array) -> Array:
        numbers = (tuple(range(1, features.ndim)), self.summed), ((), ())
        if self.half is None:
            return lax.dot_general(features, weights, numbers, self.precision)
        return half_dot(numbers, (True, True), self.half, features, weights)


@dataclasses.dataclass(frozen=True)
class OutputLayers:
    """Layers, and a function of their logits for each token.

    Its operands are the features and the weights of each layer, and then the `others`.
    """

    layers: Sequence[Layer]
    others: Sequence[ChunkOperand]
    per_token: Callable[..., list[Array]]  # of each layer's logits, and the others
    results: Sequence[Result]

    @functools.cached_property
    def work(self) -> TokenFunction:
        """The function for `in_chunks`, from the operands to the results."""

        def after_logits(*operands: Array) -> list[Array]:
            return self._after(self._logits(operands), operands)

        halves = [format_of(layer.half) for layer in self.layers]
        own = [ChunkOperand(by_token, half) for half in halves for by_token in (True, False)]
        return TokenFunction(after_logits, [*own, *self.others], self.results)

    def _logits(self, operands: Sequence[Array]) -> list[Array]:
        return [layer(*operands[2 * n : 2 * n + 2]) for n, layer in enumerate(self.layers)]

    def _after(self, logits: list[Array], operands: Sequence[Array]) -> list[Array]:
        axes = *[0] * len(logits), *(0 if each.by_token else None for each in self.others)
        return jax.vmap(self.per_token, axes)(*logits, *operands[2 * len(logits) :])

    def with_total(
        self,
        total: Callable[[dict[int, Array], list[Array]], Array],
        read: Sequence[int],
        operands: Sequence[Array],
        others: list[Array],
    ) -> tuple[Array, list[Array]]:
        """Returns `total(results, others)` and the results, with a faster gradient.

        `total` is a scalar that is affine in the results at the positions `read`. Their cotangents
        are then known up to one factor before the loop begins. So each chunk gives its gradients
        while it has its logits, and no matmul is run twice.
        """

        @jax.custom_jvp
        def both(operands: list[Array], others: list[Array]) -> tuple[Array, list[Array]]:
            results = chunks.run(self.work, *operands)
            return total({n: results[n] for n in read}, others), results

        def rule(primals: Sequence[list[Array]], tangents: Sequence[list[Array]]) -> Any:
            (operands, others), (active, changes) = primals, map(nonzero, tangents)
            varying = jax.typeof(operands[0]).manual_axis_type
            types = {n: self.results[n].type.update(manual_axis_type=varying) for n in read}
            zeros = {n: ad.instantiate_zeros(ad.Zero(aval)) for n, aval in types.items()}
            cotangents = jax.grad(total)(zeros, others)
            work = self._with_gradients({n: operands[n] for n in active}, read)
            found = chunks.run(work, *operands, *(cotangents[n] for n in read))
            results, gradients = found[: len(self.results)], found[len(self.results) :]

            def total_from(changed: dict[int, Array]) -> Array:
                inputs = [changed.get(n, x) for n, x in enumerate(others)]
                return total({n: results[n] for n in read}, inputs)

            value, tangent = jax.jvp(total_from, [{n: others[n] for n in changes}], [changes])
            terms = [(x * dx).sum() for x, dx in zip(gradients, active.values(), strict=True)]
            terms = [term.astype(value.dtype) for term in terms] + ([tangent] if changes else [])
            # Unless something else differentiates the results, this is never run.
            later = chunks.result_tangents(self.work, operands, active)
            result_tangents = [
                SymbolicZero(jax.typeof(x).to_tangent_aval()) if isinstance(dx, ad.Zero) else dx
                for x, dx in zip(results, later, strict=True)
            ]
            total_tangent = functools.reduce(operator.add, terms or [tangent])
            return (value, results), (total_tangent, result_tangents)

        both.defjvp(rule, symbolic_zeros=True)
        return both(list(jax_internals.varying_alike(*operands)), others)

    def _with_gradients(self, active: dict[int, Array], read: Sequence[int]) -> TokenFunction:
        """A function that also takes cotangents, and also gives gradients.

        The cotangents are those of the results at `read`, and the gradients those of the `active`
        operands.
        """
        work, count, places = self.work, len(self.work.operands), list(active)

        def with_gradients(*arrays: Array) -> list[Array]:
            def after(logits: list[Array], values: dict[int, Array]) -> tuple[Any, list[Array]]:
                operands = [values.get(n, x) for n, x in enumerate(arrays[:count])]
                results = self._after(logits, operands)
                return [results[n] for n in read], results

            own = [n for n in places if n < 2 * len(self.layers)]
            rest = {n: arrays[n] for n in places if n not in own}
            logits = self._logits(arrays)
            _, pullback, results = jax.vjp(after, logits, rest, has_aux=True)
            dlogits, gradients = pullback(list(arrays[count:]))
            for n in own:
                first = n - n % 2
                pair = arrays[first : first + 2]
                gradients[n] = _gradient(self.layers[n // 2], n % 2, dlogits[n // 2], *pair)
            return [*results, *(gradients[n] for n in places)]

        types = {n: jax.typeof(x).update(weak_type=False) for n, x in active.items()}
        gradients = [Result(work.operands[n].by_token, aval) for n, aval in types.items()]
        operands = *work.operands, *[ChunkOperand(by_token=True)] * len(read)
        return TokenFunction(with_gradients, operands, [*self.results, *gradients])


def _gradient(layer: Layer, side: int, cotangent: Array, *operands: Array) -> Array:
    """The gradient of a layer's features (`side` 0) or weights, from the logits' cotangent."""
    if layer.half == FLOAT16:  # no loss scale has reached this cotangent, whatever the policy says
        layer = layer._replace(half=STORED_FLOAT16)

    def logits_from(x: Array) -> Array:
        return layer(operands[0], x) if side else layer(x, operands[1])

    return jax.linear_transpose(logits_from, operands[side])(cotangent)[0]
