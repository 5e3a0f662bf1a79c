"""Ways of writing attention. Query, key and value have the shape (batch, length, heads, size)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from support.helpers import normal

LOWEST = jnp.finfo(jnp.float32).min


def attend(scores=lambda s: s, weights=lambda p: p, softmax=jax.nn.softmax):
    def attention(q, k, v):
        logits = scores(jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5)
        return jnp.einsum("bhqk,bkhd->bqhd", weights(softmax(logits)), v)

    return attention


def where(make_mask, fill=LOWEST):
    return attend(lambda s: jnp.where(make_mask(s), s, fill))


def tri(s, k=0):
    return jnp.tril(jnp.ones(s.shape[-2:], bool), k)


def random_mask(s):
    """The first row of the first example keeps nothing."""
    kept = np.random.RandomState(0).rand(len(s), 1, *s.shape[-2:]) < 0.7
    kept[0, 0, 0] = False
    return kept


def padding(s):
    """The first example is all padding."""
    return (jnp.arange(s.shape[-1]) < 5 * jnp.arange(len(s))[:, None])[:, None, None]


def one_head(q, k, v, mask=True):
    return jax.nn.softmax(jnp.where(mask, q @ k.T / 3, -1e9)) @ v


def mapped(fn):
    return jax.vmap(jax.vmap(fn, 1, 1))


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (jax.nn.softmax(q @ (k / 3).mT) @ v).swapaxes(1, 2)


def merged_batch(q, k, v):
    b, n, h, d = q.shape
    q, k, v = (x.swapaxes(1, 2).reshape(b * h, -1, d) for x in (q, k, v))
    scores = (q @ k.mT / 3).reshape(b, h, n, -1) + normal(7, h, n, k.shape[1])
    return (jax.nn.softmax(scores).reshape(b * h, n, -1) @ v).reshape(b, h, n, d).swapaxes(1, 2)


def keys_first(q, k, v):
    scores = jnp.einsum("bkhd,bqhd->bkqh", k, q) / 3
    mask = jnp.arange(k.shape[1])[:, None, None] <= jnp.arange(q.shape[1])[:, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf), axis=1)
    return jnp.einsum("bkhd,bkqh->bqhd", v, weights)


def grouped(q, k, v):
    """As Gemma does it."""
    b, n, h, d = q.shape
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(b, n, 2, -1, d) / 3, k[:, :, :2])
    scores = jnp.where(tri(scores[:, :, 0, 0])[:, None], scores.reshape(b, n, h, -1), -2e38)
    weights = jax.nn.softmax(scores).reshape(b, n, 2, h // 2, -1)
    return jnp.einsum("btkgs,bskh->btkgh", weights, v[:, :, :2]).reshape(q.shape)


def repeated(repeat, heads=2):
    return lambda q, k, v: attend()(
        q, *(repeat(x[:, :, :heads], q.shape[2] // heads) for x in (k, v))
    )


def written_out(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def in_loop(wrap):
    def attention(q, k, v):
        mask = nn.make_causal_mask(q[..., 0, 0])
        return wrap(lambda q, mask: nn.dot_product_attention(q, k, v, mask=mask), q, mask)

    return attention


def nnx_scanned(layer, q, mask):
    scan = nnx.scan(
        lambda q, mask: layer(q, mask), in_axes=(nnx.Carry, None), out_axes=nnx.Carry, length=2
    )
    return scan(q, mask)


def distance(s):
    return jnp.arange(s.shape[-2])[:, None] - jnp.arange(s.shape[-1])


def documents(s):
    """Ids in no order, with the extremes of int32 among them. Zero is padding."""
    ids = np.int32([0, 1, 2, -1, 2**31 - 1, -(2**31)])
    return jnp.asarray(np.random.RandomState(1).choice(ids, (len(s), s.shape[-1])))


def same_document(s):
    return (documents(s)[:, :, None] == documents(s)[:, None])[:, None]


def holes(s):
    """Padding anywhere in a row. The first query sees no key."""
    return (documents(s) != 0).at[:, 0].set(False)[:, None, None]


def combined(s):
    """As T5X and Flax's examples make it. A query that is padding sees no key."""
    ids = documents(s)
    return nn.combine_masks(
        nn.make_causal_mask(ids),
        nn.make_attention_mask(ids != 0, ids != 0),
        nn.make_attention_mask(ids, ids, jnp.equal),
    )


