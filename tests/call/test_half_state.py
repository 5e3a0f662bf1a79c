"""A module's half state, such as a KV cache, works under every policy and is updated in half."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.engine import without
from support.helpers import assert_identical, dense, leaf_dtypes, normal, relative_error

import mpjax

# JAX says this of `half.at[n].set(wide)`.
pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")
BF16, KEY = jnp.bfloat16, jax.random.key(0)
POLICIES = ["mixed_bfloat16", "mixed_float16", "float32", "bf16", "params=keep,compute=bfloat16"]
TOKENS = [normal(n, 1, 1, 16) for n in range(3)]
LENGTH = 37  # of a cache, and of nothing else


def halved(tree, dtype=BF16):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)


def wrapped(model, policy):
    return mpjax.with_policy(model, policy) if policy else model


def decode_nnx(policy, cache, dtype):
    model = nnx.MultiHeadAttention(2, 16, decode=True, dtype=dtype, rngs=nnx.Rngs(0))
    model = wrapped(model, policy)
    model.init_cache((1, 8, 16), dtype=cache)
    return [model(token) for token in TOKENS], [model.cached_key[...], model.cached_value[...]]


def decode_linen(policy, cache, dtype):
    model = nn.MultiHeadAttention(2, decode=True, dtype=dtype)
    variables, outputs = model.init(KEY, jnp.ones((1, 8, 16))), []
    variables["cache"] = halved(variables["cache"], cache)
    for token in TOKENS:
        output, new = wrapped(model, policy).apply(variables, token, mutable="cache")
        variables, outputs = {**variables, **new}, [*outputs, output]
    return outputs, [variables["cache"]["cached_key"], variables["cache"]["cached_value"]]


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("decode", [decode_nnx, decode_linen])
@pytest.mark.sampled(7)
def test_stock_attention_with_a_half_cache(decode, policy, dtype):
    outputs, cache = decode(policy, BF16, dtype)
    expected_outputs, expected_cache = decode(None, jnp.float32, None)
    assert leaf_dtypes(cache) == {"bfloat16"}
    assert (
        max(relative_error(outputs, expected_outputs), relative_error(cache, expected_cache)) < 0.02
    )


UPDATES = {
    "slice": lambda cache, k, n: lax.dynamic_update_slice(cache, k[None], (n, 0)),
    "set": lambda cache, k, n: cache.at[n].set(k),
    "cast": lambda cache, k, n: lax.dynamic_update_slice(cache, k[None].astype(BF16), (n, 0)),
    "where": lambda cache, k, n: jnp.where((jnp.arange(LENGTH) == n)[:, None], k, cache),
    "roll": lambda cache, k, n: jnp.concatenate([cache[1:], k[None]]),
    "cond": lambda cache, k, n: lax.cond(n >= 0, lambda c: c.at[n].set(k), lambda c: c, cache),
    "remat": jax.checkpoint(lambda cache, k, n: cache.at[n].set(k)),
    "loop": lambda cache, k, n: lax.fori_loop(0, n + 1, lambda i, c: c.at[i].set(k), cache),
}


def attend(update, kernel, cache, x, n):
    cache = update(cache, x @ kernel, n)
    return x + jax.nn.softmax(cache @ x / 4) @ cache, cache


class Layer(nnx.Module):
    def __init__(self, update, seed, dtype):
        self.update, self.kernel = update, nnx.Param(jax.random.normal(seed, (16, 16)) / 4)
        self.cache = nnx.Cache(jnp.zeros((LENGTH, 16), dtype))

    def __call__(self, x, n):
        x, self.cache[...] = attend(self.update, self.kernel[...], self.cache[...], x, n)
        return x


class Stack(nnx.Module):
    def __init__(self, update, dtype):
        self.layers = nnx.vmap(lambda key: Layer(update, key, dtype))(jax.random.split(KEY, 3))

    def __call__(self, x, n):
        scan = nnx.scan(lambda x, layer: layer(x, n), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.layers)


class LinenLayer(nn.Module):
    update: callable

    @nn.compact
    def __call__(self, x, n):
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (16, 16))
        cache = self.variable("cache", "keys", jnp.zeros, (LENGTH, 16))
        if not self.is_initializing():
            x, cache.value = attend(self.update, kernel, cache.value, x, n)
        return x, None


def nnx_step(update, policy, dtype):
    graphdef, state = nnx.split(wrapped(Stack(update, dtype), policy))

    def step(state, x, n):
        model = nnx.merge(graphdef, state, copy=True)
        return model(x, n), model.layers.cache[...]

    return step, state


def linen_step(update, policy, dtype):
    axes = {"params": 0, "cache": 0}
    model = nn.scan(LinenLayer, axes, split_rngs={"params": True}, in_axes=nn.broadcast, length=3)(
        update
    )
    variables = model.init(KEY, TOKENS[0][0, 0], 0)

    def step(variables, x, n):
        (x, _), new = wrapped(model, policy).apply(variables, x, n, mutable="cache")
        return x, new["cache"]["keys"]

    return step, {**variables, "cache": halved(variables["cache"], dtype)}


def argument_step(update, policy, dtype):
    def layers(x, n, cache):
        def layer(x, inputs):
            return attend(update, *inputs, x, n)

        x, cache["keys"] = lax.scan(layer, x, (dense(0, 48, 16).reshape(3, 16, 16), cache["keys"]))
        return x

    def step(keys, x, n):
        cache = {"keys": keys}
        return (mpjax.autocast(layers, policy) if policy else layers)(x, n, cache), cache["keys"]

    return step, jnp.zeros((3, LENGTH, 16), dtype)


def float32_updates(step, *args):
    """The lines of the lowered program that update, stack or carry a cache in fp32."""
    text = jax.jit(lambda *a: step(*a)).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    moves = r"stablehlo\.(dynamic_update_slice|while|select|concatenate)|\}\) : "
    return [x for x in text.splitlines() if re.search(moves, x) and f"{LENGTH}x16xf32" in x]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("build", [nnx_step, linen_step, argument_step])
@pytest.mark.sampled(5)
@pytest.mark.filterwarnings("ignore:mpjax runs this call with its half-precision")
def test_a_half_cache_is_updated_in_half(build, update):
    x, n = TOKENS[0][0, 0], jnp.int32(2)
    step, state = build(UPDATES[update], "mixed_bfloat16", BF16)
    exact, exact_state = build(UPDATES["slice" if update == "cast" else update], None, jnp.float32)
    output, cache = step(state, x, n)
    assert cache.dtype == BF16
    assert relative_error((output, cache), exact(exact_state, x, n)) < 0.02
    assert not float32_updates(step, state, x, n)
    if update not in ("cast", "roll"):  # which need no pass, or may be served by another
        with without("caches"):
            assert float32_updates(step, state, x, n)


def test_layers_that_cast_their_keys_beside_layers_that_do_not():
    def attention(dtype, cache):
        layer = nnx.MultiHeadAttention(2, 16, decode=True, dtype=dtype, rngs=nnx.Rngs(0))
        layer.init_cache((1, 8, 16), dtype=cache)
        return layer

    model = nnx.Sequential(attention(None, BF16), attention(BF16, BF16))
    model = mpjax.with_policy(model, "mixed_bfloat16")
    exact = nnx.Sequential(attention(None, jnp.float32), attention(None, jnp.float32))
    assert relative_error(list(map(model, TOKENS)), list(map(exact, TOKENS))) < 0.02
    assert [layer.cache_index[...] for layer in model.layers] == [3, 3]


def test_a_second_trace_draws_the_same_random_numbers_and_writes_once():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, keys, log, note):
            log["calls"] += 1
            note(1)
            count = self.variable("cache", "count", lambda: jnp.zeros((), int))
            cache = self.variable("cache", "keys", jnp.zeros, (LENGTH, 16), BF16)
            count.value += 1
            x = nn.Dropout(0.5, deterministic=False)(x)
            cache.value = UPDATES["slice"](cache.value, x.astype(keys), 0)
            return x

    def run(model, keys):
        log, notes = {"calls": 0}, []
        args = TOKENS[0][0, 0], keys, log, notes.append
        return model.apply(model.init(KEY, *args), *args, mutable="cache", rngs=KEY), log, notes

    model = mpjax.with_policy(Model(), "mixed_bfloat16")
    assert_identical(run(model, jnp.float32), run(Model(), BF16))
    with pytest.raises(TypeError, match="cannot rewind the iterator"):
        model.init(KEY, TOKENS[0][0, 0], jnp.float32, {"calls": 0, "more": iter([])}, id)


def test_a_model_that_takes_its_state_as_stored_sees_it_so():
    class Model(nnx.Module):
        def __init__(self):
            self.dense, self.bias = (
                nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
                nnx.Cache(jnp.zeros(2, BF16)),
            )

        def grow(self):
            self.bias = nnx.Cache(jnp.full(4, jnp.finfo(self.bias.dtype).min, self.bias.dtype))
            return nnx.clone(self)

    model = mpjax.with_policy(Model(), "bf16")
    assert leaf_dtypes([model.grow(), model]) == {"bfloat16"}
    assert jnp.isfinite(model.bias[...]).all()


@pytest.mark.parametrize("holder", ["array", "ref", "pair"])
def test_other_holders_of_state(holder):
    class Model(nnx.Module):
        def __init__(self):
            zeros = jnp.zeros((LENGTH, 16), BF16)
            self.cache = (
                zeros
                if holder == "array"
                else nnx.Cache((zeros, zeros) if holder == "pair" else zeros, ref=holder == "ref")
            )

        def __call__(self, x):
            if holder == "array":
                self.cache = UPDATES["slice"](self.cache, x, 1)
            elif holder == "ref":
                self.cache[...] = UPDATES["slice"](self.cache[...], x, 1)
            else:
                self.cache.set_value(
                    tuple(UPDATES["slice"](c, x, 1) for c in self.cache.get_value())
                )

    model, x = mpjax.with_policy(Model(), "mixed_bfloat16"), TOKENS[0][0, 0]
    model(x)
    for cache in jax.tree.leaves(model.cache):
        assert_identical(cache[1], x.astype(BF16))
    assert getattr(model.cache, "ref", False) == (holder == "ref")


@pytest.mark.parametrize("update", ["add", "where", "set"])
def test_state_that_sums_small_steps_is_rounded_once(update):
    step = {
        "add": lambda h: h + 1e-3,
        "where": lambda h: jnp.where(h > 0, h + 1e-3, h),
        "set": lambda h: h.at[0].set(h[0] + 1e-3),
    }[update]

    class Model(nnx.Module):
        def __init__(self):
            self.h = nnx.Cache(jnp.ones((2, 4), BF16))

        def __call__(self):
            h = lax.fori_loop(0, 500, lambda _, h: step(h), self.h[...].astype(jnp.float32))
            self.h.set_value(h)
            return h

    np.testing.assert_allclose(mpjax.with_policy(Model(), "mixed_bfloat16")(), Model()(), rtol=1e-6)


def test_an_update_that_is_not_stored_stays_exact():
    def fn(buffer, x):
        exact = buffer.at[0].set(x)
        return exact, exact.astype(BF16)

    x = TOKENS[0][0, 0]
    assert_identical(mpjax.autocast(fn, "mixed_bfloat16")(jnp.zeros((2, 16), BF16), x)[0][0], x)


def test_gradients_flow_through_a_half_cache():
    def gradient(policy, dtype):
        step, state = linen_step(UPDATES["set"], policy, dtype)
        return jax.grad(lambda p: step({**state, "params": p}, TOKENS[0][0, 0], 2)[0].var())(
            state["params"]
        )

    assert relative_error(gradient("mixed_bfloat16", BF16), gradient(None, jnp.float32)) < 0.03


def test_a_half_cache_carried_by_the_callers_loop():
    def step(w, cache, n):
        return lax.dynamic_update_slice(cache, cache[n][None] @ w, (n + 1, 0))

    def run(step):
        w, cache = optax.tree.cast((dense(0, 8, 8), normal(0, 8, 8)), BF16)
        return lax.fori_loop(0, 3, lambda n, cache: step(w, cache, n), cache)

    for policy in ("params=keep,compute=bfloat16", "mixed_bfloat16,output=bf16"):
        assert relative_error(run(mpjax.autocast(step, policy)), run(step)) < 0.02


def test_a_scan_does_not_widen_all_its_half_parameters_at_once():
    step, state = nnx_step(UPDATES["set"], "bf16", BF16)
    text = jax.jit(step).lower(state, TOKENS[0][0, 0], 0).as_text()
    (loop,) = re.findall(r"stablehlo\.while.*", text)
    assert "3x16x16xbf16" in loop and "3x16x16xf32" not in loop
