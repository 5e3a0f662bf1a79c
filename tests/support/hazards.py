"""Plain fp32 programs that break when their inputs are cast to half, modelled on bug reports.

CASES maps a name to a builder of (fn, args): args[0] holds the weights, and fn returns one float
array. In HALF_MATMUL_UNSAFE the matmul itself is the hazard.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CASES = {}
HALF_MATMUL_UNSAFE = {}


def _register(table):
    def decorate(builder):
        table[builder.__name__] = builder
        return builder

    return decorate


case = _register(CASES)
unsafe = _register(HALF_MATMUL_UNSAFE)


def f32(a):
    return jnp.asarray(np.asarray(a, np.float32))


def normal(seed, *shape, std=1.0, mean=0.0):
    return f32(mean + std * np.random.RandomState(seed).randn(*shape))


def uniform(seed, *shape, lo=0.0, hi=1.0):
    return f32(np.random.RandomState(seed).uniform(lo, hi, shape))


def dense(seed, n_in, n_out, gain=1.0):
    return normal(seed, n_in, n_out, std=gain / n_in**0.5)


def qkv(d=16):
    return {name: dense(i, d, d) for i, name in enumerate("qkv")}


def seeded_params(module, *example):
    """Parameters of the module's shapes, without compiling its initialisers."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *example)["params"]
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten([normal(100 + i, *s.shape, std=0.25) for i, s in enumerate(leaves)])


@case
def additive_mask():
    """-1e9 becomes -inf in fp16, and the kept positions compute 0 * -inf."""

    def fn(w, x, mask):
        scores = (x @ w["q"]) @ (x @ w["k"]).T / 4 + (1 - mask) * -1e9
        return jax.nn.softmax(scores) @ (x @ w["v"])

    return fn, (qkv(), normal(9, 12, 16), f32(np.tril(np.ones((12, 12)))))


@case
def log_softmax_large_vocab():
    """The softmax denominator over 100k near-equal logits passes 65504."""

    def fn(w, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[:, None], 1)

    return fn, (dense(0, 4, 100_000, 0.02), normal(1, 2, 4), jnp.array([5, 77_777]))


@case
def log_of_softmax():
    """Small probabilities and the guard epsilon both flush to zero before log."""

    def fn(w, x):
        return jnp.log(jax.nn.softmax(x @ w) + 1e-12)

    return fn, (dense(0, 16, 32, 4.0), normal(1, 16, 16))


@case
def clipped_sigmoid_bce():
    """The upper clip 1 - 1e-6 rounds to 1, so log(1 - p) is unguarded."""

    def fn(w, x, y):
        p = jnp.clip(jax.nn.sigmoid(x @ w), 1e-6, 1 - 1e-6)
        return -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))

    y = f32(np.asarray(uniform(2, 64, 8)) > 0.5)
    return fn, (dense(0, 16, 8, 3.2), normal(1, 64, 16), y)


@case
def gelu_cubic():
    """Tanh-GELU stays finite forward but its derivative forms 0 * inf."""

    def fn(w, x):
        return jax.nn.gelu(x @ w["up"]) @ w["down"]

    w = {"up": dense(0, 16, 32), "down": dense(1, 32, 8)}
    return fn, (w, normal(2, 16, 16, std=100.0))


@case
def residual_stream_overflow():
    """Each branch fits in fp16; their running sum does not."""
    norm = nn.RMSNorm(use_scale=False)

    def fn(w, x):
        for block in w:
            x = x + norm.apply({}, x) @ block
        return norm.apply({}, x)

    w = [f32(9000 * np.eye(16) + np.asarray(dense(i, 16, 16, 2000))) for i in range(5)]
    return fn, (w, normal(9, 8, 16))


@case
def box_iou():
    """Pixel areas overflow fp16 and pixel corners are too coarse in bf16."""

    def fn(w, feats, anchors, targets):
        boxes = anchors + 4 * (feats @ w)
        lo = jnp.maximum(boxes[:, :2], targets[:, :2])
        hi = jnp.minimum(boxes[:, 2:], targets[:, 2:])
        inter = jnp.prod(jnp.maximum(hi - lo, 0), axis=1)
        areas = sum((b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1]) for b in (boxes, targets))
        return inter / (areas - inter)

    corner = np.asarray(uniform(2, 32, 2, lo=600, hi=1500))
    size = np.geomspace(24, 500, 32)[:, None]
    anchors = np.concatenate([corner, corner + size], 1)
    args = dense(0, 16, 4, 0.25), normal(1, 32, 16), f32(anchors), f32(anchors + size / 5)
    return fn, args


