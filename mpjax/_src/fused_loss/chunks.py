"""Running output layers, and a function of each token's logits, on a few thousand tokens at a time.

The primitive `in_chunks` runs any function that treats each token independently. The derivative,
the transpose and the `vmap` of such a function also treat tokens independently, so the same
primitive runs them too. A derivative recomputes each chunk's values, so a chunk saves no residuals.
The loop is built when the program is lowered, since only then are its devices known.

Tokens lie in two leading dimensions, such as examples and positions. Either may be sharded, which a
single dimension could not express.

XLA's own propagation shards the chunks, so the names of mesh axes do not matter. With sharded
tokens, each device runs its own, and gathers the weights once before the loop. With a sharded
vocabulary, the devices exchange a few numbers for each token, and no logits. With sharded features,
they sum fp32 logits where they would have summed half ones.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, unmapped_aval
from jax.interpreters import ad, xla
from jax.sharding import AbstractMesh

from mpjax._src.compat import jax_internals, jax_rules
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._src.compat.jax_internals import AxisData
from mpjax._src.ir import calls, define
from mpjax._src.ir.define import Dims, Tangent, nonzero, to
from mpjax._src.passes.half_matmul import half_dot
from mpjax._src.util.dtypes import FLOAT16, DType, is_inexact
from mpjax._src.util.trees import partial_at

# With fewer than `MIN_ROWS` tokens in a chunk, the gradient of a wide layer's weights takes longer
# to read and write than to compute.
MIN_ROWS, _MAX_ROWS, _MIN_CHUNKS, _ALIGNMENT = 1024, 2048, 4, 128
_LARGE_VOCABULARY = 2**17  # beyond which the logits of `_MAX_ROWS` tokens take over a GiB


class ChunkOperand(NamedTuple):
    by_token: bool  # whether its first two dimensions index tokens; otherwise all tokens share it
    half: DType | None = None  # set if the function reads it only after rounding to this dtype
    summed: tuple[int, ...] = ()  # a weight's contracted dimensions, counted from its last

    def gradient(self, aval: ShapedArray) -> "Result":
        return Result(self.by_token, aval.update(weak_type=False), self.summed)


class Result(NamedTuple):
    by_token: bool  # whether it has a row for each token; otherwise it is a sum over the tokens
    type: ShapedArray
    summed: tuple[int, ...] = ()  # for a weight's gradient, as for the weight


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TokenFunction:
    """A function that treats each token independently, with its operands and results described."""

    fn: Callable[..., list[Array]]  # takes any number of tokens, in arrays without shardings
    operands: Sequence[ChunkOperand]
    results: Sequence[Result]
    copies: int = 1  # how many copies of each token `vmap` has made

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", "work")


def run(work: TokenFunction, *operands: Array) -> list[Array]:
    return in_chunks_p.bind(*jax_internals.varying_alike(*operands), work=work)


def _equations(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equations of the function in an `in_chunks`, traced on all its tokens at once."""
    types = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars)  # type: ignore[attr-defined]
    with jax_rules.without_shardings():
        return jax.make_jaxpr(eqn.params["work"].fn)(*types).eqns


def _token_shape(operands: Sequence[ChunkOperand], arrays: Sequence[Array]) -> tuple[int, ...]:
    return next(x.shape[:2] for each, x in zip(operands, arrays, strict=True) if each.by_token)


