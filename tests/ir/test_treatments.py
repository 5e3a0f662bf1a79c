"""Which matmuls are converted, where their results are rounded, and what fp32 asks for."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from support.helpers import (
    dense,
    lowered_matmuls,
    make_mesh,
    matmul_lines,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

BF16, FP16 = "mixed_bfloat16", "mixed_float16"
KEY = jax.random.key(0)
X, W = normal(0, 8, 8), dense(1, 8, 8)
half = mpjax.autocast(policy=BF16)


def rounded(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), tree)


# Each puts a boundary between a product and whatever reads it.
ACROSS = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x.ravel()[0] < 1e30, f, lambda x: 0 * f(x), x),
    "scan": lambda f: lambda x: lax.map(f, x[None])[0],
}
across = pytest.mark.parametrize("wrap", ACROSS.values(), ids=ACROSS)

INTRINSICS = jnp.array([[1266.4, 0, 816.3], [0, 1266.4, 491.5], [0, 0, 1]])


def projected(offsets, points, intrinsics, wrap):
    pixels = wrap(lambda p: p @ intrinsics.T)(points + 0.01 * offsets)
    return pixels[:, :2] / pixels[:, 2:]


@across
def test_a_camera_stays_float32_and_a_narrow_layer_does_not(wrap):
    class Linen(nn.Module):
        @nn.compact
        def __call__(self, features, *geometry):
            return projected(nn.Dense(3)(features), *geometry, wrap)

    class NNX(nnx.Module):
        def __init__(self):
            self.layer, self.camera = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Variable(INTRINSICS)

        def __call__(self, features, points, _):
            return projected(self.layer(features), points, self.camera[...], wrap)

    args = normal(1, 128, 4), normal(2, 128, 3) + jnp.array([0, 0, 12]), INTRINSICS
    variables, model = Linen().init(KEY, *args), mpjax.with_policy(NNX(), BF16)
    linen = mpjax.with_policy(Linen(), BF16)
    frozen = mpjax.for_inference(linen.apply, variables, *args, policy=BF16)
    for converted, expected in [
        (lambda *a: linen.apply(variables, *a), Linen().apply(variables, *args)),
        (lambda *a: frozen(*a), Linen().apply(variables, *args)),
        (lambda *a: model(*a), NNX()(*args)),
    ]:
        assert jnp.abs(converted(*args) - expected).max() < 0.1
        assert set(operand_dtypes(converted, *args)) == {"bf16", "f32"}


def test_a_narrow_layer_in_a_scan_or_with_a_computed_kernel_is_a_layer():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.WeightNorm(nn.Dense(3))(x)
            x = nn.RNN(nn.SimpleCell(3))(x)
            return x @ jnp.tanh(self.param("kernel", nn.initializers.normal(), (5, 3))).T

    x = normal(0, 2, 5, 3)
    apply = mpjax.with_policy(Net(), BF16).apply
    assert operand_dtypes(apply, Net().init(KEY, x), x) == ["bf16"] * 4


@across
@pytest.mark.parametrize(
    "wave",
    [
        jnp.sin,
        lambda x: jnp.cos(2 * np.pi * x + 1),
        lambda x: jnp.exp(1j * x).real,
        lambda x: jnp.sin(jnp.cumsum(x, 0)),
        lambda x: jnp.sin(jnp.hypot(x, 1)),
    ],
)
def test_fourier_features(wave, wrap):
    def fn(w, xy, frequencies):
        return wrap(wave)((xy @ frequencies).reshape(-1, 32)) @ w

    args = dense(0, 32, 8), jax.random.uniform(KEY, (64, 2)), normal(1, 2, 32, std=60)
    assert relative_error(half(fn)(*args), fn(*args)) < 0.01
    assert sorted(operand_dtypes(half(fn), *args)) == ["bf16", "f32"]


def test_inference_keeps_the_frequencies_of_fourier_features_exact():
    def fn(w, xy):
        return jnp.sin(xy @ w["frequencies"]) @ w["kernel"]

    w, xy = {"kernel": dense(0, 32, 8), "frequencies": normal(1, 2, 32, std=60)}, normal(2, 9, 2)
    assert relative_error(mpjax.for_inference(fn, w, xy, policy=BF16)(xy), fn(w, xy)) < 0.01


def test_a_rotation_before_fourier_features():
    def fn(x, rotation, frequencies):
        return jnp.sin(x @ rotation @ frequencies) @ W

    args = normal(0, 50, 3, std=30), normal(1, 3, 3), normal(2, 3, 8)
    assert operand_dtypes(half(fn), *args) == ["f32", "f32", "bf16"]


def test_a_wide_layer_before_a_sine_is_converted():
    assert operand_dtypes(half(lambda x, w: jnp.sin(x @ w)), X, W) == ["bf16"]


@across
@pytest.mark.parametrize(
    "steps",
    [
        lambda x: x,
        jnp.round,
        lambda x: jnp.clip(x / 2 + 0.5, 0).T,
        lambda x: x.reshape(-1, 2).sum(1),
        lambda x: x.reshape(-1, 2) * jnp.array([1.0, 2.0]),
    ],
)
@pytest.mark.filterwarnings("ignore:mpjax found")
def test_a_product_that_becomes_an_index_is_exact(steps, wrap):
    def fn(digits, places):
        return wrap(lambda x: steps(x).astype(jnp.int32))(digits @ places)

    args = jnp.floor(5 * jax.random.uniform(KEY, (512, 6))), 5.0 ** jnp.arange(6)
    assert (half(fn)(*args) == fn(*args)).all()


def test_counting_signs_does_not_make_a_layer_an_index():
    assert operand_dtypes(half(lambda x, w: (x @ w > 0).astype(int).sum()), X, W) == ["bf16"]


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int4, bool])
def test_narrow_integer_weights(dtype):
    def fn(x, q):
        return lax.dot_general(x, q, (((1,), (0,)), ((), ())), preferred_element_type=x.dtype)

    q = (jnp.arange(64).reshape(8, 8) % 7).astype(dtype)
    step = jax.value_and_grad(lambda x: (half(fn)(x, q) ** 2).sum())
    expected = jax.value_and_grad(lambda x: ((x @ q.astype(float)) ** 2).sum())(X)
    assert operand_dtypes(step, X) == ["bf16"] * 2
    assert relative_error(step(X), expected) < 0.01


@across
def test_a_head_is_not_rounded(wrap):
    def fn(w, x):
        return 2 * wrap(lambda x: x @ w)(x)

    args = rounded((dense(0, 64, 8), normal(1, 32, 64)))
    assert relative_error(half(fn)(*args), fn(*args)) < 1e-6


def test_a_convolutional_head_is_not_rounded():
    def fn(w, x):
        return lax.conv(x, w, (1, 1), "SAME")

    args = rounded((normal(0, 2, 8, 3, 3), normal(1, 2, 8, 6, 6)))
    assert relative_error(half(fn)(*args), fn(*args)) < 1e-6


@pytest.mark.parametrize(
    ("fn", "results"),
    [
        (lambda x, w: x @ jnp.tile(w, 8), ["bf16"]),
        (lambda x, w: jnp.tanh(x[:8] @ w) @ w, ["bf16", "f32"]),
        (lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0], ["bf16"]),
    ],
    ids=["large", "hidden", "carried"],
)
def test_other_results_are_rounded(fn, results):
    assert [m.result for m in lowered_matmuls(half(fn), normal(0, 64, 8), W)] == results


@across
@pytest.mark.parametrize(
    "choose",
    [
        lambda s: lax.top_k(jax.nn.sigmoid(s), 8)[1],
        lambda s: jnp.argmax(jax.nn.softmax(s + 3), 1, keepdims=True),
        lambda s: jnp.argsort(-s)[:, :8],
        lambda s: ((s == s.max(1, keepdims=True)) * jnp.arange(64)).max(1, keepdims=True),
    ],
    ids=["top_k", "argmax", "sort", "max"],
)
def test_router_scores_are_not_rounded(choose, wrap):
    def fn(w, x):
        scores = x @ w[0]
        chosen = wrap(choose)(scores)
        return chosen, (jnp.take_along_axis(scores, chosen, 1)[:, :1] * x) @ w[1]

    args = rounded(([dense(0, 64, 64), dense(1, 64, 64)], normal(2, 512, 64)))
    assert (half(fn)(*args)[0] != fn(*args)[0]).any(1).mean() < 0.002


def test_every_layout_of_a_float32_result_runs_on_a_cpu():
    """XLA's CPU back end cannot run bf16 x bf16 = f32 once it has folded in a transpose."""
    specs = ["abc,abd->dc", "abc,abd->cd", "bac,abd->dc", "abc,adc->adb", "cab,cdb->dca"]
    operands = rounded((normal(0, 16, 16, 16), normal(1, 16, 16, 16)))

    def fn(x, y):
        return [jnp.einsum(spec, x, y).T for spec in specs]

    assert relative_error(jax.jit(half(fn))(*operands), fn(*operands)) < 1e-6