@case
def rmsnorm_square_overflow():
    """Squares above 65504 make a hand-written RMSNorm return finite zeros."""

    def fn(w, x):
        h = x @ w["w"]
        return h * lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-6) * w["scale"]

    w = {"w": dense(0, 16, 32), "scale": normal(1, 32, std=0.1, mean=1)}
    return fn, (w, normal(2, 16, 16, std=200.0))


@case
def layernorm_tiny_epsilon():
    """Epsilon 1e-12 is zero in fp16, so an all-zero padding row gives 0 / 0."""

    def fn(w, x, mask):
        h = (x * mask) @ w
        h = h - h.mean(-1, keepdims=True)
        return h / jnp.sqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-12) * mask

    return fn, (dense(0, 16, 32), normal(1, 12, 16), f32(np.arange(12)[:, None] < 9))


@case
def one_pass_variance():
    """E[x^2] - E[x]^2 cancels when the mean is large beside the spread."""

    def fn(w, x, offset):
        h = x @ w + offset
        mean = h.mean(0)
        return (h - mean) * lax.rsqrt((h * h).mean(0) - mean**2 + 1e-5)

    return fn, (dense(0, 16, 16), normal(1, 64, 16), uniform(2, 16, lo=8, hi=15))


@case
def flax_batchnorm_large_running_var():
    """Casting batch_stats with everything else turns a variance of 9e4 into inf."""
    bn = nn.BatchNorm(use_running_average=True, use_scale=False, use_bias=False)

    def fn(w, stats, x):
        return bn.apply({"batch_stats": stats}, x @ w)

    stats = {"mean": normal(1, 16, std=10), "var": uniform(2, 16, lo=7e4, hi=1.1e5)}
    return fn, (dense(0, 16, 16), stats, normal(3, 32, 16, std=300))


@case
def flax_batchnorm_stats_in_scan():
    """BatchNorm takes half statistics and returns fp32 ones, breaking the carry."""
    bn = nn.BatchNorm(use_running_average=False, use_scale=False, use_bias=False)

    def fn(w, stats, batches):
        def step(stats, x):
            y, new = bn.apply({"batch_stats": stats}, x @ w, mutable=["batch_stats"])
            return new["batch_stats"], y

        stats, ys = lax.scan(step, stats, batches)
        return ys * stats["var"]

    stats = {"mean": f32(np.zeros(8)), "var": f32(np.ones(8))}
    return fn, (dense(0, 8, 8), stats, normal(1, 4, 16, 8))


def _rotate(h, angle):
    a, b = jnp.split(h, 2, axis=-1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def _rope_args():
    inv_freq = f32(10000.0 ** (-np.arange(8) / 8))
    return dense(0, 16, 16), normal(1, 64, 16), jnp.asarray(np.arange(4000, 4064)), inv_freq


@case
def rope_phase():
    """Integer positions times a half frequency table give a half-precision angle."""

    def fn(w, x, positions, inv_freq):
        return _rotate(x @ w, positions[:, None] * inv_freq)

    return fn, _rope_args()


@case
def timestep_embedding():
    """A float timestep is rounded at the input cast, before any op sees it."""

    def fn(w, t):
        angle = t[:, None] * jnp.exp(-jnp.log(10000.0) * jnp.arange(16) / 16)
        return jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], -1) @ w

    return fn, (dense(0, 32, 16), uniform(1, 32, lo=500, hi=1000))


@case
def embedding_scatter_add():
    """The gather's gradient adds thousands of terms into one half-precision row."""

    def fn(w, ids):
        return w["table"][ids] @ w["out"]

    ids = jnp.asarray(np.random.RandomState(2).randint(0, 2, 16384))
    return fn, ({"table": normal(0, 2, 8), "out": dense(1, 8, 4)}, ids)


@case
def global_avg_pool():
    """avg_pool sums its window in the input dtype, unlike jnp.mean."""

    def fn(w, x):
        return nn.avg_pool(nn.relu(x @ w), (64, 64))

    return fn, (uniform(0, 4, 4, lo=1, hi=4), uniform(1, 1, 64, 64, 4, lo=1, hi=4))


@case
def dice_pixel_sum():
    """jnp.sum accumulates in fp32 but rounds its result back, past 65504."""

    def fn(w, x, y):
        p = jax.nn.sigmoid(x @ w)[..., 0]
        return 1 - 2 * jnp.sum(p * y) / (jnp.sum(p) + jnp.sum(y) + 1)

    x = normal(1, 384, 384, 2)
    return fn, (f32([[0.8], [-0.5]]), x, f32(np.asarray(x)[..., 0] > 0))


