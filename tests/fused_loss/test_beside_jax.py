"""`loss=fused` at its real sizes: where it falls back, and beside other features of JAX."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify
from jax.sharding import AxisType, auto_axes
from support.helpers import make_mesh, normal, relative_error, saved_bytes
from support.loss_forms import cross_entropy

import mpjax
from mpjax._src.fused_loss import logsumexp

PLAIN, POLICY = "mixed_bfloat16", "mixed_bfloat16,loss=fused"
fused = mpjax.autocast(policy=POLICY)


def mean_loss(w, h, labels):
    return cross_entropy(jnp.tanh(h) @ w, labels).mean()


def shapes(tokens, width, vocabulary):
    types = ((width, vocabulary), "f4"), ((*tokens, width), "f4"), (tokens, "i4")
    return [jax.ShapeDtypeStruct(*each) for each in types]


def arrays():
    labels = jnp.asarray(np.random.RandomState(0).randint(32768, size=(2, 256)))
    return normal(0, 16, 32768) / 4, normal(1, 2, 256, 16), labels


def reasons(fn, *args):
    return [each.reason for each in mpjax.audit(fused(fn), *args).passes if each.name == "loss"]


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        (((2048,), 4096, 2**17), None),
        (((2047,), 4096, 2**17), "fewer than 2,048 tokens"),
        (((1023,), 256, 2**15), "fewer than 1,024 tokens"),
        (((2**16,), 4096, 8192), None),
        (((2**16,), 4096, 8191), "too few logits for each token"),
        (((2**16,), 256, 2048), "too few logits for each token"),
    ],
)
def test_it_falls_back_where_chunks_would_lose(sizes, reason):
    (found,) = reasons(mean_loss, *shapes(*sizes))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("gate", [jax.nn.sigmoid, jax.nn.softmax])
def test_a_router_is_no_output_layer(gate):
    def loss(w, h, labels):
        gates, _ = lax.top_k(gate(h @ w[:, :256]), 2)
        return mean_loss(w, h * gates.sum(-1, keepdims=True), labels)

    traced = jax.make_jaxpr(fused(loss))(*shapes((2**16,), 32, 2**15))
    assert str(traced).count("in_chunks[") == 1


@pytest.mark.parametrize(
    ("total", "teacher", "is_fused"),
    [
        (jnp.mean, lax.stop_gradient, True),
        (jnp.var, lax.stop_gradient, False),
        (jnp.mean, jnp.copy, False),
    ],
)
def test_it_does_not_save_a_teacher_in_place_of_its_logits(total, teacher, is_fused):
    def loss(w, h, _):
        targets = teacher(jax.nn.softmax(jax.checkpoint(jnp.matmul)(h, -w)))
        return total((jax.nn.log_softmax(h @ w) * targets).sum(-1))

    assert (None in reasons(loss, *shapes((2048,), 16, 2**15))) == is_fused


def one_by_one(fn):
    return lambda w, *batch: lax.map(lambda example: fn(w, *example), batch).mean()


REPEATED = {
    "vmap": lambda policy: lambda *a: jax.vmap(policy(mean_loss), (None, 0, 0))(*a).mean(),
    "scan": lambda policy: one_by_one(policy(mean_loss)),
    "scan of jit": lambda policy: one_by_one(jax.jit(policy(mean_loss))),
    "scan inside": lambda policy: policy(one_by_one(mean_loss)),
    "unrolled": lambda policy: policy(lambda w, *a: sum(map(mean_loss, [w] * 4, *a))),
}


@pytest.mark.parametrize("name", REPEATED)
def test_repetitions_keep_no_gradient_of_the_weights_each(name):
    w, h, labels = shapes((4, 2048), 4096, 2**15)

    fn = REPEATED[name](fused)
    kept = saved_bytes(lambda w, h: fn(w, h, jnp.zeros(labels.shape, int)), w, h)
    assert (
        kept < 2 * labels.size * w.shape[1]
    )  # half logits, which here are as large as one gradient


def test_a_table_is_not_copied_for_each_token():
    def loss(w, h, tokens):
        logits = (h @ w)[:, :-1]
        return cross_entropy(logits, tokens[:, 1:]).mean() + w.T[logits.argmax(-1)].var()

    def memory(policy):
        lowered = jax.jit(jax.grad(mpjax.autocast(loss, policy))).lower(
            *shapes((4, 512), 64, 2**15)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert memory(POLICY) < memory(PLAIN)


@pytest.mark.parametrize("way", ["plain", "explicit", "shard_map"])
@pytest.mark.cpu_only("it needs two devices")
@pytest.mark.sampled(3)
def test_checkify_finds_a_label_out_of_range(way):
    def loss(w, h, labels):
        chances = jax.nn.log_softmax(h @ w)
        return jnp.take_along_axis(chances, labels[..., None], -1, mode="clip").mean(1)

    (w, *batch), fn = arrays(), fused(loss)
    h, labels = (jnp.concatenate([x, x]) for x in batch)
    mesh = make_mesh((2,), ("a",), (AxisType.Explicit if way == "explicit" else AxisType.Auto,))
    if way == "shard_map":  # under `set_mesh`, JAX's own checkify fails on a `shard_map`
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("a"), P("a")), out_specs=P("a"))
    sharding = jax.NamedSharding(mesh, P() if way == "plain" else P("a"))
    with jax.set_mesh(mesh) if way == "explicit" else contextlib.nullcontext():
        run = jax.jit(checkify.checkify(fn, checkify.index_checks))
        for given, has_error in (labels, False), (labels.at[3, 9].set(40000), True):
            error, _ = run(w, *jax.device_put((h, given), sharding))
            assert ("out-of-bounds" in (error.get() or "")) == has_error


@pytest.mark.slow
def test_the_tokens_that_a_slice_drops_do_not_trip_debug_nans():
    def loss(w, h, tokens):
        kept = tokens[:, 1:] > 5
        losses = cross_entropy((h @ w)[:, :-1], tokens[:, 1:])
        return (losses * kept / kept.sum(-1, keepdims=True)).sum()

    with jax.debug_nans(True):
        assert relative_error(jax.grad(fused(loss))(*arrays()), jax.grad(loss)(*arrays())) < 0.02


@pytest.mark.parametrize("inside", ["the loss", "the layer and the loss"])
@pytest.mark.cpu_only("it needs two devices")
@pytest.mark.filterwarnings("ignore:.*another mesh")
@pytest.mark.sampled(2)
def test_auto_axes(inside):
    def loss(w, h, labels):
        targets = jax.nn.one_hot(labels, w.shape[1])
        if inside == "the loss":
            return automatic(lambda x, y: (jax.nn.log_softmax(x) * y).sum(-1))(
                h @ w, targets
            ).mean()
        return automatic(lambda w, h, y: (jax.nn.log_softmax(h @ w) * y).sum(-1))(
            w, h, targets
        ).mean()

    def automatic(fn):
        return auto_axes(fn, out_sharding=P("a"))

    with jax.set_mesh(make_mesh((2,), ("a",), (AxisType.Explicit,))):
        args = jax.device_put(arrays(), (P(), P("a"), P("a")))
        actual, expected = (jax.jit(jax.grad(fn))(*args) for fn in (fused(loss), loss))
    assert relative_error(actual, expected) < 0.02


def test_one_pass_gives_the_maximum_and_the_sum(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    x = np.array(30 * normal(0, 6, 50))
    x[1] -= 300
    x[1, :20], x[2], x[3, 7], x[4, 9] = -np.inf, -np.inf, np.inf, np.nan
    top = x.max(1, keepdims=True)
    shift = np.where(np.isfinite(top), top + 2, 0)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(float) - shift).sum(1)
    np.testing.assert_array_equal(logsumexp.maximum((1,), jnp.asarray(x))[0], top[:, 0])
    np.testing.assert_allclose(
        logsumexp.sum_of_exp((1,), *map(jnp.asarray, (x, shift)))[0], expected, 1e-5
    )


def test_a_gpu_takes_both_reductions_at_once():
    def loss(w, h, labels):
        return mean_loss(w, h, labels)

    text = (
        jax.jit(fused(loss))
        .trace(*shapes((512,), 16, 2**15))
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    assert len(re.findall(r":2 = stablehlo.reduce", text)) == 2  # which XLA merges