def _split(work: TokenFunction, arrays: Sequence[Array], devices: int) -> tuple[int, int, int]:
    """The token dimension to cut, its number of groups, and how long a chunk is in each group.

    There are as many groups as there could be shards, and a chunk takes the same part of each. So
    a chunk has tokens on every device, whichever mesh axes XLA shards them over.
    """
    shape, pairs = _token_shape(work.operands, arrays), zip(work.operands, arrays, strict=True)
    widths = (
        x.size / math.prod(x.shape[n] for n in each.summed) for each, x in pairs if each.summed
    )
    # Not on a mesh: this leaves a short chunk, whose gradients the devices would sum separately.
    is_large = devices == 1 and max(widths, default=0) > _LARGE_VOCABULARY
    most = _MAX_ROWS * 3 / 4 if is_large else _MAX_ROWS
    axis = max((0, 1), key=lambda n: shape[n] // math.gcd(shape[n], devices))
    groups, across = math.gcd(shape[axis], devices), shape[1 - axis] * work.copies
    tokens = shape[axis] * across / devices
    has_sums = not all(each.by_token for each in work.results)
    least = min(max(tokens // MIN_ROWS, 2), _MIN_CHUNKS) if has_sums else _MIN_CHUNKS
    count = max(math.ceil(tokens / most), least)
    length = math.ceil(shape[axis] / groups / count)
    unit = _ALIGNMENT // math.gcd(_ALIGNMENT, across)
    return axis, groups, length if length < unit else math.ceil(length / unit) * unit


def _loop(
    work: TokenFunction, devices: int, mesh: AbstractMesh | None, *arrays: Array
) -> list[Array]:
    """Runs the function chunk by chunk."""
    shape = _token_shape(work.operands, arrays)
    axis, groups, length = _split(work, arrays, devices)

    def grouped(x: Array) -> Array:
        return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])

    def gathered(each: ChunkOperand | Result, x: Array) -> Array:
        """Makes XLA gather a weight before the loop and sum its gradient after it, not inside."""
        if mesh is None or not each.summed:
            return x
        spec = (None if n in each.summed else jax.P.UNCONSTRAINED for n in range(-x.ndim, 0))
        return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))

    def held(each: ChunkOperand | Result, x: Array) -> Array:
        return grouped(x) if each.by_token else gathered(each, x)

    pairs = list(zip(work.operands, arrays, strict=True))
    operands = [held(each, to(x, each.half or x.dtype)) for each, x in pairs]

    def add(start: int | Array, size: int, totals: list[Array]) -> list[Array]:
        def chunk(x: Array) -> Array:
            x = lax.dynamic_slice_in_dim(x, start, size, axis + 1)
            return lax.collapse(x, axis, axis + 2)

        inputs = (
            to(chunk(x) if each.by_token else x, old.dtype)
            for (each, old), x in zip(pairs, operands, strict=True)
        )
        return [
            lax.dynamic_update_slice_in_dim(total, grouped(x), start, axis + 1)
            if each.by_token
            else gathered(each, total + x)
            for each, total, x in zip(work.results, totals, work.fn(*inputs), strict=True)
        ]

    totals = [held(each, jnp.zeros(each.type.shape, each.type.dtype)) for each in work.results]
    count, rest = divmod(shape[axis] // groups, length)
    totals = add(0, rest, totals) if rest else totals
    # Otherwise XLA may keep two chunks' logits at once. On a mesh it would sum the gradients twice.
    if rest and not mesh:
        totals, operands = lax.optimization_barrier((totals, operands))
    totals = lax.fori_loop(0, count, lambda n, x: add(rest + n * length, length, x), totals)
    outputs = zip(work.results, totals, strict=True)
    results = [gathered(each, x.reshape(each.type.shape)) for each, x in outputs]
    # Without the barrier, XLA keeps each device's whole gradient through the backward pass, and
    # sums the gradients at the end.
    return lax.optimization_barrier(results) if mesh else results


def _lowered(devices: jax_rules.Devices, *operands: Array, work: TokenFunction) -> list[Array]:
    return _loop(work, devices.size, devices.auto_mesh, *operands)


def _eagerly(*operands: Array, work: TokenFunction) -> list[Array]:
    """Runs the loop outside `jit`."""
    if any(jax.typeof(x).sharding.mesh.axis_names for x in operands):
        return xla.apply_primitive(in_chunks_p, *operands, work=work)
    with jax.disable_jit():  # each call has a new function, which would be compiled again
        return _loop(work, 1, None, *map(jnp.asarray, operands))


def _linearized(work: TokenFunction, active: Sequence[int], arrays: Sequence[Array]) -> Any:
    """`jax.linearize` in the `active` operands. Unlike `jax.jvp`, it accepts a `custom_vjp`."""
    return jax.linearize(partial_at(work.fn, arrays, active), *(arrays[n] for n in active))


def result_tangents(
    work: TokenFunction, primals: Sequence[Array], tangents: dict[int, Array]
) -> list[Tangent]:
    """The tangents of a function's results, from the operands' nonzero tangents by position."""
    varied = [n for n, result in enumerate(work.results) if tangents and is_inexact(result.type)]
    # JAX caches the function below, so it must not close over tracers.
    count, active = len(primals), list(tangents)

    def tangent(*arrays: Array) -> list[Array]:
        found = _linearized(work, active, arrays[:count])[1](*arrays[count:])
        return [found[n] for n in varied]

    operands = *work.operands, *(work.operands[n]._replace(half=None) for n in tangents)
    derivative = TokenFunction(tangent, operands, [work.results[n] for n in varied], work.copies)
    found = run(derivative, *primals, *tangents.values()) if varied else []
    by_place = dict(zip(varied, found, strict=True))
    return [by_place.get(n, ad.Zero(x.type.to_tangent_aval())) for n, x in enumerate(work.results)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Tangent], *, work: TokenFunction) -> Any:
    active = list(given := define.nonzero(tangents))

    def primal(*arrays: Array) -> list[Array]:
        """Computes the results, with each custom rule's own primal outputs, as JAX does."""
        return _linearized(work, active, arrays)[0]

    results = run(dataclasses.replace(work, fn=primal), *primals)
    return results, result_tangents(work, primals, given)


