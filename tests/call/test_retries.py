"""A call that fails is traced again with its half arrays in other dtypes, whatever it raised."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax
from support.helpers import assert_identical, dense, normal, operand_dtypes, relative_error

import mpjax

pytestmark = pytest.mark.filterwarnings("ignore:mpjax runs this call with its half-precision")
POLICY, BF16 = "mixed_bfloat16", jnp.bfloat16
X, W, CACHE = normal(0, 8, 8), dense(1, 8, 8), jnp.zeros((8, 8), BF16)
SCALING = mpjax.with_loss_scaling(optax.sgd(0.1)).init(jnp.zeros(1))


class Unreadable(Exception):
    def __str__(self):
        pytest.fail("the error's text was read")


def require(condition, error=Unreadable):
    if not condition:
        raise error


def decode(cache, x):
    return lax.dynamic_update_slice(cache, (x[:1] @ W).astype(BF16), (0, 0))


def notes(caught):
    return "".join(n for n in getattr(caught.value, "__notes__", ()) if "policy" in n)


def test_a_model_that_casts_its_keys_takes_a_half_cache_argument():
    with pytest.warns(UserWarning, match="inputs as they are, because it raised TypeError"):
        assert relative_error(mpjax.autocast(decode, POLICY)(CACHE, X), decode(CACHE, X)) < 0.01
    assert operand_dtypes(mpjax.autocast(decode, POLICY), CACHE, X) == ["bf16"]
    assert_identical(mpjax.autocast(decode, "float32")(CACHE, X), decode(CACHE, X).astype(X.dtype))


@pytest.mark.parametrize("error", [ValueError("bad cache"), KeyError(), Unreadable()])
def test_half_state_works_whatever_the_error_is(error):
    class Model(nnx.Module):
        def __init__(self):
            self.cache = nnx.Cache(CACHE)

        def __call__(self, x, argument):
            require(self.cache.dtype == x.dtype, error)
            self.cache[...] = x @ W
            return decode(argument, x)  # which needs the other kind of retry at once

    model = mpjax.with_policy(Model(), POLICY)
    assert relative_error(model(X, CACHE), decode(CACHE, X)) < 0.01
    assert model.cache.dtype == BF16 and relative_error(model.cache[...], X @ W) < 0.01


def test_a_retry_leaves_in_half_no_more_than_it_must():
    def dtypes(needs):
        seen = {}

        def part(name):
            def fn(x):
                seen[name] = x.dtype
                require(name != needs or x.dtype == BF16)

            return fn

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                seen["parameter"] = self.param("w", lambda _: CACHE).dtype
                part("outer")(x)
                mpjax.autocast(part("inner"), POLICY)(CACHE)
                mpjax.autocast(part("fp32"), "float32")(CACHE)
                mpjax.full_precision(part("island"))(CACHE)

        mpjax.with_policy(Model(), POLICY).apply({"params": {"w": CACHE}}, CACHE)
        return [name for name, dtype in seen.items() if dtype == BF16]

    assert dtypes(None) == []
    assert dtypes("outer") == ["outer"]
    assert dtypes("inner") == ["outer", "inner"]
    assert dtypes("fp32") == ["outer", "inner", "fp32"]
    with pytest.raises(Unreadable):
        dtypes("island")


def test_if_every_attempt_fails_the_first_error_is_raised():
    def fn(x):
        raise ValueError(x.dtype.name)

    for failing in (mpjax.autocast(fn, POLICY), mpjax.grad(fn, SCALING)):
        with pytest.raises(ValueError, match="float32") as caught:
            failing(CACHE)
        assert caught.value.__context__ is None and not notes(caught)


@pytest.mark.parametrize("policy", [POLICY, "params=keep,compute=bfloat16"])
def test_without_half_arrays_there_is_one_trace_and_no_advice(policy):
    calls = []

    def fn(x):
        calls.append(1)
        raise TypeError("the dtype must be bfloat16")

    with pytest.raises(TypeError) as caught:
        mpjax.autocast(fn, policy)(X)
    assert calls == [1] and not notes(caught)


def test_a_widened_parameter_brings_advice_whatever_the_error_says():
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            require(self.param("w", lambda _: CACHE).dtype == BF16, KeyError)

    apply = mpjax.with_policy(Model(), POLICY).apply
    for failing in (apply, mpjax.grad(apply, SCALING)):
        with pytest.raises(KeyError) as caught:
            failing({"params": {"w": CACHE}})
        assert notes(caught).count("To leave them as they are") == 1


def test_grad_tries_the_stored_parameters_whatever_the_error_is():
    def loss(w, log):
        log.append(1)
        require(w.dtype == BF16)
        return w.sum()

    assert_identical(mpjax.grad(loss, SCALING)(CACHE, log=(log := [])), jnp.ones((8, 8)))
    assert log == [1]


def test_what_has_had_effects_is_not_repeated():
    def counting(x, count):
        count[...] += 1
        require(x.dtype == BF16, KeyError)
        return x.sum()

    for failing in (mpjax.autocast(counting, "float32"), mpjax.grad(counting, SCALING)):
        with pytest.raises(KeyError, match="cannot rewind the Ref"):
            failing(CACHE, count := jax.new_ref(0))
        assert count[...] == 1
    mpjax.autocast(counting, POLICY)(CACHE, count := jax.new_ref(0))  # which only traced at first
    assert count[...] == 1


def test_an_error_after_the_models_code_is_final():
    calls = []

    def fn(x):
        calls.append(1)
        return iter((x + 1,))

    with pytest.raises(TypeError, match="cannot leave"):
        mpjax.autocast(fn, POLICY)(CACHE)
    assert calls == [1]


def test_a_retried_function_gives_its_layers_the_same_names():
    def layers(x):
        y = nn.Dense(8)(x)
        require(x.dtype == BF16)
        return y

    def init(fn):
        return nn.Sequential([fn, lambda x: nn.Dense(8)(x)]).init(jax.random.key(0), CACHE)

    assert_identical(init(mpjax.autocast(layers, POLICY)), init(layers))


def test_a_retried_layer_leaves_no_mark_on_the_model_around_it():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, cache):
            self.sow("notes", "own", 1)
            self.parent.sow("notes", "parents", 1)
            keys = self.make_rng("params"), self.parent.make_rng("params")
            require(cache.dtype == BF16)
            return keys

    def run(layer):
        model = nn.Sequential([lambda x: (layer(name="a")(x), layer(name="b")(x))])
        return model.apply({}, CACHE, rngs=jax.random.key(0), mutable=True)

    assert_identical(run(mpjax.with_policy(Layer, POLICY)), run(Layer))


def test_a_closed_over_ref_is_not_written_twice():
    count = jax.new_ref(0)

    def fn(x):
        count[...] += 1
        return lax.add(x, jnp.ones_like(x, jnp.bfloat16))

    with pytest.raises(TypeError, match="cannot rewind the Ref"):
        mpjax.autocast(fn, "float32")(CACHE)
    assert count[...] == 1


def test_a_backward_rule_that_needs_half_values_gets_advice():
    half_only = jax.custom_vjp(lambda x: x)
    half_only.defvjp(lambda x: (x, None), lambda _, g: (lax.mul(g, g.astype(jnp.bfloat16)),))
    with pytest.raises(TypeError, match="params=keep,compute=bfloat16"):
        jax.grad(lambda x: mpjax.autocast(half_only, POLICY)(x).sum())(CACHE)
