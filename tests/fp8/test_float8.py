"""`mixed_float8`: its arithmetic against NumPy, which layers it takes, and its transformations.

Most tests lower the width from which a layer qualifies, so that their matmuls can be small.
"""

import collections
import functools
import pickle
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from support.helpers import (
    assert_identical,
    dense,
    lowered_matmuls,
    make_mesh,
    normal,
    relative_error,
    residuals,
)

import mpjax
from mpjax._src.fp8 import quantization
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.util import devices

DEVICE = devices.default_device()
pytestmark = [
    pytest.mark.filterwarnings("ignore:This device .* no fp8 units", "error:mpjax runs no"),
    pytest.mark.skipif(
        DEVICE.platform != "cpu" and not quantization.has_units(DEVICE), reason="no fp8"
    ),
]
# Of a sum. The fp8 units of an H100 keep about 14 bits of the terms that they add at once.
ACCUMULATION = 1e-6 if DEVICE.platform == "cpu" else 1e-3
FP8, KEY, E4, E5 = "mixed_float8", jax.random.key(0), "f8E4M3FN", "f8E5M2"
X, W, HEAD = normal(0, 24, 64), dense(1, 64, 96), dense(2, 96, 8)
ROWS = np.logspace(-3, 3, 24, dtype=np.float32)[:, None]
REAL_WIDTH = quantization.MIN_WIDTH


@pytest.fixture(autouse=True)
def narrow_layers_qualify(monkeypatch):
    monkeypatch.setattr(quantization, "MIN_WIDTH", 64)


def products(fn, *args):
    return collections.Counter(m[1:] for m in lowered_matmuls(fn, *args) if m.lhs in (E4, E5))


def training(layers):
    return {(E4, E4, "bf16"): layers, (E5, E4, "f32"): layers, (E5, E4, "bf16"): layers}


def layer(x, w):
    """The result of one layer, which is not the output layer since a head reads it too."""
    y = x @ w
    return y, y @ jnp.ones((y.shape[-1], 8))


def three_products(x, w, cotangent):
    y, pullback = jax.vjp(lambda x, w: mpjax.autocast(layer, FP8)(x, w)[0], x, w)
    return y, *pullback(cotangent)


def in_numpy(array, dtype, through=np.float32, axis=None):
    """The quantised values, and their scales."""
    array = np.asarray(array).astype(through).astype(np.float64)
    largest = np.abs(array).max(axis, keepdims=True)
    scale = 2.0 ** np.ceil(np.log2(largest / {ml_dtypes.float8_e4m3fn: 240}.get(dtype, 57344)))
    return (array / scale).astype(dtype).astype(np.float64) * scale, scale


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1e-30, 1, 1e10),
        (1e30, 1e-25, 1),
        (1, 1, 1e-29),
        (1e-9, 1e9, 1e25),
        (1e-16, 1e-15, 1),
    ],
)
def test_all_three_products_are_numpys_at_any_magnitude(sizes):
    x, w, g = (size * a for size, a in zip(sizes, (X, W, normal(3, 24, 96)), strict=True))
    x, g = x * ROWS, g * ROWS[::-1]
    x8, scales = in_numpy(x, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, axis=1)
    w8, _ = in_numpy(w, ml_dtypes.float8_e4m3fn)
    g8, _ = in_numpy(g, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, axis=1)
    terms, _ = in_numpy(
        scales * np.asarray(g).astype(ml_dtypes.bfloat16), ml_dtypes.float8_e5m2, float
    )
    y, dx, dw = jax.jit(three_products)(x, w, g)
    assert max(map(relative_error, y, x8 @ w8)) < 2**-8  # the rounding of a bf16 result
    assert max(map(relative_error, dx, g8 @ w8.T)) < ACCUMULATION
    assert relative_error(dw, (x8 / scales).T @ terms) < ACCUMULATION
    assert 0.02 < relative_error(y, np.float64(x) @ np.float64(w)) < 0.05


@pytest.mark.parametrize("where", [0, 2], ids=["input", "cotangent"])
@pytest.mark.parametrize("size", [0, 1e20])
def test_no_token_changes_anothers_result_or_gradient(where, size):
    args = [X, W, normal(3, 24, 96)]
    before = three_products(*args)
    args[where] = args[where].at[-1].multiply(size)
    assert_identical([x[:-1] for x in three_products(*args)[:2]], [x[:-1] for x in before[:2]])