def _transpose(cotangents: Sequence[Tangent], *args: Any, work: TokenFunction) -> list[Any]:
    """The transpose rule: an `in_chunks` whose function transposes the original, chunk by chunk."""
    if not (given := define.nonzero(cotangents)):
        return [None] * len(args)
    linear = {n: x.aval for n, x in enumerate(args) if ad.is_undefined_primal(x)}
    known, read = [n for n in range(len(args)) if n not in linear], list(given)
    operands = [work.operands[n] for n in known]
    operands += [ChunkOperand(x.by_token, None, x.summed) for x in (work.results[n] for n in read)]

    def transposed(*arrays: Array) -> list[Array]:
        rows = _token_shape(operands, arrays)

        def forward(*values: Array) -> list[Array]:
            placed = dict(zip([*linear, *known], [*values, *arrays], strict=False))
            results = work.fn(*(placed[n] for n in range(len(placed))))
            return [results[n] for n in read]

        def chunk_type(n: int) -> jax.ShapeDtypeStruct:
            shape = (*rows, *linear[n].shape[2:]) if work.operands[n].by_token else linear[n].shape
            return jax.ShapeDtypeStruct(shape, linear[n].dtype)

        pullback = jax.linear_transpose(forward, *map(chunk_type, linear))
        return list(pullback(list(arrays[-len(read) :])))

    results = [work.operands[n].gradient(aval) for n, aval in linear.items()]
    inputs = *(args[n] for n in known), *given.values()
    found = run(TokenFunction(transposed, operands, results, work.copies), *inputs)
    gradients = dict(zip(linear, found, strict=True))
    return [gradients.get(n) for n in range(len(args))]


def _batch(axis: AxisData, args: Sequence[Array], dims: Dims, *, work: TokenFunction) -> Any:
    """The batching rule. It puts the mapped axis right after the tokens, if there are any."""
    ins: list[Any] = [2 * each.by_token for each in work.operands]
    outs, args = [2 * each.by_token for each in work.results], list(args)
    for n, dim in enumerate(dims):
        if dim is None:
            ins[n] = None
        else:
            args[n] = jnp.moveaxis(args[n], dim, ins[n])
    like = jax.typeof(next(x for x, n in zip(args, dims, strict=True) if n is not None))

    def mapped(result: Result, place: int) -> Result:
        aval: Any = result.type
        if aval.sharding.mesh.empty:
            aval = aval.update(sharding=like.sharding.update(spec=aval.sharding.spec))
        aval = unmapped_aval(axis.size, place, aval, axis.explicit_mesh_axis)
        return result._replace(type=aval)

    fn, results = jax.vmap(work.fn, tuple(ins), outs), list(map(mapped, work.results, outs))
    copies = work.copies * (axis.size if isinstance(axis.size, int) else 1)
    return run(TokenFunction(fn, work.operands, results, copies), *args), outs


def _types(*operands: ShapedArray, work: TokenFunction) -> list[ShapedArray]:
    return [x.type.update(manual_axis_type=operands[0].manual_axis_type) for x in work.results]


in_chunks_p = define.declare("in_chunks", _types, multiple_results=True)
in_chunks_p.def_impl(_eagerly)
calls.HIDDEN_EQUATIONS[in_chunks_p] = _equations
define.batch_with(in_chunks_p, _batch)
jax_rules.lower_partitioned(in_chunks_p, _lowered, None)
jax_rules.check_through(in_chunks_p, lambda *operands, work: work.fn(*operands))
ad.primitive_jvps[in_chunks_p] = _jvp
ad.primitive_transposes[in_chunks_p] = _transpose


class Layer(NamedTuple):
    """An output layer. It takes fp32 features, as (*tokens, *contracted), and gives fp32 logits."""

    summed: tuple[int, ...]  # the contracted dimensions of the weights, counted from their last
    half: DType | None
    precision: lax.PrecisionLike  # used only if `half` is `None`

    def __call__(self, features: Array, weights: Array) -> Array:
        numbers = (
            (tuple(range(2, features.ndim)), tuple(n % weights.ndim for n in self.summed)),
            ((), ()),
        )
        if self.half is None:
            return lax.dot_general(features, weights, numbers, self.precision)
        return half_dot(numbers, (True, True), self.half, features, weights)