SCALES = {
    "mul": lambda s, _: s * 0.125,
    "commuted": lambda s, _: 0.088 * s,
    "sqrt": lambda s, _: s / jnp.sqrt(64),
    "transposed": lambda s, _: jax.jit(lambda s: s.T / 4 / 2)(s).T,
    "tiny": lambda s, _: s * 1e-6,
    "traced": lambda s, t: s * t,
    "after-a-mask": lambda s, _: jnp.where(jnp.tri(256, dtype=bool), s, 0) / 8,
    "after-a-sum": lambda s, _: (s + s.T / 2) / 16,
    "for-each-row": lambda s, t: s * jnp.full((256, 1), t),
    "in-a-loop": lambda s, _: lax.map(lambda row: row / 8, s),
    "in-a-checkpoint": lambda s, _: jax.checkpoint(lambda s: s / 8)(s),
}


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_a_result_is_scaled_before_it_is_rounded(scale):
    def fn(q, k, t):
        return jnp.arcsinh(scale(q @ k.T, t)) @ (k / 50)

    args = normal(0, 256, 64, std=60), normal(1, 256, 64, std=60), jnp.float32(0.1)
    assert jnp.abs(args[0] @ args[1].T).max() > 65504
    converted = mpjax.autocast(fn, FP16)
    assert relative_error(converted(*args), fn(*args)) < 5e-3
    assert set(operand_dtypes(converted, *args)) == {"f16"}
    assert not mpjax.audit(converted, *args).overflows


