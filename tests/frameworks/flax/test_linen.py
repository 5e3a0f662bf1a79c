import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.helpers import assert_identical, dtypes_used, normal, operand_dtypes, relative_error
from support.models import LinenBlock, LinenModel, X

import mpjax

H, B, F = "f16", "bf16", "f32"
KEY = jax.random.key(0)


def half(module, rules=None):
    return mpjax.with_policy(module, "mixed_float16", rules=rules)


def dtypes(model, x=X, **kwargs):
    return operand_dtypes(functools.partial(model.apply, **kwargs), model.init(KEY, x), x)


@mpjax.with_policy(policy="mixed_bfloat16")
class Decorated(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)


@pytest.mark.parametrize("cls", [Decorated, mpjax.with_policy(Decorated, "mixed_float16")])
def test_a_decorated_class_pickles(cls):
    assert pickle.loads(pickle.dumps(cls(4))) == cls(4)


def test_equality_hashing_cloning_and_tabulate():
    model = half(nn.Dense(3))
    assert model == half(nn.Dense(3)) == model.clone()
    assert hash(model) == hash(half(nn.Dense(3)))
    assert model not in (nn.Dense(3), half(nn.Dense(4)), mpjax.with_policy(model, "float32"))
    assert model.clone(features=4) == half(nn.Dense(4))
    assert "encoder/first/wi" in half(LinenModel()).tabulate(KEY, X, console_kwargs={"width": 200})


def test_wrapping_twice_alike_causes_no_retrace():
    traces = []
    apply = jax.jit(lambda m, v: traces.append(m) or m.apply(v, X), static_argnums=0)
    variables = LinenModel().init(KEY, X)
    for _ in range(2):
        apply(half(LinenModel(), {"head": "float32"}), variables)
    assert len(traces) == 1


def test_policies_inside_a_model_definition():
    class Model(nn.Module):
        wrap: object
        given: nn.Module

        def setup(self):
            self.declared = self.wrap(nn.Dense(8))

        @nn.compact
        def __call__(self, x):
            x = self.wrap(nn.Dense(8))(self.given(self.declared(x)))
            return nn.Dense(8)(self.wrap(nn.Dense)(8)(x))

    model, plain = Model(half, half(nn.Dense(8))), Model(lambda m: m, nn.Dense(8))
    assert_identical(model.init(KEY, X), plain.init(KEY, X))
    assert dtypes(model) == [H, H, H, H, F]
    assert dtypes(mpjax.with_policy(model, "mixed_bfloat16", rules={"Dense_0": "float32"})) == [
        H,
        H,
        F,
        H,
        B,
    ]


def test_outermost_rules_win():
    inner = half(LinenBlock(), {"wi": "mixed_bfloat16", "wo": "mixed_bfloat16"})
    assert dtypes(half(nn.Sequential([inner]), {"*/wo": "float32"})) == [B, F]


def test_ways_to_name_a_method():
    model = half(LinenModel(), {"head": "float32"})
    for method in ("encode", LinenModel.encode, model.encode, lambda m, x: m.encoder(x)):
        assert dtypes(model, method=method) == [H] * 4
    encoder, variables = model.bind(model.init(KEY, X)).encoder.unbind()
    assert operand_dtypes(encoder.apply, variables, X) == [H] * 4


def test_nowrap_methods():
    class Model(nn.Module):
        @nn.nowrap
        def gram(self, x):
            return x @ x.T

    assert operand_dtypes(lambda x: half(Model()).apply({}, x, method="gram"), X) == [H]


def test_what_setup_makes_serves_several_calls():
    class Table(nn.Module):
        def setup(self):
            table = 2 * self.param("table", nn.initializers.normal(), (8, 8))
            self.project = lambda x: x @ table

        def __call__(self, x):
            return self.project(x)

    class Model(nn.Module):
        def setup(self):
            self.table = Table()

        def __call__(self, x):
            return self.table(x)

    model = half(Model())
    (first, second), variables = model.init_with_output(KEY, X, method=lambda m, x: (m(x), m(x)))
    assert_identical(variables, Model().init(KEY, X))
    assert_identical((first, second), (model.apply(variables, X),) * 2)


def test_tied_embedding_shared_with_a_wrapped_sibling():
    class Decoder(nn.Module):
        embed: nn.Module

        def __call__(self, x):
            return self.embed.attend(x)

    class Model(nn.Module):
        wrap: object

        def setup(self):
            self.embed = nn.Embed(5, 8)
            self.decoder = self.wrap(Decoder(self.embed))

        def __call__(self, x):
            return self.embed(self.decoder(x).argmax(-1))

    assert_identical(Model(half).init(KEY, X), Model(lambda m: m).init(KEY, X))
    assert dtypes(Model(half)) == [H]


def test_initial_values_are_drawn_in_float32():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            mixed = self.param("mixed", lambda key: normal(0, 8, 8) @ normal(1, 8, 8))
            x = x @ mixed
            return x - self.param("centre", lambda key: x.mean(0))

    expected = Model().init(KEY, X)
    assert_identical(half(Model()).init(KEY, X), expected)
    assert_identical(
        half(Model()).init_with_output(KEY, X)[1]["params"]["mixed"], expected["params"]["mixed"]
    )