@dataclasses.dataclass(frozen=True)
class OutputLayers:
    """One or more output layers, and the function that is applied to each token's logits.

    The operands are the features and the weights of each layer, followed by the `others`.
    """

    layers: Sequence[Layer]
    others: Sequence[ChunkOperand]
    per_token: Callable[..., list[Array]]  # takes each layer's logits, and then the `others`
    results: Sequence[Result]

    @functools.cached_property
    def work(self) -> TokenFunction:
        """The function for `in_chunks`, from the operands to the results."""

        def after_logits(*operands: Array) -> list[Array]:
            return self._after(self._logits(operands), operands)

        own = []
        for summed, half, _ in self.layers:
            own += [
                ChunkOperand(True, format_of(half)),
                ChunkOperand(False, format_of(half), summed),
            ]
        return TokenFunction(after_logits, [*own, *self.others], self.results)

    def _logits(self, operands: Sequence[Array]) -> list[Array]:
        return [layer(*operands[2 * n : 2 * n + 2]) for n, layer in enumerate(self.layers)]

    def _after(self, logits: list[Array], operands: Sequence[Array]) -> list[Array]:
        axes = *[0] * len(logits), *(0 if each.by_token else None for each in self.others)
        return jax.vmap(jax.vmap(self.per_token, axes), axes)(*logits, *operands[2 * len(logits) :])

    def with_total(
        self,
        total: Callable[[dict[int, Array], list[Array]], Array],
        read: Sequence[int],
        operands: Sequence[Array],
        others: list[Array],
    ) -> tuple[Array, list[Array]]:
        """Returns `total(results, others)` and the results, with a faster gradient.

        `total` returns a scalar that is affine in the results at the positions `read`. The
        cotangents of those results are then known, up to one factor, before the loop begins. So
        each chunk computes its gradients while it has its logits, and no matmul runs twice.
        """

        @jax.custom_jvp
        def both(operands: list[Array], others: list[Array]) -> tuple[Array, list[Array]]:
            results = run(self.work, *operands)
            return total({n: results[n] for n in read}, others), results

        def rule(primals: Sequence[list[Array]], tangents: Sequence[list[Array]]) -> Any:
            (operands, others), (active, changes) = primals, map(nonzero, tangents)
            varying = jax.typeof(operands[0]).manual_axis_type
            types = {n: self.results[n].type.update(manual_axis_type=varying) for n in read}
            zeros = {n: ad.instantiate_zeros(ad.Zero(aval)) for n, aval in types.items()}
            cotangents = jax.grad(total)(zeros, others)
            work = self._with_gradients({n: operands[n] for n in active}, read)
            found = run(work, *operands, *(cotangents[n] for n in read))
            results, gradients = found[: len(self.results)], found[len(self.results) :]

            def total_from(changed: dict[int, Array]) -> Array:
                inputs = [changed.get(n, x) for n, x in enumerate(others)]
                return total({n: results[n] for n in read}, inputs)

            value, tangent = jax.jvp(total_from, [{n: others[n] for n in changes}], [changes])
            terms = [(x * dx).sum() for x, dx in zip(gradients, active.values(), strict=True)]
            terms = [term.astype(value.dtype) for term in terms] + ([tangent] if changes else [])
            # This second loop is dead code unless the results are also differentiated outside
            # `total`.
            later = result_tangents(self.work, operands, active)
            each_tangent = [
                SymbolicZero(jax.typeof(x).to_tangent_aval()) if isinstance(dx, ad.Zero) else dx
                for x, dx in zip(results, later, strict=True)
            ]
            total_tangent = functools.reduce(operator.add, terms or [tangent])
            return (value, results), (total_tangent, each_tangent)

        both.defjvp(rule, symbolic_zeros=True)
        return both(list(jax_internals.varying_alike(*operands)), others)

    def _with_gradients(self, active: dict[int, Array], read: Sequence[int]) -> TokenFunction:
        """Returns a version of `work` that also takes cotangents and also returns gradients.

        It takes a cotangent for each result at `read`, and returns a gradient for each `active`
        operand.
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

        gradients = [work.operands[n].gradient(jax.typeof(x)) for n, x in active.items()]
        operands = *work.operands, *[ChunkOperand(by_token=True)] * len(read)
        return TokenFunction(with_gradients, operands, [*self.results, *gradients])


def _gradient(layer: Layer, side: int, cotangent: Array, *operands: Array) -> Array:
    """The gradient of a layer's features (`side` 0) or weights, from the logits' cotangent."""
    if layer.half == FLOAT16:  # no loss scale has reached this cotangent, whatever the policy says
        layer = layer._replace(half=STORED_FLOAT16)

    def logits_from(x: Array) -> Array:
        return layer(operands[0], x) if side else layer(x, operands[1])

    return jax.linear_transpose(logits_from, operands[side])(cotangent)[0]