def test_a_large_factor_neither_overflows_nor_finds_zeros():
    for std, factor in [(1.0, 1e6), (1e-4, 1e8)]:
        args = normal(0, 64, 8, std=std), normal(1, 8, 64, std=std)
        converted = mpjax.autocast(lambda x, w, factor=factor: x @ w * factor, FP16)
        assert relative_error(converted(*args), args[0] @ args[1] * factor) < 2e-3


def test_scaled_scores_stay_half_in_memory():
    fn = mpjax.autocast(lambda q, k: jnp.tanh(q @ k.T * 0.088) @ k, FP16)
    assert (
        lowered_matmuls(fn, normal(0, 64, 8), normal(1, 64, 8), platform="cuda")[0].result == "f16"
    )


def test_the_gradient_of_scaled_scores():
    def gradient(fn):
        return jax.grad(lambda *a: fn(*a).sum(), (0, 1))(normal(0, 64, 8), normal(1, 64, 8))

    def fn(q, k):
        return jnp.tanh(q @ k.T * 0.088) @ k

    assert relative_error(gradient(mpjax.autocast(fn, FP16)), gradient(fn)) < 1e-3


def test_jaxs_attention_is_finite_where_it_is_by_hand():
    def fn(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    args = [normal(n, 2, 64, 2, 64, std=std) for n, std in enumerate((50, 50, 1))]
    assert relative_error(mpjax.autocast(fn, FP16)(*args), fn(*args)) < 0.1


def precisions(fn, *args, platform="tpu"):
    with jax.default_matmul_precision(None):  # conftest raises it on a TPU
        lines = matmul_lines(fn, *args, platform=platform)
    return [next((p for p in ("HIGHEST", "HIGH") if p in line), None) for line in lines]


island = mpjax.full_precision


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (half(lambda x, w: island(jnp.matmul)(x @ w, w)), [None, "HIGHEST"]),
        (island(jnp.matmul), ["HIGHEST"]),
        (island(lambda x, w: half(jnp.matmul)(x, w) @ w), [None, "HIGHEST"]),
        (
            half(island(lambda x, w: lax.conv(x[None, None], w[None, None], (1, 1), "SAME"))),
            ["HIGHEST"],
        ),
        (half(island(lambda x, w: lax.map(lambda x: x @ w, x))), ["HIGHEST"]),
        (jax.grad(half(island(lambda x, w: jnp.sin(x @ w).sum()))), ["HIGHEST"] * 2),
        (half(lambda x, w: mpjax.autocast(jnp.matmul, "float32")(x @ w, w)), [None, "HIGH"]),
        (mpjax.autocast(jnp.matmul, "float32"), [None]),
    ],
)
def test_float32_is_really_float32(fn, expected, platform):
    assert precisions(fn, X, W, platform=platform) == expected