def test_random_streams_sow_and_partitioning():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.normal(), ("in", "out"))
            x = nn.Dense(8, kernel_init=init)(x)
            self.sow("intermediates", "hidden", x)
            return nn.Dropout(0.5, deterministic=False)(x)

    model = mpjax.with_policy(Model(), "f16")
    variables = model.init(KEY, X)
    assert variables["params"]["Dense_0"]["kernel"].names == ("in", "out")
    assert variables["params"]["Dense_0"]["kernel"].value.dtype == jnp.float16
    kwargs = {"rngs": {"dropout": KEY}, "mutable": "intermediates"}
    out, state = model.apply(variables, X, **kwargs)
    assert ((out == 0) == (Model().apply(variables, X, **kwargs)[0] == 0)).all()
    assert state["intermediates"]["hidden"][0].dtype == jnp.float32


def test_decode_cache():
    attention, x = nn.MultiHeadAttention(2, decode=True), normal(0, 1, 3, 8)

    def decode(model):
        variables, outputs = model.init(KEY, x), []
        for t in range(3):
            out, state = model.apply(variables, x[:, t : t + 1], mutable="cache")
            variables, outputs = {**variables, **state}, [*outputs, out]
        return outputs, variables["cache"]

    (outputs, cache), (expected, _) = (
        decode(mpjax.with_policy(attention, "c=f16")),
        decode(attention),
    )
    assert relative_error(outputs, expected) < 3e-3
    assert (cache["cached_key"].dtype, cache["cache_index"]) == (jnp.float32, 3)


def test_state_keeps_its_stored_dtype():
    class Average(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean = self.variable("state", "mean", jnp.zeros, 8, jnp.bfloat16)
            mean.value = (mean.value + x.mean(0)) / 2

    _, state = half(Average()).apply(
        {"state": {"mean": jnp.ones(8, jnp.bfloat16)}}, X, mutable=True
    )
    assert state["state"]["mean"].dtype == jnp.bfloat16


class Carrying(LinenBlock):
    def __call__(self, x, _):
        return super().__call__(x), None


def scanned(cls):
    return nn.scan(cls, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)


LIFTED = {
    "Checkpoint": nn.remat(LinenBlock),
    "Jit": nn.jit(LinenBlock),
    "Vmap": nn.vmap(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}),
}


class Twice(nn.Module):
    block: type

    @nn.compact
    def __call__(self, x):
        return self.block()(self.block()(x))


@pytest.mark.parametrize("name", LIFTED)
@pytest.mark.sampled(3)
def test_lifted_modules_and_jits_cache(name):
    plain = Twice(LIFTED[name])
    variables = plain.init(KEY, X)
    for _ in range(2):  # the second round finds every trace in the cache
        assert set(dtypes(plain)) == {F}
        assert set(dtypes(half(plain))) == {H}
        assert sorted(dtypes(half(plain, {f"{name}LinenBlock_0/wi": "float32"}))) == [H, H, H, F]
        assert set(dtypes(half(plain, {LinenBlock: "mixed_bfloat16"}))) == {B}
        assert set(dtypes(half(plain, {nn.Dense: "mixed_bfloat16"}))) == {B}
        assert_identical(half(plain).init(KEY, X), variables)


@pytest.mark.parametrize("policy", ["mixed_float16", "p=f16,o=f32"])
def test_scan_outside_and_inside(policy):
    plain = scanned(Carrying)()
    expected = plain.init(KEY, X, None)
    for model in (mpjax.with_policy(plain, policy), scanned(mpjax.with_policy(Carrying, policy))()):
        variables = model.init(KEY, X, None)
        assert relative_error(variables, expected) < 1e-3
        step = jax.grad(lambda v, model=model: model.apply(v, X, None)[0].sum())
        assert dtypes_used(step, variables) == {H}


def test_rnn():
    plain, x = nn.RNN(nn.LSTMCell(8)), normal(0, 2, 5, 8)
    model, variables = half(plain, {"cell/hi": "float32"}), plain.init(KEY, x)
    assert_identical(model.init(KEY, x), variables)
    assert sorted(dtypes(model, x)) == [H] * 7 + [F]
    assert relative_error(model.apply(variables, x), plain.apply(variables, x)) < 2e-3


def test_a_model_applied_inside_another_does_not_match_its_paths():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            other = LinenBlock(parent=None)
            return other.apply(other.init(KEY, x), nn.Dense(8, name="wi")(x))

    assert dtypes(half(Model(), {"wi": "float32"})) == [F, H, H]


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.1, deterministic=True)(nn.Dense(8)(x))


class TwoParts(nn.Module):
    def setup(self):
        self.encoder, self.decoder = LinenBlock(), WithDropout()

    def __call__(self, x):
        return self.decoder(self.encode(x))

    def encode(self, x):
        return self.encoder(x)


@pytest.mark.parametrize("selector", ["decoder", "decoder/Dropout_0", "*/Dropout_0", nn.Dropout])
def test_calling_a_part_raises_no_false_alarm(selector):
    model = half(TwoParts(), {selector: "float32"})
    assert dtypes(model, method="encode") == [H, H]
    assert list(model.init(KEY, X, method="encode")["params"]) == ["encoder"]


@pytest.mark.parametrize("method", [None, "encode", lambda m, x: m.encoder(x)])
def test_a_mistyped_pattern_is_caught_without_init(method):
    variables = TwoParts().init(KEY, X)
    with pytest.raises(ValueError, match="Nearest paths: 'encoder/wo'"):
        half(TwoParts(), {"encoder/woo": "float32"}).apply(variables, X, method=method)