@case
def cumsum_window():
    """Differences of a long prefix sum keep only the prefix's coarse spacing."""

    def fn(w, x):
        total = jnp.cumsum(jax.nn.softplus(x @ w), axis=0)
        return total[4:] - total[:-4]

    return fn, (dense(0, 8, 4), normal(1, 2048, 8))


@case
def scan_layers_carry():
    """An fp32 constant inside a scanned layer changes the carry's dtype."""

    def fn(w, x):
        def layer(h, kernel):
            return h + jnp.tanh(h @ kernel) * jnp.linspace(0.5, 1, 16), None

        return lax.scan(layer, x, w)[0]

    return fn, (normal(0, 3, 16, 16, std=0.25), normal(1, 8, 16))


@case
def cond_branch_dtype():
    """One branch follows the input dtype and the other makes fp32 zeros."""

    def fn(w, x, keep):
        return x + lax.cond(keep, lambda: jnp.tanh(x @ w), lambda: jnp.zeros(x.shape))

    return fn, (dense(0, 16, 16), normal(1, 8, 16), jnp.asarray(True))


@case
def kv_cache_update():
    """A half key cannot be written into a cache made with default-dtype zeros."""

    def fn(w, x):
        cache = lax.dynamic_update_slice(jnp.zeros((16, 16)), x @ w["k"], (4, 0))
        return (x @ w["q"]) @ cache.T

    return fn, ({"q": dense(0, 16, 16), "k": dense(1, 16, 16)}, normal(2, 8, 16))


@case
def conv_after_fp32_constant():
    """Normalising by fp32 constants hands lax.conv two different dtypes."""

    def fn(w, image):
        image = (image - jnp.array([0.5, 0.45, 0.4])[:, None, None]) / 0.25
        return lax.conv(image, w, (1, 1), "SAME")

    return fn, (normal(0, 4, 3, 3, 3, std=0.2), uniform(1, 2, 3, 8, 8))


@case
def flax_lstm_carry():
    """The carry starts in fp32, so the recurrent matmul quietly runs in fp32."""
    rnn = nn.RNN(nn.OptimizedLSTMCell(8))
    x = normal(1, 4, 12, 8)

    def fn(w, x):
        return rnn.apply({"params": w}, x)

    return fn, (seeded_params(rnn, x), x)


@case
def scan_weight_gradient():
    """A weight cast once outside a scan has its gradient summed in half across steps."""

    def fn(w, xs):
        def step(h, x):
            h = jnp.tanh(h @ w["h"] + x @ w["x"])
            return h, h

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    w = {"h": dense(0, 8, 8, 0.3), "x": dense(1, 8, 8, 0.5)}
    return fn, (w, normal(2, 4096, 2, 8, std=0.5, mean=0.5))


@case
def custom_vjp_fp32_cotangent():
    """A backward rule that uses an fp32 constant returns the wrong cotangent dtype."""

    @jax.custom_vjp
    def damp(h):
        return h

    damp.defvjp(lambda h: (h, None), lambda _, g: (g * jnp.linspace(0.5, 1, 16),))

    def fn(w, x):
        return lax.scan(lambda h, k: (damp(jnp.tanh(h @ k)), None), x, w)[0]

    return fn, (normal(0, 2, 16, 16, std=0.25), normal(1, 8, 16))


@case
def remat_attention():
    """Control: recomputed values may round differently, and remat must survive a rewrite."""

    @jax.checkpoint
    def fn(w, x):
        return jax.nn.softmax((x @ w["q"]) @ (x @ w["k"]).T / 4) @ (x @ w["v"])

    return fn, (qkv(), normal(9, 12, 16))


@case
def rfft_long_conv():
    """rfft accepts neither half dtype."""

    def fn(w, x):
        spectrum = jnp.fft.rfft(x @ w["in"], axis=0) * jnp.fft.rfft(w["filter"], axis=0)
        return jnp.fft.irfft(spectrum, axis=0)

    w = {"in": dense(0, 8, 8), "filter": normal(1, 32, 8, std=0.2)}
    return fn, (w, normal(2, 32, 8))


@case
def numpy_scalar_promotion():
    """np.sqrt returns a strongly typed scalar, so every later matmul is fp32."""

    def fn(w, x):
        h = x @ w[0] / np.sqrt(2)
        return jnp.tanh(jnp.tanh(h) @ w[1]) @ w[2]

    return fn, ([dense(i, 16, 16) for i in range(3)], normal(9, 8, 16))


