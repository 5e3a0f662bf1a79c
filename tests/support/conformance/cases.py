"""Each primitive of ours as a pass would emit it, beside its definition in plain fp32 JAX."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpjax._src.attention import primitives as attention_primitives
from mpjax._src.attention.signature import Attention, KernelMask, Scores, Window, lowest_bias
from mpjax._src.audit import probes
from mpjax._src.audit.sites import Site
from mpjax._src.compat.jax_dtypes import STORED_BFLOAT16, STORED_FLOAT16, format_of
from mpjax._src.compat.jax_internals import varying_alike
from mpjax._src.fp8 import quantization
from mpjax._src.fp8.quantization import quantized_matmul_p, rescale_p
from mpjax._src.fp16 import unscaled_p
from mpjax._src.fused_loss import chunks
from mpjax._src.fused_loss.chunks import Layer, OutputLayers
from mpjax._src.ir.define import computed_as, relu_p, scale_p, to, with_tangent_p
from mpjax._src.ir.regions import Region
from mpjax._src.optim.elementwise import elementwise
from mpjax._src.passes import half_matmul, loop_weights
from mpjax._src.passes.cotangents import half_cotangent_p, normalise_p
from mpjax._src.passes.half_matmul import Matmul
from mpjax._src.passes.remat import remat_barrier_p
from mpjax._src.passes.softmax import half_softmax_p
from mpjax._src.passes.streams import half_sum_p
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, FLOAT32
from support.conformance.transformations import Program, grid


@dataclasses.dataclass(frozen=True)
class Case:
    """Floating operands are fp32. Under `shard_map` they vary alike, as in a traced model."""

    ours: Callable
    plain: Callable
    args: list
    linear: tuple = ()  # each set of operands in which it is linear
    rounds_to: np.dtype = FLOAT32  # which sets the tolerance
    cannot: dict = dataclasses.field(default_factory=dict)  # a pattern of labels: one of the error
    jax_lacks_rules: bool = False  # then what the plain definition cannot do is left out

    @functools.cached_property
    def program(self):
        def transform(fn):
            return lambda *args: [to(fn(*varying_alike(*args)), FLOAT32)]

        shapes = [jax.eval_shape(self.plain, *self.args).shape]
        linear = [(operands, [0]) for operands in self.linear]
        return Program("f", transform, self.args, shapes, linear, len(self.args))


def _equation(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns[-1]


def _matmul(plain, args, half, result, stored=FLOAT32, **options):
    matmul = Matmul.from_eqn(_equation(plain, *args), result, (False, True))
    matmul = dataclasses.replace(matmul, half=format_of(half))

    def ours(lhs, rhs, *others):
        return half_matmul.bind(matmul, half, lhs.astype(stored), rhs.astype(stored), *others)

    rounds_to = BFLOAT16 if format_of(half) == BFLOAT16 else FLOAT16
    return Case(ours, plain, args, ([0], [1]), rounds_to, **options)


def _arithmetic(x, y, *, power):
    return jnp.sin(x) * y**power


def _dot(x, w):
    return lax.dot_general(x, w, (((0,), (2,)), ((1,), (0,))))


def _convolution(x, w):
    return lax.conv_general_dilated(x, w, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def _float8_matmul(plain, args, weights):
    matmul = Matmul.from_eqn(eqn := _equation(plain, *args), BFLOAT16, weights)

    def ours(*operands):
        pairs = (
            quantization.operand_quantizer(eqn, n, is_weight=weights[n])(x)
            for n, x in enumerate(operands)
        )
        values, exponents = zip(*pairs, strict=True)
        params = {"matmul": matmul, "sides": (0, 1)}
        result = quantized_matmul_p.bind(*operands, *values, *exponents, **params)
        return rescale_p.bind(
            result,
            quantization.exponent_of_product(matmul, jax.typeof(result), *exponents),
            dtype=FLOAT32,
        )

    cannot = {
        r"(jvp|grad).*(jvp|grad)": "no second derivative",
        r"linear_transpose(?!\[[23,]+\]\(jvp)": "not linear",  # but for its tangents, 2 and 3
    }
    return Case(ours, plain, args, ([0], [1]), BFLOAT16, cannot)


def _faint(case):
    """Its cotangents would all be flushed to zero in fp16."""

    def faint(fn):
        return lambda *args: 2.0**-40 * to(fn(*args), FLOAT32)

    return dataclasses.replace(case, ours=faint(case.ours), plain=faint(case.plain))


def _in_two_ways(x):
    ways = (loop_weights.gate_p.bind(3 * x, is_scaled=way) for way in (False, True))
    return computed_as(lambda x: [3 * x], [sum(ways)], x)[0]


def _softmax(*operands, half=FLOAT16):
    return half_softmax_p.bind(*operands, axes=(1,), half=half, rounds_logits=False)


# That of an integer matmul, of which `watch` only counts the runs.
_SITE = Site(Region(), at=None, dtype=np.dtype("int32"), reason=None, matmul=None)
_SCALE, _FILL, _UNLIMITED = 0.75, -1e9, Window()


def _attention(ours, masked, *masks, keys=5, half=FLOAT16):
    """`ours` takes half arrays, and `masked` changes the scores."""

    def in_half(q, k, v, *masks):
        return ours(*(to(x, half) for x in (q, k, v)), *masks)

    def plain(q, k, v, *masks):
        scores = masked(_SCALE * jnp.einsum("qhgf,khf->hgqk", q, k), *masks)
        return jnp.einsum("hgqk,khf->qhgf", jax.nn.softmax(scores), v)

    args = [grid(0, 4, 2, 2, 3), grid(1, keys, 2, 3), grid(2, keys, 2, 6), *masks]
    return Case(in_half, plain, args, ([2],), format_of(half))


def _kernel(q, k, v, *masks, window=_UNLIMITED):
    masks = (x if x.dtype == bool else to(x, q.dtype) for x in masks)
    return attention_primitives.fused_attention(
        Attention(_SCALE, window), q, k, v, KernelMask(*masks)
    )


def _in_segments(q, k, v, ids, is_token, *, when_empty):
    mask = KernelMask(is_token, ids.mT, ids, ~_packed(ids, is_token).any(-1, keepdims=True))
    return attention_primitives.fused_attention(
        Attention(_SCALE, Window(ahead=0), when_empty), q, k, v, mask
    )


def _packed(ids, is_token):
    return (ids.mT == ids) & is_token & np.tri(4, dtype=bool)


def _added(q, k, v, kept, bias=None, *, window=_UNLIMITED):
    kept = kept & np.tri(4, dtype=bool) if window.is_limited else kept
    lost = ~kept.any(-1, keepdims=True)
    dense = kept | lost
    if bias is not None:
        offsets = bias + jnp.where(kept, 0, _FILL)
        offsets -= lax.stop_gradient(offsets.max(-1, keepdims=True))
        dense = jnp.maximum(offsets, lowest_bias(FLOAT16)).astype(FLOAT16)
    mask = KernelMask(dense, lost=lost, unwindowed=lost if window.is_limited else None)
    return attention_primitives.fused_attention(Attention(_SCALE, window), q, k, v, mask)


def _in_chunks(for_a_token, has_total, linear=(), half=FLOAT16):
    """Nine tokens, so that one chunk is short."""

    def ours(features, kernel, bias, weights):
        features, *_ = varying_alike(features, kernel, bias, weights)
        results = [chunks.Result(True, jax.typeof(features).update(shape=(3, 3)))]
        layer, shared = Layer((-2,), half, None), chunks.ChunkOperand(by_token=False)
        layers = OutputLayers([layer], [shared], lambda *x: [for_a_token(*x)], results)
        if not has_total:
            return chunks.run(layers.work, features, kernel, bias)[0] * weights
        total, (rows,) = layers.with_total(
            lambda rows, others: (rows[0] * others[0]).sum(),
            [0],
            [features, kernel, bias],
            [weights],
        )
        return total + rows

    def plain(features, kernel, bias, weights):
        rows = jax.vmap(jax.vmap(for_a_token, (0, None)), (0, None))(features @ kernel, bias)
        return (rows * weights).sum() + rows if has_total else rows * weights

    args = [grid(0, 3, 3, 3), grid(1, 3, 5), grid(2, 5), grid(3, 3, 3)]
    return Case(ours, plain, args, linear, format_of(half))


X, WHERE = grid(0, 4, 7), grid(1, 4, 7) > np.float32([[1], [0], [0], [-0.6]])
BIAS, LEFT_PADDED = grid(3, 2, 1, 4, 5), np.tri(4, 5, dtype=bool)[None, None] & (np.arange(5) > 1)
IDS, IS_TOKEN = np.int32([[[[7, 7, -1, 7]]]]), np.bool_([[[[0, 1, 1, 1]]]])
DOT = [grid(0, 5, 2, 3), grid(1, 2, 4, 5)]
RAGGED = [X, grid(1, 2, 7, 3), np.int32([1, 3])]

CASES = {
    "matmul": _matmul(_dot, DOT, FLOAT16, FLOAT16),
    "matmul to fp32": _matmul(_dot, DOT, BFLOAT16, FLOAT32),
    "matmul of half operands": _matmul(_dot, DOT, FLOAT16, FLOAT32, stored=FLOAT16),
    "convolution": _matmul(_convolution, [grid(0, 2, 6, 3), grid(1, 3, 3, 4)], FLOAT16, FLOAT16),
    "ragged matmul": _matmul(
        lax.ragged_dot,
        RAGGED,
        FLOAT16,
        FLOAT16,
        jax_lacks_rules=True,
    ),
    "fp8 matmul": _float8_matmul(jnp.dot, [X, grid(1, 7, 3)], (False, True)),
    "fp8 matmul with batch axes": _float8_matmul(_dot, DOT, (True, False)),
    "dequantize": Case(
        lambda x, exponent: quantization.dequantize_p.bind(
            x.astype(quantization.OPERANDS.dtype), exponent, dtype=BFLOAT16
        ),
        lambda x, exponent: x * 2.0**exponent,
        [X, np.int32([[-3]])],
        ([0],),
        cannot={r"jvp|grad|linear_transpose": "has quantised"},
    ),
    "softmax": Case(_softmax, jax.nn.softmax, [X], rounds_to=FLOAT16),
    "softmax where": Case(
        _softmax, lambda x, where: jax.nn.softmax(x, where=where), [X, WHERE], rounds_to=FLOAT16
    ),
    "sum": Case(
        functools.partial(half_sum_p.bind, half=FLOAT16),
        lambda x, bias, stream: x + bias + stream,
        [X, grid(1, 1, 7), grid(2, 4, 7)],
        ([0, 1, 2],),
        FLOAT16,
    ),
    "norm": Case(
        normalise_p.bind,
        lambda x, mean, factor, bias: (x - mean) * factor + bias,
        [grid(0, 2, 4, 7), grid(1, 2, 1, 1), grid(2, 2, 1, 7), grid(3, 1, 1, 7)],
        ([0, 1, 3], [2, 3]),
    ),
    "relu": Case(relu_p.bind, jax.nn.relu, [X - 0.25]),
    "scale": Case(functools.partial(scale_p.bind, factor=0.3), lambda x: 0.3 * x, [X], ([0],)),
    "barrier": Case(
        functools.partial(remat_barrier_p.bind, raised=False), lambda x: x, [X], ([0],)
    ),
    "half cotangent": Case(
        functools.partial(half_cotangent_p.bind, half=FLOAT16, is_cotangent=False),
        lambda x: x,
        [X],
        ([0],),
        FLOAT16,
    ),
    "with tangent": Case(
        lambda x: with_tangent_p.bind(x.astype(FLOAT16), x), lambda x: x, [X], ([0],), FLOAT16
    ),
    "stored matmul": _faint(_matmul(_dot, DOT, STORED_FLOAT16, STORED_FLOAT16)),
    "matmul of scaled operands": _faint(_matmul(_dot, DOT, FLOAT32, FLOAT32)),
    "stored convolution": _faint(
        _matmul(_convolution, [grid(0, 2, 6, 3), grid(1, 3, 3, 4)], STORED_FLOAT16, STORED_FLOAT16)
    ),
    "stored ragged matmul": _faint(
        _matmul(lax.ragged_dot, RAGGED, STORED_FLOAT16, STORED_FLOAT16, jax_lacks_rules=True)
    ),
    "stored softmax": _faint(
        Case(functools.partial(_softmax, half=STORED_FLOAT16), jax.nn.softmax, [X], (), FLOAT16)
    ),
    "stored sum": _faint(
        Case(
            functools.partial(half_sum_p.bind, half=STORED_FLOAT16),
            jnp.add,
            [X, -X[:1]],
            ([0, 1],),
            FLOAT16,
        )
    ),
    "stored relu": _faint(
        Case(lambda x: relu_p.bind(to(x, STORED_FLOAT16)), jax.nn.relu, [X - 0.25], (), FLOAT16)
    ),
    "stored attention": _faint(_attention(_kernel, jnp.add, BIAS, half=STORED_FLOAT16)),
    "stored chunks": _faint(
        _in_chunks(lambda logits, bias: jax.nn.logsumexp(logits + bias), True, half=STORED_FLOAT16)
    ),
    "stored bf16 matmul": _faint(_matmul(_dot, DOT, STORED_BFLOAT16, STORED_BFLOAT16)),
    "stored bf16 attention": _faint(_attention(_kernel, jnp.add, BIAS, half=STORED_BFLOAT16)),
    "stored bf16 chunks": _faint(
        _in_chunks(lambda logits, bias: jax.nn.logsumexp(logits + bias), True, half=STORED_BFLOAT16)
    ),
    "unscaled": Case(unscaled_p.bind, lambda x: x, [X], ([0],)),
    "computed in another way": Case(_in_two_ways, lambda x: 3 * x, [X], ([0],)),
    "mark": Case(
        functools.partial(probes.mark_p.bind, mark=None, is_cotangent=False),
        lambda x: x,
        [X],
        ([0],),
    ),
    "watch": Case(
        functools.partial(probes.watch_p.bind, site=_SITE),
        lambda x: x,
        [X],
        ([0],),
        cannot={r"jvp|grad|linear_transpose|vmap\[\d": "mpjax's primitive 'watch'"},
    ),
    "elementwise": Case(
        lambda x, y: elementwise(_arithmetic, FLOAT32, x, y, power=2),
        functools.partial(_arithmetic, power=2),
        [grid(0, 3, 4), grid(1, 3, 4)],
    ),
    "chunks": _in_chunks(lambda logits, bias: jax.nn.logsumexp(logits + bias), False),
    "linear chunks": _in_chunks(lambda logits, bias: (logits * bias).sum(), False, ([0], [1], [2])),
    "chunks with a total": _in_chunks(lambda logits, bias: jax.nn.logsumexp(logits + bias), True),
    "attention": _attention(_kernel, lambda s: s),
    "causal attention": _attention(
        functools.partial(_kernel, window=Window(ahead=0)),
        lambda s: jnp.where(np.tri(4, dtype=bool), s, -jnp.inf),
        keys=4,
    ),
    "attention with a mask": _attention(
        _kernel, lambda s, kept: jnp.where(kept, s, -jnp.inf), np.tri(4, 5, 1, bool)[None, None]
    ),
    "attention with a bias": _attention(_kernel, jnp.add, BIAS),
    "attention in a window": _attention(
        functools.partial(_kernel, window=Window(1, 2)),
        lambda s: jnp.where(np.tri(4, k=2) > np.tri(4, k=-2), s, -jnp.inf),
        keys=4,
    ),
    "attention in segments, with replaced rows": _attention(
        functools.partial(_in_segments, when_empty=Scores.REPLACED),
        lambda s, *parts: jnp.where(_packed(*parts), s, _FILL),
        IDS,
        IS_TOKEN,
        keys=4,
    ),
    "attention in segments, with lost rows": _attention(
        functools.partial(_in_segments, when_empty=Scores.LOST),
        lambda s, *parts: s + jnp.where(_packed(*parts), 0, _FILL),
        IDS,
        IS_TOKEN,
        keys=4,
    ),
    "attention in segments, with shifted rows": _attention(
        functools.partial(_in_segments, when_empty=Scores.SHIFTED),
        lambda s, *parts: s + jnp.where(_packed(*parts), 0, -100.0),
        IDS,
        IS_TOKEN,
        keys=4,
    ),
    "attention with lost rows": _attention(
        _added, lambda s, kept: s + jnp.where(kept, 0, _FILL), LEFT_PADDED
    ),
    "attention with a bias, and lost rows that leave its window": _attention(
        functools.partial(_added, window=Window(ahead=0)),
        lambda s, kept, bias: s + bias + jnp.where(kept & np.tri(4, dtype=bool), 0, _FILL),
        LEFT_PADDED[..., :4],
        BIAS[..., :4],
        keys=4,
    ),
}