@pytest.mark.parametrize(("of_input", "of_cotangent"), [(1e37, 0), (0, 1e37)])
def test_a_discarded_token_spoils_no_weights_gradient(of_input, of_cotangent):
    x, g = 1e-15 * X, 1e-15 * normal(3, 24, 96)
    padded = three_products(x.at[0].set(of_input), W, g.at[0].set(of_cotangent))
    assert relative_error(padded[2], three_products(x[1:], W, g[1:])[2]) < ACCUMULATION


def test_a_row_of_zeros_keeps_its_gradient():
    g = normal(3, 24, 96)
    assert relative_error(three_products(X.at[0].set(0), W, g)[1][0], g[0] @ W.T) < 0.08


@pytest.mark.parametrize("spelling", ["etd,edh->eth", "td,edh->eth", "td,deh->teh", "td,dhe->the"])
def test_each_expert_has_its_own_scale(spelling):
    class Experts(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = jnp.einsum(spelling, x, self.param("stack", lambda _: stack))
            return y, y.reshape(-1, 96) @ HEAD

    def results(model):
        y, pullback = jax.vjp(lambda p, x: model.apply(p, x)[0], model.init(KEY, x), x)
        of_stack, of_x = pullback(normal(3, *y.shape) / sizes.reshape(-1, *[1] * (2 - at[1])))
        return [
            *jnp.unstack(y, axis=at[1]),
            *jnp.unstack(of_stack["params"]["stack"], axis=at[0]),
            of_x,
        ]

    at = [part.index("e") for part in spelling.partition(",")[2].split("->")]
    sizes, x = jnp.array([1e-8, 1e8]), jnp.stack([X, -X]) if spelling[0] == "e" else X
    stack = jnp.stack([size * W for size in sizes], at[0])
    errors = list(
        map(relative_error, results(mpjax.with_policy(Experts(), FP8)), results(Experts()))
    )
    assert min(errors) > 0.02 and max(errors) < 0.08


def test_a_result_that_the_model_wants_in_fp16_is_scaled_before_it_is_cast():
    x, w = X.astype(jnp.float16), W.astype(jnp.float16)
    y, _ = mpjax.autocast(layer, FP8 + ",params=keep")(x, w)
    assert y.dtype == jnp.float16 and 0.02 < relative_error(y, X @ W) < 0.05


def test_a_gpu_gets_no_fp8_operands_that_triton_would_sum_loosely():
    found = lowered_matmuls(three_products, X, W, X @ W, platform="cuda")
    assert sum(m.lhs == E5 for m in found) == (2 if jax.__version_info__ >= (0, 12, 1) else 0)


def test_the_largest_element_always_fits():
    largest = jnp.asarray([239, 240, 241, 255, 256, 448, 466, 3e38], jnp.float32)
    run = jax.vmap(lambda n: mpjax.autocast(layer, FP8)(X.at[0, 0].set(n), W / 4)[0])
    assert jnp.isfinite(run(largest)).all()


@pytest.mark.parametrize("zero", range(3))
def test_zeros_stay_finite(zero):
    arrays = [a * (n != zero) for n, a in enumerate((X, W, normal(3, 24, 96)))]
    results = three_products(*arrays)
    assert all(jnp.isfinite(each).all() for each in results)
    assert sum(not each.any() for each in results) == 2


@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
@pytest.mark.parametrize("where", range(3))
def test_a_non_finite_value_goes_where_it_would_in_fp32_and_no_further(bad, where):
    x, w, g = (
        a.at[0, 0].set(bad) if n == where else a for n, a in enumerate((X, W, normal(3, 24, 96)))
    )
    for actual, exact in zip(three_products(x, w, g), (x @ w, g @ w.T, x.T @ g), strict=True):
        np.testing.assert_array_equal(jnp.isfinite(actual), is_finite := jnp.isfinite(exact))
        assert relative_error(actual[is_finite], exact[is_finite]) < 0.08


class Block(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadAttention(2, dtype=self.dtype, name="attention")(nn.LayerNorm()(x))
        y = nn.gelu(nn.Dense(128, dtype=self.dtype, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(64, dtype=self.dtype, name="down")(y), None


class Model(nn.Module):
    block: object = Block

    @nn.compact
    def __call__(self, tokens):
        x, _ = self.block(name="block")(nn.Embed(64, 64)(tokens), None)
        return nn.Dense(64, name="head")(x)


TOKENS = jax.random.randint(KEY, (4, 12), 0, 64)
SCANNED = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)


def gradient_of(model):
    def loss(variables):
        logits = model.apply(variables, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean()

    return jax.grad(loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "options"),
    [
        (Block, ""),
        (Block, ",activations=half" + ("" if DEVICE.platform == "tpu" else ",attention=fused")),
        (SCANNED, ""),
        (functools.partial(Block, jnp.bfloat16), ""),
        (functools.partial(Block, jnp.bfloat16), ",params=keep"),
    ],
    ids=["plain", "options", "scanned", "half by hand", "keep"],
)
def test_a_linen_transformer(block, options):
    plain, model = Model(block), mpjax.with_policy(Model(block), FP8 + options)
    variables = model.init(KEY, TOKENS)
    assert_identical(variables, plain.init(KEY, TOKENS))
    assert products(gradient_of(model), variables) == training(6)
    actual, expected = (jax.jit(gradient_of(each))(variables) for each in (model, plain))
    assert 0.02 < relative_error(actual, expected) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [
        (None, 5),
        (jax.checkpoint_policies.dots_saveable, 0),
        (jax.checkpoint_policies.everything_saveable, 0),
    ],
)
@pytest.mark.parametrize("is_inside", [True, False])
def test_remat_changes_nothing_and_keeps_its_policy(policy, recomputed, is_inside):
    model = mpjax.with_policy(Model(), FP8)
    variables = model.init(KEY, TOKENS)
    if is_inside:
        other = mpjax.with_policy(Model(nn.remat(Block, policy=policy)), FP8)
    else:
        other = collections.namedtuple("Model", "apply")(jax.checkpoint(model.apply, policy=policy))
    count = products(gradient_of(other), variables)[E4, E4, "bf16"]
    assert count == 6 + recomputed + bool(recomputed and not is_inside)
    actual, expected = (jax.jit(gradient_of(each))(variables) for each in (other, model))
    assert relative_error(actual, expected) < 0.05


def test_a_tensor_is_quantised_once_and_saved_in_fp8_alone():
    def three_readers(x, a, b, c):
        return (x @ a + x @ b + x @ c) @ HEAD

    fn, args = mpjax.autocast(three_readers, FP8), (X, W, W + 1, W + 2)
    saved = [(a.dtype.name, a.shape) for a in residuals(fn, *args) if a.shape in (X.shape, W.shape)]
    assert sorted(saved) == [("float8_e4m3fn", X.shape)] + 3 * [("float8_e4m3fn", W.shape)]
    text = jax.jit(three_products).lower(X, W, X @ W).as_text()
    assert len(re.findall(r"call @quantize", text)) == 3


def test_gradients_accumulate_at_full_precision_and_the_forward_pass_need_not():
    text = jax.jit(three_products).lower(X, W, X @ W).as_text()
    lines = [line for line in text.splitlines() if "dot_general" in line and E4 in line]
    assert sorted((E5 in line, "HIGHEST" in line) for line in lines) == [(0, 0), (1, 1), (1, 1)]


def test_nnx_trains_and_skips_a_bad_step():
    rngs = nnx.Rngs(0)
    layers = [part for _ in range(2) for part in (nnx.Linear(64, 64, rngs=rngs), nnx.gelu)]
    plain = nnx.Sequential(*layers, nnx.Linear(64, 8, rngs=rngs))
    model = mpjax.with_policy(plain, FP8)
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.adam(1e-2)), wrt=nnx.Param)
    assert products(lambda m: m(X), model) == {(E4, E4, "bf16"): 2}

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = mpjax.value_and_grad(lambda m: ((m(x) - X[:, :8]) ** 2).mean(), optimizer)(
            model
        )
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer, X) for _ in range(30)]
    assert losses[-1] < losses[0] / 10
    before = jax.tree.map(jnp.copy, nnx.state(model))
    step(model, optimizer, X.at[0, 0].set(jnp.inf))
    assert_identical(nnx.state(model), before)
    assert mpjax.scaling_metrics(optimizer).skipped_steps == 1