@case
def categorical_tail():
    """Gumbel noise drawn in the logits' dtype is too short-tailed to pick rare classes."""

    def fn(w, x, prior):
        logits = x @ w + prior
        draws = jax.random.categorical(jax.random.key(0), logits, shape=(1024, 2))
        return jax.nn.log_softmax(logits)[:, 0] * jnp.mean(draws != 0, axis=0)

    return fn, (dense(0, 8, 512, 0.2), normal(1, 2, 8), f32(7.0 * (np.arange(512) == 0)))


@case
def rope_phase_einsum():
    """Positions times frequencies written as einsum is an outer product, which stays fp32."""

    def fn(w, x, positions, inv_freq):
        return _rotate(x @ w, jnp.einsum("t,f->tf", positions, inv_freq))

    return fn, _rope_args()


@case
def iterative_box_refinement():
    """Pixel boxes feed the next stage's matmul and must still be exact for the residual."""

    def fn(w, boxes, targets):
        for stage in w:
            boxes = jnp.maximum(boxes + jnp.tanh(boxes @ stage), 0)
        return boxes - targets

    boxes = uniform(1, 32, 4, lo=600, hi=1500)
    return fn, ([normal(i, 4, 4, std=2e-4) for i in range(3)], boxes, boxes + normal(9, 32, 4))


@case
def ode_state_small_steps():
    """A state that only ever feeds matmuls still must not drop steps below its half spacing."""

    def fn(w, x):
        state = jax.nn.relu(x @ w["in"] + 4)
        for _ in range(48):
            state = jax.nn.relu(state + 1e-3 * (state @ w["step"]))
        return state @ w["out"] - jax.nn.relu(x @ w["in"] + 4) @ w["out"] / 1.25

    w = {"in": dense(0, 8, 8), "step": f32(np.eye(8)), "out": uniform(2, 8, 4, lo=0.5)}
    return fn, (w, normal(3, 16, 8))


@case
def learned_anchor_refinement():
    """Coordinates made of a matmul and a per-channel offset feed a matmul and a difference."""

    def fn(w, feats, offset, targets):
        boxes = jax.nn.relu(feats @ w["box"] + offset)
        return boxes + jnp.tanh(boxes @ w["refine"]) - targets

    w = {"box": dense(0, 8, 4), "refine": normal(1, 4, 4, std=2e-4)}
    offset = uniform(2, 4, lo=600, hi=1500)
    return fn, (w, normal(3, 32, 8), offset, offset + normal(4, 32, 4))


@case
def attention_entropy():
    """Attention weights that feed a matmul and a logarithm must keep their smallest values."""

    def fn(w, x):
        weights = jax.nn.softmax((x @ w["q"]) @ (x @ w["k"]).T)
        return weights @ (x @ w["v"]) + jnp.log(weights + 1e-30).mean(-1, keepdims=True)

    return fn, (qkv(), normal(9, 12, 16, std=1.2))


@case
def conv_stream_with_offset():
    """A stream of convolution results and a large offset, whose spread is what matters."""

    def fn(w, x, offset):
        h = lax.conv(x, w["a"], (1, 1), "SAME") + offset[:, None, None]
        h = h + lax.conv(jnp.tanh(h - offset[:, None, None]), w["b"], (1, 1), "SAME")
        return h - h.mean((2, 3), keepdims=True)

    w = {"a": normal(0, 4, 4, 3, 3, std=0.2), "b": normal(1, 4, 4, 3, 3, std=0.2)}
    return fn, (w, normal(2, 2, 4, 6, 6), uniform(3, 4, lo=200, hi=900))


@case
def qk_overflow_before_scale():
    """The raw query-key product passes 65504 before it is scaled down."""

    def fn(w, x):
        return (x @ w["q"]) @ (x @ w["k"]).T / 4

    return fn, ({"q": dense(0, 16, 16), "k": dense(1, 16, 16)}, normal(9, 12, 16, std=100))


@unsafe
def qk_overflow_without_scale():
    """The query-key product itself passes 65504, and another matmul reads it."""

    def fn(w, x):
        return (x @ w["q"]) @ (x @ w["k"]).T @ (x / 1e4)

    return fn, ({"q": dense(0, 16, 16), "k": dense(1, 16, 16)}, normal(9, 12, 16, std=100))


@unsafe
def expanded_squared_distance():
    """|a|^2 + |b|^2 - 2ab magnifies the rounding of the matmul for nearby points."""

    def fn(codes, x):
        return (x * x).sum(1)[:, None] + (codes * codes).sum(1) - 2 * x @ codes.T

    return fn, (normal(0, 8, 16, std=0.1, mean=3), normal(1, 16, 16, std=0.1, mean=3))