def as_bias(make_mask, fill=-1e10):
    def bias(s):
        mask = make_mask(s)
        return lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, fill))

    return bias


def added(make_bias):
    return attend(lambda s: s + make_bias(s))


def made_outside(make, wrap, is_bias=False):
    def attention(q, k, v):
        def layer(q, mask):
            return (added if is_bias else where)(lambda _: mask)(q, k, v)

        return wrap(layer, q, make(jnp.zeros((len(q), 1, q.shape[1], q.shape[1]))))

    return attention


def scanned(layer, q, mask):
    return lax.scan(lambda q, _: (jax.checkpoint(layer)(q, mask), None), q, length=2)[0]


def branched(layer, q, mask):
    return lax.cond(q[0, 0, 0, 0] < 9, layer, lambda q, _: q, q, mask)


def divided_late(divide=lambda result, total: result / total):
    def attention(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
        scores = jnp.where(tri(scores), scores, LOWEST)
        terms = jnp.exp(scores - scores.max(-1, keepdims=True))
        result = jnp.einsum("bhqk,bkhd->bhqd", terms, v)
        return divide(result, terms.sum(-1, keepdims=True)).swapaxes(1, 2)

    return attention


def like_maxtext(q, k, v):
    (b, n, h, d), low = q.shape, -0.7 * float(jnp.finfo(jnp.float32).max)
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(b, n, 2, -1, d) / 4, k[:, :, :2])
    is_kept = (
        same_document(scores)[:, None] & tri(scores) & (documents(scores) != 0)[:, None, None, None]
    )
    scores = jnp.where(jnp.where(is_kept, 0.0, low) >= low / 2, scores, low).reshape(b, h, n, n)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = jnp.moveaxis(terms.sum(-1, keepdims=True), -2, 1)
    result = jnp.einsum("bkgts,bskd->btkgd", terms[..., :n].reshape(b, 2, -1, n, n), v[:, :, :2])
    return result.reshape(q.shape) / total


def slopes(s):
    return 0.25 * normal(5, s.shape[1], 1, 1) * jnp.arange(s.shape[-1])


TABLE = np.tril(np.ones((1, 1, 256, 256), bool))
NONE, CAUSAL, BOOLEAN, BIAS = "unmasked", "causal", "mask", "bias"
WINDOW, SLIDING, PADDING = "window", "causal + window", "key padding"
PADDED, PACKED = "causal + key padding", "causal + segments"
CAUSAL_AND_MASK, CAUSAL_AND_BIAS = "causal + mask", "causal + bias"

