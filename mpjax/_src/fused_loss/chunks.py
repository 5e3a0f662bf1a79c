"""Running output layers, and a function of each token's logits, on a few thousand tokens at a time.

The primitive `in_chunks` runs any function that treats each token independently. The derivative,
the transpose and the `vmap` of such a function also treat tokens independently, so the same
primitive runs them too. A derivative recomputes each chunk's values, so a chunk saves no residuals.
The loop is built when the program is lowered, since only then are its devices known.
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

from mpjax._src.compat import jax_internals, jax_rules
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16, format_of
from mpjax._src.compat.jax_internals import AxisData
from mpjax._src.ir import calls, define
from mpjax._src.ir.define import Dims, Tangent, nonzero, to
from mpjax._src.passes.half_matmul import half_dot
from mpjax._src.util.devices import is_model_axis
from mpjax._src.util.dtypes import FLOAT16, DType, is_inexact
from mpjax._src.util.trees import partial_at

# With fewer rows in a chunk, a weight's gradient takes longer to read and write than to compute.
_MAX_ROWS, _MIN_CHUNKS, _ALIGNMENT = 2048, 4, 128


class ChunkOperand(NamedTuple):
    by_token: bool  # whether its first dimension indexes tokens; otherwise all tokens share it
    half: DType | None = None  # set if the function reads it only after rounding to this dtype


class Result(NamedTuple):
    by_token: bool  # whether it has a row for each token; otherwise it is a sum over the tokens
    type: ShapedArray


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


def _token_count(operands: Sequence[ChunkOperand], arrays: Sequence[Array]) -> int:
    return next(len(x) for each, x in zip(operands, arrays, strict=True) if each.by_token)


def _rows(tokens: int, copies: int) -> int:
    """How many tokens go into one chunk."""
    rows = math.ceil(tokens / max(_MIN_CHUNKS, math.ceil(tokens * copies / _MAX_ROWS)))
    return rows if rows < _ALIGNMENT else math.ceil(rows / _ALIGNMENT) * _ALIGNMENT


def _loop(work: TokenFunction, groups: int, *arrays: Array) -> list[Array]:
    """Runs the function chunk by chunk, on `groups` groups of tokens side by side.

    Each group has its own copy of the shared operands, and its own sums. If the tokens are sharded
    then so are the groups. XLA then gathers a weight before the loop and sums its gradient after
    it, where it would otherwise do both in every iteration.
    """
    lead = (groups,) if groups > 1 else ()
    fn, axis = jax.vmap(work.fn) if lead else work.fn, len(lead)
    pairs = list(zip(work.operands, arrays, strict=True))
    count = _token_count(work.operands, arrays) // groups

    def grouped(operand: ChunkOperand, x: Array) -> Array:
        x = to(x, operand.half or x.dtype)
        return x.reshape(*lead, count, *x.shape[1:]) if operand.by_token else lax.broadcast(x, lead)

    def empty(result: Result) -> Array:
        shape = result.type.shape
        shape = (count, *shape[1:]) if result.by_token else shape
        return jnp.zeros((*lead, *shape), result.type.dtype)

    held = [grouped(*pair) for pair in pairs]

    def add(start: int | Array, size: int, totals: list[Array]) -> list[Array]:
        inputs = (
            to(lax.dynamic_slice_in_dim(x, start, size, axis) if each.by_token else x, old.dtype)
            for (each, old), x in zip(pairs, held, strict=True)
        )
        return [
            lax.dynamic_update_slice_in_dim(total, x, start, axis) if each.by_token else total + x
            for each, total, x in zip(work.results, totals, fn(*inputs), strict=True)
        ]

    rows, totals = _rows(count, work.copies), list(map(empty, work.results))
    if rest := count % rows:
        totals = add(0, rest, totals)
    totals = lax.fori_loop(0, count // rows, lambda n, x: add(rest + n * rows, rows, x), totals)
    results = [
        x.reshape(each.type.shape) if each.by_token else x.sum(range(axis))
        for each, x in zip(work.results, totals, strict=True)
    ]
    # Without the barrier, XLA keeps each device's whole gradient through the backward pass, and
    # sums the gradients at the end.
    return lax.optimization_barrier(results) if lead else results


def _lowered(devices: jax_rules.Devices, *operands: Array, work: TokenFunction) -> list[Array]:
    """Lowers `in_chunks` to a loop, with one group of tokens for each shard of the tokens."""
    shards = devices.size
    if (mesh := devices.mesh) is not None and shards > 1:
        explicit = jax.tree.leaves(tuple(devices.first_spec)[:1])
        automatic = (axis for axis in mesh.auto_axes if not is_model_axis(axis))
        shards = math.prod(mesh.shape[axis] for axis in (*explicit, *automatic))
    return _loop(work, math.gcd(shards, _token_count(work.operands, operands)), *operands)


def _eagerly(*operands: Array, work: TokenFunction) -> list[Array]:
    """Runs the loop outside `jit`."""
    if any(jax.typeof(x).sharding.mesh.axis_names for x in operands):
        return xla.apply_primitive(in_chunks_p, *operands, work=work)
    with jax.disable_jit():  # each call has a new function, which would be compiled again
        return _loop(work, 1, *map(jnp.asarray, operands))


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

    operands = *work.operands, *(ChunkOperand(work.operands[n].by_token) for n in tangents)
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
    operands += [ChunkOperand(work.results[n].by_token) for n in read]

    def transposed(*arrays: Array) -> list[Array]:
        rows = _token_count(operands, arrays)

        def forward(*values: Array) -> list[Array]:
            placed = dict(zip([*linear, *known], [*values, *arrays], strict=False))
            results = work.fn(*(placed[n] for n in range(len(placed))))
            return [results[n] for n in read]

        def chunk_type(n: int) -> jax.ShapeDtypeStruct:
            shape = (rows, *linear[n].shape[1:]) if work.operands[n].by_token else linear[n].shape
            return jax.ShapeDtypeStruct(shape, linear[n].dtype)

        pullback = jax.linear_transpose(forward, *map(chunk_type, linear))
        return list(pullback(list(arrays[-len(read) :])))

    results = [Result(work.operands[n].by_token, linear[n].update(weak_type=False)) for n in linear]
    inputs = *(args[n] for n in known), *given.values()
    found = run(TokenFunction(transposed, operands, results, work.copies), *inputs)
    gradients = dict(zip(linear, found, strict=True))
    return [gradients.get(n) for n in range(len(args))]


def _batch(axis: AxisData, args: Sequence[Array], dims: Dims, *, work: TokenFunction) -> Any:
    """The batching rule. It puts the mapped axis right after the token axis, if there is one."""
    ins: list[Any] = [int(each.by_token) for each in work.operands]
    outs, args = [int(each.by_token) for each in work.results], list(args)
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
        return Result(result.by_token, aval)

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
ad.primitive_jvps[in_chunks_p] = _jvp
ad.primitive_transposes[in_chunks_p] = _transpose


class Layer(NamedTuple):
    """An output layer. It takes fp32 features, as (tokens, *contracted), and gives fp32 logits."""

    summed: tuple[int, ...]  # the contracted dimensions of the weights
    half: DType | None
    precision: lax.PrecisionLike  # used only if `half` is `None`

    def __call__(self, features: Array, weights: Array) -> Array:
        numbers = (tuple(range(1, features.ndim)), self.summed), ((), ())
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
