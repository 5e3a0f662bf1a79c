import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict
from support.helpers import assert_identical, dtypes_used, normal, operand_dtypes, relative_error

import mpjax

KEY = jax.random.key(0)
IMAGES = normal(0, 2, 6, 6, 4)
TOKENS = jnp.arange(12).reshape(2, 6)


def freeze(fn, weights, *args):
    return mpjax.for_inference(fn, weights, *args, policy="mixed_float16")


def trained(tree):
    """Weights that are neither zeros nor ones, with positive variances."""
    leaves, treedef = jax.tree.flatten_with_path(tree)
    drawn = [(path[-1].key, normal(n, *leaf.shape)) for n, (path, leaf) in enumerate(leaves)]
    return treedef.unflatten(
        0.5 + abs(x) if name in ("var", "scale") else 0.3 * x for name, x in drawn
    )


def variables_for(model, *args):
    return trained(jax.eval_shape(model.init, KEY, *args))


def stored(frozen):
    return sorted((leaf.dtype.name, leaf.size) for leaf in jax.tree.leaves(frozen))


def norm(**kwargs):
    return nn.BatchNorm(use_running_average=True, **kwargs)


LAYERS = {
    "conv": lambda: nn.Conv(8, (3, 3), use_bias=False),
    "conv-with-bias": lambda: nn.Conv(8, (3, 3)),
    "grouped": lambda: nn.Conv(8, (3, 3), feature_group_count=2),
    "depthwise": lambda: nn.Conv(8, (3, 3), feature_group_count=4),
    "transposed": lambda: nn.ConvTranspose(8, (3, 3), (2, 2)),
    "transposed-flipped": lambda: nn.ConvTranspose(8, (3, 3), (2, 2), transpose_kernel=True),
    "dense": lambda: nn.Dense(8),
    "remat": lambda: nn.remat(nn.Dense)(8, use_bias=False),
    "jit": lambda: nn.jit(nn.Conv)(8, (3, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(3)
def test_folds_into_one_half_kernel_and_one_float32_bias(name):
    model = nn.Sequential([LAYERS[name](), norm()])
    variables = variables_for(model, IMAGES)
    before = jax.tree.map(np.array, variables)
    frozen = freeze(model.apply, variables, IMAGES)
    assert stored(frozen) == [
        ("float16", variables["params"]["layers_0"]["kernel"].size),
        ("float32", 8),
    ]
    assert frozen.batch_norms == (("layers_1", True, None),)
    assert dtypes_used(frozen, IMAGES) == {"f16"}
    for x in (IMAGES, normal(1, 5, 8, 4, 4), IMAGES[0]):
        assert relative_error(frozen(x), model.apply(variables, x)) < 1e-3
    assert_identical(variables, before)


def test_the_kernel_is_rounded_once_after_folding():
    model = nn.Sequential([nn.Dense(8, use_bias=False), norm()])
    variables = variables_for(model, IMAGES)
    (dense, affine), (stats,) = (
        jax.tree.map(np.float64, variables[c]).values() for c in ("params", "batch_stats")
    )
    exact = dense["kernel"] * affine["scale"] / np.sqrt(stats["var"] + 1e-5)
    kernel = min(jax.tree.leaves(freeze(model.apply, variables, IMAGES)), key=lambda x: x.itemsize)
    np.testing.assert_array_equal(kernel, exact.astype(np.float16))


class Unfoldable(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Conv(4, (3, 3))(x)
        x = norm(name="read_twice")(y) + y
        x = norm(name="after_relu")(nn.relu(nn.Conv(4, (3, 3))(x)))
        x = norm(name="other_axis", axis=1)(nn.Dense(4)(x))
        shared = nn.Dense(4)
        return norm(name="shared_b")(shared(nn.relu(norm(name="shared_a")(shared(x)))))


def test_where_folding_would_be_wrong_a_scale_and_shift_remain():
    variables = variables_for(Unfoldable(), IMAGES)
    frozen = freeze(Unfoldable().apply, variables, IMAGES)
    assert relative_error(frozen(IMAGES), Unfoldable().apply(variables, IMAGES)) < 2e-3
    assert [(each.path, each.folded, each.reason.split()[-1]) for each in frozen.batch_norms] == [
        ("read_twice", False, "elsewhere"),
        ("after_relu", False, "layer"),
        ("other_axis", False, "layer"),
        ("shared_a", False, "shared"),
        ("shared_b", False, "shared"),
    ]
    assert [size for dtype, size in stored(frozen) if dtype == "float16"] == [16, 16, 144, 144]
    assert len(stored(frozen)) == 4 + 2 * 5 + 3  # kernels; scales and shifts; three biases
    assert "read_twice  not folded: its input is also used elsewhere" in repr(frozen)


@pytest.mark.parametrize(
    ("variance", "kernel_std", "input_std", "folds"),
    [
        (1e-6, 1e-3, 0.2, True),
        (1e-6, 300, 1, False),  # the folded kernel would overflow
        (9e4, 5, 10, True),
        (4e10, 300, 100, True),  # the unfolded result would overflow
        (4e10, 2, 1.5e4, False),  # that too, and the folded kernel would vanish
    ],
)
def test_extreme_variances(variance, kernel_std, input_std, folds):
    # The last layer makes the policy round the convolution's result.
    model = nn.Sequential([nn.Conv(8, (3, 3), use_bias=False), norm(), nn.RMSNorm(), nn.Dense(8)])
    x = input_std * IMAGES
    variables = model.init(KEY, x)
    variables["params"]["layers_0"]["kernel"] = normal(1, 3, 3, 4, 8, std=kernel_std)
    variables["batch_stats"]["layers_1"]["var"] = jnp.full(8, variance)
    unfolded = mpjax.with_policy(model, "mixed_float16").apply(variables, x)
    assert jnp.isfinite(unfolded).all() == (variance < 1e10)
    frozen = freeze(model.apply, variables, x)
    assert relative_error(frozen(x), model.apply(variables, x)) < 2e-3
    assert frozen.batch_norms[0].folded == folds


def test_policies_and_rules_are_honoured():
    plain = nn.Sequential([nn.Dense(8), norm(), nn.Dense(6), norm(), nn.Dense(2)])
    variables = variables_for(plain, IMAGES)
    model = mpjax.with_policy(
        plain, "mixed_float16", rules={"layers_2": "float32", "layers_4": "c=bf16"}
    )
    frozen = freeze(model.apply, variables, IMAGES)
    assert operand_dtypes(frozen, IMAGES) == ["f16", "f32", "bf16"]
    assert {("float16", 32), ("float32", 48), ("bfloat16", 12)} < set(stored(frozen))
    assert all(each.folded for each in frozen.batch_norms)


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, length = nn.Embed(50, 8), tokens.shape[1]
        table = self.param("table", nn.initializers.normal(), (16, 8))
        x = embed(tokens) + nn.Embed(20, 8)(jnp.arange(length)) + jnp.tanh(table[:length]) / length
        return embed.attend(nn.LayerNorm()(nn.MultiHeadAttention(2)(x)))


@pytest.mark.slow
def test_tied_and_position_tables_at_any_length():
    variables = variables_for(LanguageModel(), TOKENS)
    frozen = freeze(LanguageModel().apply, variables, TOKENS)
    assert [each for each in stored(frozen) if each[1] > 64] == [
        ("float16", 160),
        ("float16", 400),
        ("float32", 128),
    ]
    for tokens in (TOKENS, TOKENS[:1, :1], jnp.tile(TOKENS, (2, 2))[:, :11]):
        assert relative_error(frozen(tokens), LanguageModel().apply(variables, tokens)) < 2e-3


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.relu(norm()(nn.Conv(4, (1, 1))(x))), None


@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_fold(reverse):
    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(
        Block, variable_axes=axes, split_rngs={"params": True}, length=3, reverse=reverse
    )()
    variables = variables_for(model, IMAGES, None)
    frozen = freeze(model.apply, variables, IMAGES, None)
    assert stored(frozen) == [("float16", 48), ("float32", 12)]
    assert relative_error(frozen(IMAGES, None), model.apply(variables, IMAGES, None)) < 1e-3


def test_work_on_weights_alone_is_done_once_even_inside_loops_and_branches():
    def fn(w, x, scale):
        def step(_, x):
            merged = w["base"] + w["a"] @ w["b"]
            return jax.lax.cond(x.sum() > 0, lambda: jnp.tanh(x @ merged), lambda: -x @ merged)

        return scale * jax.lax.fori_loop(0, x.ndim + (x.sum() > 0), step, x)

    w = {"base": normal(0, 4, 4), "a": normal(1, 4, 2), "b": normal(2, 2, 4)}
    frozen = freeze(fn, w, IMAGES, 2)
    assert_identical(jax.tree.leaves(frozen), [(w["base"] + w["a"] @ w["b"]).astype(jnp.float16)])
    assert relative_error(frozen(jnp.abs(IMAGES) / 9, 3), fn(w, jnp.abs(IMAGES) / 9, 3)) < 1e-2


def nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 8, (3, 3), rngs=rngs),
        nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model(3 * IMAGES + 1)
    return model


@pytest.mark.parametrize("wrap", [lambda m: m, mpjax.with_policy(policy="mixed_float16")])
def test_nnx(wrap):
    plain = nnx_model()
    plain.eval()
    frozen = freeze(lambda m, x: m(x), wrap(plain), IMAGES)
    assert stored(frozen) == [("float16", 288), ("float32", 8)]
    assert frozen.batch_norms == (("layers/1", True, None),)
    assert relative_error(frozen(IMAGES), plain(IMAGES)) < 1e-3


@pytest.mark.parametrize("mutable", [False, "batch_stats"])
@pytest.mark.parametrize("layer", [nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False)])
def test_linen_training_mode_is_refused(layer, mutable):
    variables = layer.init(KEY, IMAGES)
    with pytest.raises(ValueError, match=r"evaluation mode.*train=False"):
        freeze(lambda v, x: layer.apply(v, x, mutable=mutable), variables, IMAGES)


def test_nnx_training_mode_is_refused():
    model = nnx_model()
    before = jax.tree.leaves(model)
    with pytest.raises(ValueError, match=r"changes 'layers/1/mean'.*model.eval\(\)"):
        freeze(lambda m, x: m(x), model, IMAGES)
    assert_identical(jax.tree.leaves(model), before)


def test_a_model_with_a_cache_is_told_what_to_use():
    x, linen = jnp.ones((1, 1, 16)), nn.MultiHeadAttention(2, decode=True)
    model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    model.init_cache(x.shape)
    for fn, weights in (lambda m, x: m(x), model), (linen.apply, linen.init(KEY, x)):
        with pytest.raises(ValueError, match=r"cache.*with_policy"):
            freeze(fn, weights, x)


def test_jit_and_export():
    model = nn.Sequential([nn.Conv(8, (3, 3)), norm(), nn.relu, nn.Dense(2)])
    frozen = freeze(model.apply, variables_for(model, IMAGES), IMAGES)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 6, 4"), jnp.float32)
    x = normal(1, 7, 6, 6, 4)

    def round_trip(fn, *args):
        return jax.export.deserialize(jax.export.export(jax.jit(fn))(*args).serialize())

    assert relative_error(round_trip(frozen, spec).call(x), frozen(x)) < 1e-6
    assert (
        relative_error(round_trip(lambda f, x: f(x), frozen, spec).call(frozen, x), frozen(x))
        < 1e-6
    )


def test_a_call_on_another_path_is_explained():
    frozen = freeze(
        lambda w, x, name: x @ w[name], {"a": normal(0, 4, 2), "b": normal(1, 4, 2)}, IMAGES, "a"
    )
    with pytest.raises(ValueError, match="Call for_inference again"):
        frozen(IMAGES, "b")


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_a_function_may_close_over_a_typed_key(around):
    def fn(w, x):
        noise = around(lambda w: w * jax.random.normal(KEY, w.shape))
        return x @ noise(w) + jax.random.normal(KEY, (2,))

    w = normal(0, 4, 2)
    assert relative_error(freeze(fn, w, IMAGES)(IMAGES), fn(w, IMAGES)) < 0.01


def test_dicts_keep_the_order_of_their_keys():
    def fn(weights, batch):
        x = jnp.concatenate(list(batch.values()), -1)
        return functools.reduce(jnp.matmul, weights["layers"].values(), x)

    weights = {"layers": {"second": normal(0, 8, 8), "first": normal(1, 8, 8)}}
    batch = collections.defaultdict(list, b=normal(2, 4, 4), a=normal(3, 4, 4))
    frozen = mpjax.for_inference(fn, weights, batch, policy="mixed_float16")
    turned = dict(reversed(batch.items()))
    for each in (
        batch,
        dict(batch),
        turned,
        FrozenDict(turned),
        FrozenDict(batch),
        nnx.State(batch),
    ):
        assert relative_error(frozen(each), fn(weights, each)) < 0.01