# Each with what the kernel must be given.
FUSED = {
    "Linen": (nn.dot_product_attention, NONE),
    "NNX": (nnx.dot_product_attention, NONE),
    "jax.nn": (jax.nn.dot_product_attention, NONE),
    "matmul": (heads_first, NONE),
    "vmap": (mapped(one_head), NONE),
    "written out": (attend(softmax=written_out), NONE),
    "unshifted": (attend(softmax=lambda s: (e := jnp.exp(s)) / e.sum(-1, keepdims=True)), NONE),
    "shifted twice": (attend(lambda s: s - lax.stop_gradient(s.max(-1, keepdims=True))), NONE),
    "named": (attend(weights=lambda p: checkpoint_name(p, "p")), NONE),
    "unread copy": (attend(weights=lambda p: (p.mean(1), p)[1]), NONE),
    "factor for each head": (attend(lambda s: s * normal(3, s.shape[1], 1, 1)), NONE),
    "negative factor": (attend(lambda s: s / -2), NONE),
    "all kept": (where(lambda s: jnp.ones(s.shape[-2:]) > 0), NONE),
    "cross": (lambda q, k, v: attend()(q[:, :6], k, v), NONE),
    "shared memory": (
        lambda q, k, v: jax.vmap(jax.vmap(one_head, 1, 1), (0, None, None))(q, k[0], v[0]),
        NONE,
    ),
    "repeat": (repeated(lambda x, n: jnp.repeat(x, n, 2)), NONE),
    "tile": (repeated(lambda x, n: jnp.tile(x, (1, 1, n, 1))), NONE),
    "one key head": (repeated(lambda x, n: jnp.repeat(x, n, 2), heads=1), NONE),
    "jax.nn grouped": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
        NONE,
    ),
    "jax.nn causal": (lambda *a: jax.nn.dot_product_attention(*a, is_causal=True), CAUSAL),
    "make_causal_mask": (in_loop(lambda layer, *a: layer(*a)), CAUSAL),
    "tril": (where(tri, -jnp.inf), CAUSAL),
    "triu": (attend(lambda s: jnp.where(jnp.triu(jnp.ones(s.shape[-2:]), 1) > 0, -1e9, s)), CAUSAL),
    "added": (attend(lambda s: s + (1.0 - tri(s)) * -1e4), CAUSAL),
    "subtracted": (attend(lambda s: s - 1e10 * ~tri(s)), CAUSAL),
    "from NumPy": (where(lambda s: np.tri(s.shape[-1], dtype=bool)), CAUSAL),
    "from a table": (
        where(lambda s: lax.dynamic_slice(TABLE, (0, 0, 3, 3), (1, 1, *s.shape[-2:]))),
        CAUSAL,
    ),
    "softmax where": (attend(softmax=lambda s: jax.nn.softmax(s, where=tri(s))), CAUSAL),
    "keys first": (keys_first, CAUSAL),
    "grouped": (grouped, CAUSAL),
    "vmap causal": (mapped(lambda q, k, v: one_head(q, k, v, jnp.tri(len(q), dtype=bool))), CAUSAL),
    "remat": (in_loop(lambda layer, *a: jax.checkpoint(layer)(*a)), CAUSAL),
    "scan": (
        in_loop(
            lambda f, q, m: lax.scan(lambda q, _: (jax.checkpoint(f)(q, m), None), q, length=2)[0]
        ),
        CAUSAL,
    ),
    "nnx.scan": (in_loop(nnx_scanned), CAUSAL),
    # These only look causal.
    "one ahead": (where(lambda s: tri(s, 1)), WINDOW),
    "strict": (where(lambda s: tri(s, -1)), CAUSAL_AND_MASK),
    "backwards": (where(lambda s: tri(s).T), WINDOW),
    "window": (where(lambda s: tri(s) & ~tri(s, -3)), SLIDING),
    "prefix": (where(lambda s: tri(s) | (jnp.arange(s.shape[-1]) < 2)), BOOLEAN),
    "one hole": (
        where(
            lambda s: np.where(
                np.arange(s[0, 0].size).reshape(s.shape[-2:]) == s[0, 0].size - 2,
                False,
                np.tri(s.shape[-1], dtype=bool),
            )
        ),
        BOOLEAN,
    ),
    "bf16 positions": (
        where(lambda s: (p := (jnp.arange(s.shape[-1]) + 500).astype(jnp.bfloat16))[:, None] >= p),
        BOOLEAN,
    ),
    "shifted slice": (
        where(lambda s: jnp.asarray(TABLE)[..., 2 : 2 + s.shape[-2], : s.shape[-1]]),
        WINDOW,
    ),
    "over heads": (
        where(lambda s: jnp.arange(s.shape[1])[:, None, None] >= jnp.arange(s.shape[-1])),
        BOOLEAN,
    ),
    "not square": (lambda q, k, v: where(tri)(q[:, :6], k, v), BOOLEAN),
    "changed by a loop": (
        in_loop(
            lambda f, q, m: lax.scan(lambda c, _: ((f(*c), c[1].mT), None), (q, m), length=2)[0][0]
        ),
        BOOLEAN,
    ),
    "causal and padded": (where(lambda s: tri(s) & padding(s)), PADDED),
    "two masks": (
        attend(lambda s: jnp.where(tri(s), s, -jnp.inf) + jnp.where(padding(s), 0, -1e30)),
        CAUSAL_AND_MASK,
    ),
    "random": (where(random_mask), BOOLEAN),
    "padding": (where(padding), PADDING),
    "BERT's padding": (attend(lambda s: s + (1.0 - padding(s)) * -1e4), PADDING),
    "left padding": (
        attend(lambda s: s + jnp.where(tri(s) & padding(s)[..., ::-1], 0, LOWEST)),
        PADDED,
    ),
    "empty softmax": (attend(softmax=lambda s: jax.nn.softmax(s, where=random_mask(s))), BOOLEAN),
    "jax.nn masked": (
        lambda q, k, v: jax.nn.dot_product_attention(
            q, k, v, mask=random_mask(jnp.zeros((len(q), q.shape[1], q.shape[1])))
        ),
        BOOLEAN,
    ),
    "bias": (
        lambda q, k, v: nn.dot_product_attention(
            q, k, v, normal(3, 1, q.shape[2], q.shape[1], k.shape[1])
        ),
        BIAS,
    ),
    "large bias": (attend(lambda s: s + 3000 + 0.25 * jnp.arange(s.shape[-1])), BIAS),
    "bias, then scale": (attend(lambda s: (s + normal(3, *s.shape[-2:])) / 2), BIAS),
    "bias and mask": (
        attend(lambda s: jnp.where(random_mask(s), s + normal(3, *s.shape[1:]), LOWEST)),
        BIAS,
    ),
    "small penalty": (attend(lambda s: s - 3.0 * ~tri(s)), BIAS),
    "two close masks": (
        attend(lambda s: s - 1e4 * ~tri(s) - 10001.0 * ~padding(s)),
        CAUSAL_AND_BIAS,
    ),
    "merged batch": (merged_batch, BIAS),
    # Masks of several parts.
    "window by distance": (where(lambda s: (distance(s) >= 0) & (distance(s) < 4)), SLIDING),
    "window on both sides": (where(lambda s: abs(distance(s)) <= 2), WINDOW),
    "window from NumPy": (
        where(lambda s: np.tri(s.shape[-1]) > np.tri(s.shape[-1], k=-3)),
        SLIDING,
    ),
    "jax.nn window": (
        lambda *a: jax.nn.dot_product_attention(*a, is_causal=True, local_window_size=(2, 5)),
        SLIDING,
    ),
    "window with a gap": (where(lambda s: tri(s) & (distance(s) != 2)), CAUSAL_AND_MASK),
    "padded window": (
        where(lambda s: tri(s) & holes(s) & ~tri(s, -4)),
        "causal + window + key padding",
    ),
    "product": (where(lambda s: tri(s).astype(float) * holes(s) > 0), PADDED),
    "product with any numbers": (
        where(lambda s: tri(s) * normal(3, len(s), 1, 1, s.shape[-1]) > 0),
        BOOLEAN,
    ),
    "neither": (attend(lambda s: jnp.where(~tri(s) | ~holes(s), -1e9, s)), PADDED),
    "either": (where(lambda s: tri(s) | holes(s)), BOOLEAN),
    "two wheres": (
        attend(lambda s: jnp.where(holes(s), jnp.where(tri(s), s, -1e9), -1e9)),
        PADDED,
    ),
    "two fills": (
        attend(lambda s: jnp.where(tri(s), jnp.where(holes(s), s, -1e30), -1e9)),
        CAUSAL_AND_MASK,
    ),
    "two added masks": (
        added(lambda s: jnp.where(tri(s), 0, -1e9) + jnp.where(holes(s), 0, -1e9)),
        CAUSAL_AND_MASK,
    ),
    "mild padding": (added(as_bias(lambda s: tri(s) & holes(s), -1e4)), PADDED),
    "causal and random": (where(lambda s: tri(s) & random_mask(s)), CAUSAL_AND_MASK),
    "added and random": (added(as_bias(lambda s: tri(s) & random_mask(s))), CAUSAL_AND_MASK),
    "padded both ways": (where(lambda s: holes(s) & holes(s).mT), PADDING),
    "padded queries": (where(lambda s: tri(s) & holes(s).mT), CAUSAL),
    "packed": (where(lambda s: tri(s) & same_document(s)), PACKED),
    "packed both ways": (where(same_document), "segments"),
    "other documents": (where(lambda s: tri(s) & ~same_document(s)), CAUSAL_AND_MASK),
    "ids of floats": (
        where(lambda s: (ids := documents(s)[:, None, None] / 4) == ids.mT),
        BOOLEAN,
    ),
    "combine_masks": (where(combined), "causal + segments + key padding"),
    "select into a bias": (added(as_bias(combined)), "causal + segments + key padding"),
    "bias under a mask": (added(lambda s: jnp.where(tri(s), slopes(s), LOWEST)), BIAS),
    "bias plus a mask": (added(lambda s: slopes(s) + as_bias(combined)(s)), BIAS),
    "bias, then masks": (
        attend(lambda s: jnp.where(combined(s), s + slopes(s), LOWEST)),
        CAUSAL_AND_BIAS,
    ),
    "bias that undoes a mask": (
        added(lambda s: jnp.where(tri(s), 0, -1e4) + np.float32(1e4 * ~random_mask(s))),
        BIAS,
    ),
    "scaled bias and mask": (added(lambda s: (slopes(s) + as_bias(tri)(s)) / 2), BIAS),
    "added -1e8": (added(as_bias(lambda s: tri(s) & holes(s), -1e8)), PADDED),
    "stopped": (where(lambda s: lax.stop_gradient(tri(s) & holes(s))), PADDED),
    "scattered": (
        where(lambda s: jnp.ones(s.shape[-2:], bool).at[jnp.triu_indices(s.shape[-1], 1)].set(0)),
        BOOLEAN,
    ),
    "saturating cast": (where(lambda s: jnp.where(tri(s), 0, 1e10).astype(int) <= 0), BOOLEAN),
    "positions outside a scan": (
        lambda q, k, v: scanned(
            lambda q, at: where(lambda _: at[:, None] >= at)(q, k, v), q, jnp.arange(q.shape[1])
        ),
        CAUSAL,
    ),
    "packed outside a scan": (made_outside(combined, scanned), "causal + segments + key padding"),
    "bias outside a scan": (
        made_outside(lambda s: slopes(s) + as_bias(combined)(s), scanned, is_bias=True),
        BIAS,
    ),
    "padded outside a branch": (made_outside(lambda s: tri(s) & holes(s), branched), PADDED),
    # The softmax divides after the values.
    "divided late": (divided_late(), CAUSAL),
    "times a reciprocal": (divided_late(lambda result, total: 1 / total * result), CAUSAL),
    "MaxText": (like_maxtext, "causal + segments + key padding"),
    "wider values": (lambda q, k, v: attend()(q[..., :8], k[..., :8], v), NONE),
}