def test_an_island_under_no_policy_may_read_values():
    assert island(lambda x: x if x.sum() > 0 else -x)(-jnp.ones(2)).tolist() == [1, 1]


def test_a_float32_rule_asks_for_high_and_keeps_more():
    layers = [nn.Dense(8), nn.Dense(8), nn.Dense(8, precision="highest")]
    model = mpjax.with_policy(nn.Sequential(layers), BF16, rules={"layers_[12]": "float32"})
    variables = model.init(KEY, X)
    assert precisions(model.apply, variables, X) == [None, "HIGH", "HIGHEST"]
    plain = mpjax.with_policy(nn.Sequential(layers), "float32")
    assert precisions(plain.apply, variables, X) == [None, None, "HIGHEST"]


def test_a_computed_weight_on_the_left_gets_a_float32_gradient():
    def loss(p):
        kernel = p["base"] + p["a"] @ p["b"]
        return jax.vmap(lambda x: jnp.tanh(kernel @ jnp.tanh(p["first"] @ x)))(X[:5]).sum()

    weights = {"first": W, "base": dense(2, 24, 8), "a": dense(3, 24, 8), "b": dense(4, 8, 8)}
    lines = matmul_lines(jax.grad(half(loss)), weights, platform="cuda")
    (line,) = [line for line in lines if re.search(r"<(24x5|5x24)x.*-> tensor<(24x8|8x24)x", line)]
    assert line.endswith("xf32>")


def test_an_input_beside_a_known_parameter_gets_a_half_gradient():
    layer, x = mpjax.with_policy(nn.Dense(64), BF16), normal(0, 32, 8)
    step = jax.grad(lambda v, x: layer.apply(v, x).sum(), (0, 1))
    found = lowered_matmuls(step, layer.init(KEY, x), x, platform="cuda")
    assert sorted(m.result for m in found) == ["bf16", "f32"]


@pytest.fixture
def mesh():
    with jax.set_mesh(make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2)):
        yield


def test_an_unreduced_result(mesh):
    def fn(x, w):
        parts = jnp.matmul(x, w, out_sharding=P("d", None, unreduced={"m"}))
        return jnp.tanh(jax.reshard(parts, P("d", None))) @ W

    args = jax.device_put(X, P("d", "m")), jax.device_put(W, P("m"))
    for transform in (lambda f: f, lambda f: jax.grad(lambda *a: f(*a).sum(), (0, 1))):
        converted = jax.jit(transform(half(fn)))
        assert 0 < relative_error(converted(*args), jax.jit(transform(fn))(*args)) < 0.02
        assert set(operand_dtypes(converted, *args)) == {"bf16"}


def test_reduced_weights_get_unreduced_gradients(mesh):
    def loss(w, x):
        return (jax.nn.gelu(jax.nn.relu(x @ w) @ w) ** 2).sum()

    def summed(grad):
        return jax.jit(lambda *a: jax.reshard(grad(*a), P()))(*args)

    args = jax.device_put(W, P(None, None, reduced={"d"})), jax.device_put(X, P("d"))
    state = mpjax.with_loss_scaling(optax.sgd(1.0), initial_scale=4).init(())
    assert 0 < relative_error(summed(mpjax.grad(half(loss), state)), summed(jax.grad(loss))) < 0.02


def test_parameters_restored_as_numpy_arrays_are_still_parameters():
    x = normal(0, 8, 3)
    linen = mpjax.with_policy(nn.Dense(8), BF16)
    variables = jax.tree.map(np.asarray, linen.init(KEY, x))
    model = mpjax.with_policy(jax.tree.map(np.asarray, nnx.Linear(3, 8, rngs=nnx.Rngs(0))), BF16)
    for fn in (lambda x: linen.apply(variables, x), lambda x: model(x)):
        assert operand_dtypes(fn, x) == ["bf16"]
