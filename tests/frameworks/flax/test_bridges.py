"""Flax's bridges, WeightNorm and SpectralNorm get rules, dtypes and BatchNorm's guarantees."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.nnx import bridge
from support.helpers import assert_identical, leaf_dtypes, normal, operand_dtypes, relative_error

import mpjax

BF16, KEY, X = "mixed_bfloat16", jax.random.key(0), normal(0, 8, 8)
TRAIN = {"mutable": ["batch_stats"]}


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(8, 8, rngs=rngs), nnx.LinearGeneral(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(self.body(x)))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, name="norm")(nn.Dense(8, name="body")(x))
        return nn.DenseGeneral(8, name="head")(x)


class BridgeLayer(bridge.Module):
    @bridge.compact
    def __call__(self, x):
        return x @ self.param("kernel", nn.initializers.lecun_normal(), (8, 8))


class CompactNet(bridge.Module):
    @bridge.compact
    def __call__(self, x):
        norm = bridge.nnx_in_bridge_mdl(lambda rngs: nnx.BatchNorm(8, rngs=rngs), "norm")
        head = bridge.linen_in_bridge_mdl(nn.Dense(8), "head")
        return head(norm(BridgeLayer(name="body")(x)))


class SetupNet(bridge.Module):
    def setup(self):
        self.body, self.head = BridgeLayer(), BridgeLayer()
        self.norm = bridge.nnx_in_bridge_mdl(lambda rngs: nnx.BatchNorm(8, rngs=rngs))

    def __call__(self, x):
        return self.head(self.norm(self.body(x)))


def to_nnx(module=None):
    return bridge.ToNNX(module or LinenNet(), rngs=nnx.Rngs(0)).lazy_init(X)


class Holder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return bridge.to_linen(NNXNet, name="inner")(x)


class NNXHolder(nnx.Module):
    def __init__(self):
        self.inner = to_nnx()

    def __call__(self, x, **kwargs):
        return self.inner(x, **kwargs)


# Each with the prefix of its paths.
MODELS = {
    "ToLinen": (lambda: bridge.to_linen(NNXNet), ""),
    "ToLinen inside": (Holder, "inner/"),
    "ToNNX": (to_nnx, ""),
    "ToNNX inside": (NNXHolder, "inner/"),
    "compact": (CompactNet, ""),
    "setup": (SetupNet, ""),
}


def functional(model):
    """`apply(variables, x) -> (y, variables)`, and the variables."""
    if hasattr(type(model), "apply"):

        def apply(variables, x):
            y, new = model.apply(variables, x, **TRAIN)
            return y, {**variables, **new}

        return apply, model.init(KEY, X)
    graphdef, state = nnx.split(model)

    def call(state, x):
        merged = nnx.merge(graphdef, state, copy=True)
        return merged(x, **TRAIN), nnx.state(merged)

    return call, state


def floats(variables):
    """By module and name."""
    found = jax.tree.leaves_with_path(variables, is_leaf=lambda x: isinstance(x, nnx.Variable))
    named = {
        jax.tree_util.keystr(path[-2:], simple=True, separator="/"): x[...] for path, x in found
    }
    return {name: x for name, x in named.items() if name.startswith(("body", "norm", "head"))}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_policies_and_rules_reach_through(name):
    build, prefix = MODELS[name]
    plain, expected = functional(build())
    rules = {f"{prefix}head": "float32"}
    apply, variables = functional(mpjax.with_policy(build(), BF16, rules=rules))
    assert_identical(floats(variables), floats(expected))
    assert operand_dtypes(lambda v: apply(v, X)[0], variables) == ["bf16", "f32"]
    assert relative_error(apply(variables, X)[0], plain(expected, X)[0]) < 0.02
    rows = mpjax.audit(apply, variables, X).rows
    assert [row.name for row in rows] == [f"{prefix}body", f"{prefix}head"]
    with pytest.raises(ValueError, match=f"Nearest paths: '{prefix}head'"):
        functional(mpjax.with_policy(build(), BF16, rules={f"{prefix}haed": "float32"}))


@pytest.mark.parametrize("name", MODELS)
def test_parameter_dtypes_and_batchnorm(name):
    build, prefix = MODELS[name]
    apply, variables = functional(mpjax.with_policy(build(), "bf16", rules={f"{prefix}head": BF16}))
    halves = {name for name, value in floats(variables).items() if value.dtype == jnp.bfloat16}
    assert {"body/kernel"} <= halves <= {"body/kernel", "body/bias"}
    _, after = apply(variables, X)
    assert leaf_dtypes(floats(after)["body/kernel"]) == {"bfloat16"}
    assert (floats(after)["norm/mean"] != floats(variables)["norm/mean"]).all()
    assert_identical(floats(apply(after, X * jnp.nan)[1]), floats(after))


def test_classes_of_the_other_kind_may_be_rules():
    for build, head in [(MODELS["ToLinen"][0], nnx.LinearGeneral), (NNXHolder, nn.DenseGeneral)]:
        apply, variables = functional(mpjax.with_policy(build(), BF16, rules={head: "float32"}))
        assert operand_dtypes(lambda v, apply=apply: apply(v, X)[0], variables) == ["bf16", "f32"]
    with pytest.raises(ValueError, match="Use a path pattern"):
        mpjax.with_policy(NNXHolder(), "bf16", rules={nn.DenseGeneral: "float32"})
    with pytest.raises(TypeError, match="A pattern reaches"):
        mpjax.with_policy(Holder(), BF16, rules={nnx.Linear: "float32"})


def test_a_bridge_may_be_wrapped_before_it_is_initialised():
    model = mpjax.with_policy(bridge.ToNNX(LinenNet(), rngs=nnx.Rngs(0)), "bf16").lazy_init(X)
    assert_identical(
        floats(nnx.state(model)), floats(nnx.state(mpjax.with_policy(to_nnx(), "bf16")))
    )


def test_a_bad_step_leaves_bridged_statistics_as_they_were():
    model = mpjax.with_policy(NNXHolder(), BF16)
    state, before = mpjax.with_loss_scaling(optax.sgd(0.1)).init(X), floats(nnx.state(model))
    mpjax.grad(lambda m: jnp.inf * m(X, **TRAIN).sum(), state)(model)
    assert_identical(floats(nnx.state(model)), before)


@pytest.mark.slow
def test_a_half_cache_behind_a_bridge():
    class Decoder(nnx.MultiHeadAttention):
        def __init__(self, rngs):
            super().__init__(2, 8, decode=True, rngs=rngs)
            self.init_cache((1, 4, 8), jnp.bfloat16)

    model, x = mpjax.with_policy(bridge.to_linen(Decoder), BF16), X[:1, None]
    _, new = model.apply(model.init(KEY, x), x, mutable="cache")
    assert new["cache"]["cached_key"].dtype == jnp.bfloat16 and new["cache"]["cached_key"].any()


def test_bridge_modules_with_their_own_policies_keep_their_own_variables():
    wrapped = mpjax.with_policy(BridgeLayer, BF16)

    def net(*makers):
        class Net(bridge.Module):
            @bridge.compact
            def __call__(self, x):
                return sum(make()(x) for make in makers)

        return Net()

    assert_identical(
        net(wrapped, BridgeLayer).init(KEY, X), net(BridgeLayer, BridgeLayer).init(KEY, X)
    )
    with pytest.raises(ValueError, match="Give it a `name=`"):
        net(BridgeLayer, wrapped).init(KEY, X)
    with pytest.raises(TypeError, match="Wrap its class"):
        net(lambda: mpjax.with_policy(BridgeLayer(), BF16)).init(KEY, X)


class Normalised(nn.Module):
    wrapper: type

    @nn.compact
    def __call__(self, x):
        options = {"update_stats": True} if self.wrapper is nn.SpectralNorm else {}
        return self.wrapper(nn.Dense(8))(x, **options)


@pytest.mark.parametrize("wrapper", [nn.WeightNorm, nn.SpectralNorm])
@pytest.mark.slow
def test_linens_normalised_weights(wrapper):
    plain = Normalised(wrapper)
    variables = plain.init(KEY, X)
    rounded = optax.tree.cast(variables["params"], jnp.bfloat16)
    assert_identical(mpjax.with_policy(plain, "bf16").init(KEY, X)["params"], rounded)
    ruled = mpjax.with_policy(plain, "bf16", rules={"Dense_0": "float32"})
    assert leaf_dtypes(ruled.init(KEY, X)["params"]["Dense_0"]) == {"float32"}
    assert operand_dtypes(lambda v: ruled.apply(v, X, **TRAIN), variables)[-1] == "f32"

    # Squares of these underflow in fp16.
    variables["params"]["Dense_0"]["kernel"] *= 5e-4
    half = optax.tree.cast(variables, jnp.float16)
    y, new = mpjax.with_policy(plain, "p=f16,o=f32").apply(half, X, **TRAIN)
    assert relative_error(y, plain.apply(optax.tree.cast(half, jnp.float32), X, **TRAIN)[0]) < 1e-3
    assert leaf_dtypes(new) <= {"float16"}


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_nnxs_normalised_weights(wrapper):
    def build():
        return wrapper(NNXNet(nnx.Rngs(0)), rngs=nnx.Rngs(0))

    model = mpjax.with_policy(build(), "bf16", rules={"*/head": "float32"})
    assert operand_dtypes(lambda m: m(X), model)[-2:] == ["bf16", "f32"]
    assert relative_error(model(X), build()(X)) < 0.03
    model(X * jnp.nan)
    inner = model.layer_instance
    assert (inner.body.kernel.dtype, inner.norm.scale.dtype) == (jnp.bfloat16, jnp.float32)
    assert jnp.isfinite(inner.norm.mean[...]).all()

    plain = build()
    with pytest.raises(ValueError, match="evaluation mode"):
        mpjax.for_inference(lambda m, x: m(x), plain, X, policy=BF16)
    plain.eval()
    frozen = mpjax.for_inference(lambda m, x: m(x), plain, X, policy=BF16)
    assert relative_error(frozen(X), plain(X)) < 0.02
    assert operand_dtypes(frozen, X) == ["bf16", "bf16"]


def test_every_way_of_making_a_linen_parameter_takes_the_param_dtype():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x @= self.variable("params", "w", jnp.ones, (8, 8)).value
            return nn.SpectralNorm(nn.Sequential([nn.Dense(8)]))(x, update_stats=True)

    assert leaf_dtypes(mpjax.with_policy(Model(), "bf16").init(KEY, X)["params"]) == {"bfloat16"}