def with_entropy(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v) + weights.max()


def over_heads(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), axis=1)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def over_queries(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k), axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def dropped(q, k, v):
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.1, "deterministic": False}
    return nn.dot_product_attention(q, k, v, **options)


# Each with a part of the reason.
DECLINED = {
    "dropout": (dropped, "dropout"),
    "capped": (attend(lambda s: 5 * jnp.tanh(s / 5)), "capped"),
    "clipped": (attend(lambda s: jnp.clip(s, -2, 2)), "capped"),
    "read elsewhere": (with_entropy, "used elsewhere"),
    "over heads": (over_heads, "does not sum over"),
    "over queries": (over_queries, "does not sum over"),
    "fill beside a bias": (
        attend(lambda s: jnp.where(tri(s), s, -1e4) - 1e4 * ~padding(s)),
        "equal",
    ),
    "fill beside a mask": (
        attend(lambda s: jnp.where(tri(s), s, -1e9) - 1e9 * ~padding(s)),
        "equal",
    ),
    "sink": (
        attend(lambda s: jnp.concatenate([s, s[..., :1] * 0], -1), lambda p: p[..., :-1]),
        "sinks",
    ),
    "sink in the total": (divided_late(lambda result, total: result / (total + 1)), "sinks"),
    "sink before the softmax's division": (
        attend(softmax=lambda s: (e := jnp.exp(s)) / (e.sum(-1, keepdims=True) + 1)),
        "sinks",
    ),
    "total of another row": (divided_late(lambda r, total: r / total[:, ::-1]), "rearranged"),
    "total of another head": (
        lambda *a: divided_late(lambda r, total: r / total.swapaxes(1, 2))(*(x[:, :4] for x in a)),
        "other rows",
    ),
    "total read elsewhere": (divided_late(lambda r, total: r / total + total), "used elsewhere"),
    "undivided result read elsewhere": (divided_late(lambda r, total: r / total + r), "elsewhere"),
    "stopped total": (divided_late(lambda r, x: r / lax.stop_gradient(x)), "stop_gradient"),
    "times the total": (divided_late(jnp.multiply), "not recognise"),
    "by logsumexp": (attend(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))), "not recognise"),
    "mild fill": (where(tri, -5.0), "not low enough"),
    "factor for each key": (attend(lambda s: s * normal(3, s.shape[-1])), "scaled for each key"),
    "mask from scores": (attend(lambda s: jnp.where(s > -1, s, -1e9)), "computed from its scores"),
    "frozen weights": (attend(weights=lax.stop_gradient), "stop_gradient"),
    "reversed": (attend(weights=lambda p: p[..., ::-1]), "rearranged"),
    "highest": (lambda *a: nn.dot_product_attention(*a, precision="highest"), "HIGHEST"),
    "head size": (lambda *a: attend()(*(x[..., :6] for x in a)), "multiples of 8"),
    "one query": (lambda q, k, v: attend()(q[:, :1], k, v), "one query"),
}