@pytest.mark.parametrize(
    ("policy", "rules", "layers"),
    [(FP8, {"block/attention": "mixed_bfloat16"}, 2), ("mixed_bfloat16", {"*/up": FP8}, 1)],
)
@pytest.mark.sampled(2)
def test_rules(policy, rules, layers):
    model = pickle.loads(pickle.dumps(mpjax.with_policy(Model(), policy, rules=rules)))
    assert products(gradient_of(model), model.init(KEY, TOKENS)) == training(layers)


@jax.custom_jvp
def with_a_rule(x, w):
    return x @ w


with_a_rule.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))
SQUARE = dense(4, 96, 96)
DECLINED = {
    "output layer": lambda h: h @ SQUARE,
    "too narrow": lambda h: h @ SQUARE[:, :32] @ HEAD[:32],
    "multiples of 16": lambda h: h @ SQUARE[:, :90] @ HEAD[:90],
    "as a router does": lambda h: lax.top_k(h @ SQUARE, 8)[0] @ HEAD[:8],
    "or softmax": lambda h: jax.nn.softmax(h @ SQUARE) @ HEAD,
    "sort or softmax": lambda h: jax.nn.softmax(9 * jnp.tanh(h @ SQUARE / 9)) @ HEAD,
    "feeds a top-k": lambda h: jax.nn.softmax(jax.nn.soft_sign(h @ SQUARE)) @ HEAD,
    "is the output": lambda h: ((h @ SQUARE) ** 2).mean(1) @ X[:, 0],
    "is the output layer": lambda h: jax.nn.log_sigmoid(h @ SQUARE) @ HEAD[:, 0],
    "several arrays": lambda h: h @ ((SQUARE + 1e-3 * SQUARE.T).T / 2) @ HEAD,
    "from several": lambda h: h @ (SQUARE * HEAD[:, 0]) @ HEAD,
    "convolution": lambda h: lax.conv(h[..., None], SQUARE[..., None], [1], "SAME")[..., 0] @ HEAD,
    "attention": lambda h: jnp.einsum("bqd,bkd->bqk", *[jnp.tile(h, (2, 4, 1))] * 2) @ HEAD,
    "clearly the weight": lambda h: h.T @ h @ HEAD,
    "integers": lambda h: lax.dot(h, jnp.int8(99 * SQUARE), preferred_element_type=h.dtype) @ HEAD,
    "precision=HIGHEST": lambda h: jnp.dot(h, SQUARE, precision="highest") @ HEAD,
    "custom derivative": lambda h: with_a_rule(h, SQUARE) @ HEAD,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_stays_out_of_fp8_has_its_reason(reason):
    def plain(w, x):
        return DECLINED[reason](jnp.tanh(x @ w))

    fn = mpjax.autocast(plain, FP8)
    found = products(jax.grad(lambda w: fn(w, X).sum()), W)
    assert found == {(E4, E4, "bf16"): 1, (E5, E4, "f32"): 1}
    assert reason in mpjax.audit(fn, *jax.eval_shape(lambda: (W, X))).table(None)


@pytest.mark.parametrize("rows", [1, 7, 8192])
def test_the_weights_shape_decides_and_the_batch_never_does(rows, monkeypatch):
    monkeypatch.setattr(quantization, "MIN_WIDTH", REAL_WIDTH)
    sizes = [4096, 4096, 1024, 1024, 768, 3072, 4096]
    model = mpjax.with_policy(nn.Sequential([nn.Dense(size) for size in sizes]), FP8)
    x = jax.ShapeDtypeStruct((rows, 2048), jnp.float32)
    found = lowered_matmuls(model.apply, jax.eval_shape(model.init, KEY, x), x)
    assert [m.lhs for m in found] == [E4, E4, E4, "bf16", "bf16", "bf16", "bf16"]


def test_a_merged_adapter_in_the_first_layer_of_a_function_is_no_layer():
    def merged(x, w, a, b):
        return jnp.tanh(x @ (w + a @ b)) @ SQUARE @ HEAD

    args = jnp.tile(X, (4, 1)), W, W[:, :8], HEAD.T
    assert products(mpjax.autocast(merged, FP8), *args) == {(E4, E4, "bf16"): 1}


def test_which_unmarked_operand_is_the_weight():
    def on_the_left(x, w):
        return HEAD.T @ jax.nn.gelu(w @ jax.nn.gelu(jnp.einsum("td,ehd->eht", x, W.T[None])[0] + 1))

    found = products(mpjax.autocast(on_the_left, FP8), jnp.tile(X, (4, 1)), SQUARE)
    assert found == {(E4, E4, "bf16"): 1}  # the first layer could be read either way


@pytest.mark.parametrize(
    "specs",
    [
        (jax.P("a", "b"), jax.P(None, "b"), jax.P("a", None, "b")),
        (jax.P("a", None, "b"), jax.P("b"), jax.P("a", "b")),
        (jax.P(), jax.P(), jax.P("a")),
    ],
)
@pytest.mark.sampled(3)
def test_a_result_may_be_sharded_otherwise_than_its_input(specs):
    def plain(x, w):
        y = jnp.einsum("btd,df->btf", x, w, out_sharding=specs[2])
        return (jnp.dot(jnp.sin(y), HEAD, out_sharding=jax.P("a")) ** 2).sum()

    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        args = jax.device_put((X.reshape(4, 6, 64), W), specs[:2])
        ours, exact = (jax.jit(jax.grad(f, (0, 1))) for f in (mpjax.autocast(plain, FP8), plain))
        assert 0.02 < relative_error(ours(*args), exact(*args)) < 0.12


def test_data_is_not_taken_for_a_weight():
    class OnAGraph(nn.Module):
        @nn.compact
        def __call__(self, adjacency, x):
            return nn.Dense(8)(adjacency @ nn.Dense(64)(x))

    model, args = mpjax.with_policy(OnAGraph(), FP8), (jnp.ones((128, 128)), jnp.ones((128, 64)))
    assert products(model.apply, model.init(KEY, *args), *args) == {(E4, E4, "bf16"): 1}


def test_a_call_with_no_wide_layer_says_so():
    with pytest.warns(match="no matmul of this call in fp8 .its weight is too narrow"):
        mpjax.autocast(layer, FP8)(X, W[:, :16])


@pytest.mark.parametrize(
    ("platform", "kind", "is_told", "runs_in_float8"),
    [
        ("cpu", "cpu", True, True),
        ("cuda", "NVIDIA A100-SXM4-40GB", True, False),
        ("cuda", "Tesla T4", True, False),
        ("tpu", "TPU v5 lite", True, False),
        ("cuda", "NVIDIA H100 80GB HBM3", False, True),
        ("cuda", "NVIDIA RTX 6000 Ada Generation", False, True),
        ("tpu", "TPU7x", False, True),
    ],
)
@pytest.mark.cpu_only("it pretends to be on other devices")
def test_a_device_without_fp8_is_named_once(platform, kind, is_told, runs_in_float8, monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: devices.Device(platform, kind))
    monkeypatch.setattr(fp8_rewrite, "_warned_devices", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (8, 16):
            assert bool(products(mpjax.autocast(layer, FP8), X[:rows], W)) == runs_in_float8
    assert [kind in str(each.message) for each in caught] == ([True] if is_told else [])


def loss(w, x):
    return jnp.sum(mpjax.autocast(layer, FP8)(x, w)[0] * normal(5, *x.shape[:-1], 96))


def stacked(fn, axes, *args):
    pairs = list(zip(args, axes, strict=True))
    each = [fn(*(a if axis is None else a.take(n, axis) for a, axis in pairs)) for n in range(3)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *each)


@pytest.mark.parametrize("axes", [(None, 0), (None, 1), (0, None), (2, 0)])
@pytest.mark.sampled(3)
def test_under_vmap_each_example_has_its_own_scale(axes):
    w, x = (
        a if axis is None else jnp.stack([size * a for size in (1e-7, 1, 1e7)], axis)
        for a, axis in zip((W, X), axes, strict=True)
    )
    sizes = stacked(loss, axes, w, x)
    both = jax.value_and_grad(loss, (0, 1))
    actual, expected = jax.vmap(both, axes)(w, x), stacked(both, axes, w, x)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert max(map(relative_error, a, b)) < 1e-4

    def total(mapping):
        # Each example counts alike, so the small ones have large cotangents.
        weights = 2 ** -jnp.round(jnp.log2(jnp.abs(sizes)))
        return jax.grad(lambda *args: mapping(*args) @ weights, (0, 1))

    summed = total(jax.vmap(loss, axes))
    for a, b in zip(summed(w, x), total(functools.partial(stacked, loss, axes))(w, x), strict=True):
        assert relative_error(a, b) < 1e-4
    if axes[0] is None:  # the weight's gradient is one product, and not one for each example
        assert not re.search(r"3x(64x96|96x64)", jax.jit(summed).lower(w, x).as_text())


def test_forward_mode():
    def fn(w, x):
        return mpjax.autocast(layer, FP8)(x[:2], w)[0]

    tangents = 1e-12 * W[::-1], 1e-12 * X[::-1]
    expected = jax.jvp(lambda w, x: x[:2] @ w, (W, X), tangents)
    assert max(map(relative_error, jax.jvp(fn, (W, X), tangents), expected)) < 0.05
    assert relative_error(jax.jacfwd(fn, 1)(W, X[:2]), jax.jacrev(fn, 1)(W, X[:2])) < 0.01


def test_a_second_derivative_is_right_or_refused():
    def penalty(fn):
        # The network is linear, so only the fp8 copy of `w` could carry this derivative.
        return jax.grad(lambda w: jnp.sum(jax.grad(lambda x: fn(x, w)[1].sum())(X) ** 2))

    with pytest.warns(match="it is differentiated twice"):
        assert relative_error(penalty(mpjax.autocast(layer, FP8))(W), penalty(layer)(W)) < 0.02
    with pytest.raises(NotImplementedError, match=r"no second derivative.*mixed_bfloat16"):
        penalty(jax.jit(mpjax.autocast(layer, FP8)))(W)


@pytest.mark.parametrize("specs", [(jax.P(), jax.P("x")), (jax.P("x"), jax.P("x"))], ids=str)
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map", "shard_map inside"])
def test_sharded_gradients_match_one_devices(way, specs):
    def plain(w, x):
        return jnp.sin(x @ w) @ HEAD

    def gradients(fn):
        return jax.jit(jax.grad(lambda w, x: jnp.sum(fn(w, x) ** 2), (0, 1)))

    mesh = make_mesh((4,), ("x",), (AxisType.Auto if way == "auto" else AxisType.Explicit,))
    converted = fn = mpjax.autocast(plain, FP8)
    expected = gradients(converted)(W, X)
    mapped = functools.partial(jax.shard_map, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    with jax.set_mesh(mesh):
        args = jax.device_put((W, X), specs)
        if way != "auto":
            inner = {
                "shard_map": mapped(fn),
                "shard_map inside": mpjax.autocast(mapped(plain), FP8),
            }

            def fn(w, x):
                return inner.get(way, converted)(jax.reshard(w, jax.P()), x)

        assert sum(products(gradients(fn), *args).values()) == 3
        assert relative_error(gradients(fn)(*args), expected) < 1e-3


@pytest.mark.parametrize("block", [Block, SCANNED], ids=["plain", "scanned"])
@pytest.mark.slow
def test_for_inference_stores_those_kernels_in_fp8(block):
    variables = Model(block).init(KEY, TOKENS)
    frozen = mpjax.for_inference(Model(block).apply, variables, TOKENS, policy=FP8)
    stored = [a for a in jax.tree.leaves(frozen) if a.size >= 64 * 64]
    assert collections.Counter(a.dtype.name for a in stored) == {"float8_e4m3fn": 6, "bfloat16": 2}
    tokens = TOKENS[:3, :5]
    assert products(frozen, tokens) == {(E4, E4, "bf16"): 6}
    expected = mpjax.with_policy(Model(block), FP8).apply(variables, tokens)
    assert relative_error(frozen(tokens), expected) < 0.06
    # Only the four inputs are quantised when it runs.
    text = jax.jit(lambda fn: fn(tokens)).lower(frozen).as_text()
    assert len(re.findall(r"call @quantize", text)) == 4


def test_a_kernel_of_any_layout_is_stored_with_its_summed_axes_last():
    def run(w, x):
        return jnp.einsum("bd,ndh->bnh", x, w) @ HEAD

    w = jnp.stack([W, -2 * W])
    frozen = mpjax.for_inference(run, w, X, policy=FP8)
    assert (2, 96, 64) in [a.shape for a in jax.tree.leaves(frozen) if a.dtype.itemsize == 1]
    assert relative_error(frozen(X[:5]), run(w, X[:5])) < 0.05


def test_for_inference_gives_each_expert_its_scale_and_leaves_a_sum_in_bf16():
    def run(weights, x):
        y = jnp.einsum("td,edh->eth", x, weights["stack"])
        return y @ (weights["base"] + weights["change"]) @ HEAD

    weights = {"stack": jnp.stack([1e-8 * W, 1e8 * W]), "base": SQUARE, "change": SQUARE.T / 99}
    frozen = mpjax.for_inference(run, weights, X, policy=FP8)
    assert [a.shape for a in jax.tree.leaves(frozen) if a.dtype.itemsize == 1] == [(2, 96, 64)]
    assert products(frozen, X) == {(E4, E4, "bf16"): 1}
    assert max(map(relative_error, frozen(X[:5]), run(weights, X[:5]))) < 0.06


@pytest.mark.slow
def test_audit_counts_the_values_that_underflow_in_their_own_row():
    x = (ROWS**3 * jnp.sign(X)).at[0, :5].multiply(1e-6)
    report = mpjax.audit(mpjax.autocast(layer, FP8), x, jnp.sign(W))
    assert report.underflows == (5, X.size + W.size) and "5 of 7,680 quantised" in str(report)


def test_batchnorm_is_not_folded_into_an_fp8_kernel():
    model = nn.Sequential([nn.Dense(64), nn.BatchNorm(True), nn.Dense(8)])
    variables = model.init(KEY, X)
    variables["batch_stats"]["layers_1"]["var"] = jnp.logspace(-4, 12, 64)
    frozen = mpjax.for_inference(model.apply, variables, X, policy=FP8)
    assert "fp8" in frozen.batch_norms[0].reason
    assert relative_error(frozen(X), model.apply(variables, X)) < 0.06


class Sensitive(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(64, name="first")(x))
        x = nn.Dense(64, name="offset", kernel_init=lambda *_: 1 + 2 * W[:, :64])(x + 1)
        x = nn.Dense(64, name="third")(nn.LayerNorm(use_fast_variance=False)(x))
        return nn.Dense(8, name="head")(x)


@pytest.mark.slow
def test_audit_measures_the_real_error_and_moves_the_sensitive_layer_to_bf16():
    variables, model = Sensitive().init(KEY, X), mpjax.with_policy(Sensitive(), FP8)
    exact = Sensitive().apply(variables, X)
    report = mpjax.audit(model.apply, variables, X)
    assert report.output_error == pytest.approx(
        relative_error(model.apply(variables, X), exact), rel=0.05
    )
    assert (report.overflows, report.float8_share) == ([], pytest.approx(24 / 25))
    first, offset, _, head = report.rows
    assert 0.02 < first.rounding_error < 0.05 and offset.error_share > 0.5
    assert (offset.dtype, head.reasons) == ("float8_e4m3fn", ("it is the output layer",))
    assert report.rules_for(0.09) == {"offset": "mixed_bfloat16"}
    for tolerance in (0.09, 0.008):
        cured = mpjax.with_policy(Sensitive(), FP8, rules=report.rules_for(tolerance))
        with warnings.catch_warnings(action="ignore"):  # the second leaves nothing in fp8
            assert relative_error(cured.apply(variables, X), exact) < tolerance


@pytest.mark.slow
def test_audit_finds_a_healthy_model_sound():
    model = mpjax.with_policy(Model(), FP8)
    variables = model.init(KEY, TOKENS)

    def loss(variables):
        logits = model.apply(variables, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean()

    report = mpjax.audit(loss, variables)
    assert report.advice == [] and "looks sound" in report.verdict
    expected = relative_error(gradient_of(model)(variables), gradient_of(Model())(variables))
    assert report.gradient_error == pytest.approx(expected, rel=0.2)
