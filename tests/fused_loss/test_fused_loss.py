"""`loss=fused`: what runs in chunks, what is declined, and what the compiled program holds."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from support.engine import fuse_small_losses, outcomes
from support.helpers import (
    assert_identical,
    counting_compilations,
    make_mesh,
    normal,
)
from support.loss_forms import DECLINED, FUSED, VOCABULARY, cross_entropy, head, inputs

import mpjax

POLICY, IN_FP16 = "mixed_bfloat16,loss=fused", "mixed_float16,loss=fused"
PARAMS, BATCH = inputs()
PLAIN_LOSS = FUSED["integer labels"][0]


@pytest.fixture(autouse=True)
def small_layers_qualify(request, monkeypatch):
    if "real_size" not in request.node.name:
        fuse_small_losses(monkeypatch, 1000)


def with_gradient(fn):
    def first(*args):
        results = fn(*args)
        return jnp.sin(jax.tree.leaves(results)[0]).sum(), results

    return jax.jit(jax.grad(first, has_aux=True))


def assert_close(actual, expected, tolerance):
    for x, y in zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True):
        assert x.dtype == y.dtype
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.sampled(4)
def test_it_is_fused_and_follows_float32(name):
    # Four chunks divide the second count of tokens, so each matmul then stands once.
    (fn, matmuls), even = FUSED[name], inputs(2, 12)
    fused = with_gradient(mpjax.autocast(fn, IN_FP16))
    assert set(outcomes("loss", mpjax.autocast(fn, IN_FP16), PARAMS, BATCH)) == {None}
    assert_close(fused(PARAMS, BATCH), with_gradient(fn)(PARAMS, BATCH), 0.003)
    if jax.default_backend() == "cpu":
        assert fused.lower(*even).compile().as_text().count(" dot(") == matmuls


@pytest.mark.parametrize("name", DECLINED)
@pytest.mark.sampled(4)
def test_a_declined_loss_runs_as_without_the_option(name):
    fn, reason = DECLINED[name]
    with pytest.warns(UserWarning, match=f"could not fuse its loss, because .*{reason}"):
        actual = with_gradient(mpjax.autocast(fn, POLICY))(PARAMS, BATCH)
    assert_identical(actual, with_gradient(mpjax.autocast(fn, "mixed_bfloat16"))(PARAMS, BATCH))
    shapes = jax.eval_shape(lambda: (PARAMS, BATCH))
    report = mpjax.audit(mpjax.autocast(fn, POLICY), *shapes)
    assert re.search(f"is not fused, since .*{reason}", str(report))


def scalar(fn):
    return lambda params: jnp.sin(jax.tree.leaves(fn(params, BATCH))[0]).sum()


def stacked(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x / 2]), tree)


def on_kernels(fn):
    return lambda p: jax.vmap(lambda w: fn({**p, "kernel": w}))(stacked(p["kernel"]))


TRANSFORMS = {
    "jvp": lambda f: lambda p: jax.jvp(f, [p], [p]),
    "grad of vmap": lambda f: lambda p: jax.grad(lambda p: jax.vmap(f)(p).sum())(stacked(p)),
    "forward over reverse": lambda f: lambda p: jax.jvp(jax.grad(f), [p], [p]),
    "vmap of grad": lambda f: on_kernels(jax.grad(f)),
    "reverse over reverse": lambda f: jax.grad(lambda p: optax.tree.norm(jax.grad(f)(p))),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: lambda p: jax.grad(lambda p: jax.lax.map(f, p).sum())(stacked(p)),
}


@pytest.mark.parametrize("name", ["z-loss", "log-probabilities", "learned weights"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sampled(7)
def test_transformations(transform, name):
    fn = FUSED[name][0]
    pair = (jax.jit(TRANSFORMS[transform](scalar(f))) for f in (mpjax.autocast(fn, POLICY), fn))
    assert_close(*(each(PARAMS) for each in pair), 0.04)


@pytest.mark.parametrize("transform", ["forward over reverse", "reverse over reverse"])
@pytest.mark.sampled(2)
def test_a_second_derivative_uses_the_custom_rule(transform):
    fn = FUSED["a custom rule's variance"][0]
    pair = (jax.jit(TRANSFORMS[transform](scalar(f))) for f in (mpjax.autocast(fn, IN_FP16), fn))
    assert_close(*(each(PARAMS) for each in pair), 0.01)


@pytest.mark.parametrize("name", ["integer labels", "variance"])
def test_no_tracer_leaks(name):
    with jax.checking_leaks():
        text = with_gradient(mpjax.autocast(FUSED[name][0], POLICY)).trace(PARAMS, BATCH).jaxpr
    assert "in_chunks" in str(text)


def test_audit_does_not_call_a_float32_loss_fused():
    with pytest.warns(UserWarning, match="can have no effect"):
        fn = mpjax.autocast(PLAIN_LOSS, "float32,loss=fused")
        assert "is fused" not in str(mpjax.audit(fn, *jax.eval_shape(lambda: (PARAMS, BATCH))))


def test_a_second_derivative_does_not_underflow_in_fp16():
    pair = mpjax.autocast(PLAIN_LOSS, IN_FP16), PLAIN_LOSS
    assert_close(
        *(jax.jit(TRANSFORMS["reverse over reverse"](scalar(f)))(PARAMS) for f in pair), 0.004
    )


def test_an_aux_result_can_be_differentiated_too():
    def both(fn):
        return jax.jit(jax.grad(lambda p: (x := fn(p, BATCH))[0] + x[1]["z"]))(PARAMS)

    fn = FUSED["z-loss"][0]
    assert_close(both(mpjax.autocast(fn, IN_FP16)), both(fn), 0.003)


@pytest.mark.slow
def test_eager_calls_follow_float32_and_compile_once():
    fused = mpjax.autocast(PLAIN_LOSS, POLICY)
    assert_close(jax.grad(fused)(PARAMS, BATCH), jax.grad(PLAIN_LOSS)(PARAMS, BATCH), 0.01)
    assert_close(fused(PARAMS, BATCH), PLAIN_LOSS(PARAMS, BATCH), 0.001)
    with counting_compilations() as compiled:
        fused(PARAMS, BATCH)
    assert not compiled


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "params=keep,compute=bfloat16"])
def test_logits_are_never_rounded(policy):
    features, kernel = (x.astype(jnp.bfloat16) for x in (4 * PARAMS["features"], PARAMS["kernel"]))

    def chances(features, kernel):
        return cross_entropy((features @ kernel).astype(jnp.float32), BATCH.labels)

    exact = chances(features.astype(jnp.float32), kernel.astype(jnp.float32))
    rounded, fused = (mpjax.autocast(chances, policy + x) for x in ("", ",loss=fused"))
    assert abs(jax.jit(fused)(features, kernel) - exact).max() < 1e-4
    assert abs(jax.jit(rounded)(features, kernel) - exact).max() > 1e-2


def test_a_half_weights_gradient_is_summed_over_the_chunks_in_float32(monkeypatch):
    monkeypatch.setattr("mpjax._src.fused_loss.chunks._MAX_ROWS", 1)
    features, kernel = jnp.ones((2048, 8), jnp.bfloat16), jnp.zeros((8, 16), jnp.bfloat16)
    fn = mpjax.autocast(lambda w: (features @ w)[:, 0].sum(), "params=keep,compute=bf16,loss=fused")
    assert outcomes("loss", fn, kernel) == [None]
    assert jax.jit(jax.grad(fn))(kernel)[0, 0] == 2048


def test_a_frozen_head_takes_two_matmuls():
    params, batch = inputs(2, 12)
    fused = mpjax.autocast(PLAIN_LOSS, POLICY)
    step = jax.jit(jax.grad(lambda x: fused({**params, "features": x}, batch)))
    assert step.lower(params["features"]).as_text().count("stablehlo.dot_general") == 2


@pytest.mark.parametrize("name", ["integer labels", "variance"])
def test_fp16_keeps_a_small_gradient(name):
    def small(params):
        return 1e-6 * FUSED[name][0](params, BATCH)

    state = mpjax.with_loss_scaling(optax.sgd(1), initial_scale=2.0**24).init(PARAMS)
    actual = jax.jit(mpjax.grad(mpjax.autocast(small, IN_FP16), state))(PARAMS)
    assert_close(actual, jax.grad(small)(PARAMS), 0.003)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, 16)
        return embed.attend(nn.gelu(nn.Dense(16)(embed(tokens))))


@pytest.mark.parametrize(
    ("inner", "outer"), [(POLICY, "mixed_bfloat16"), ("mixed_bfloat16", POLICY)]
)
def test_the_option_may_be_on_either_policy(inner, outer):
    def loss_of(model):
        loss = mpjax.full_precision(cross_entropy)
        return lambda variables: loss(model.apply(variables, BATCH.labels), BATCH.labels).mean()

    variables = Tied().init(jax.random.key(0), BATCH.labels)
    fused = mpjax.autocast(loss_of(mpjax.with_policy(Tied(), inner)), outer)
    assert outcomes("loss", fused, variables) == [None]
    assert_close(jax.jit(jax.grad(fused))(variables), jax.grad(loss_of(Tied()))(variables), 0.02)


@pytest.mark.slow
def test_an_nnx_model():
    def loss(model):
        return cross_entropy(model(PARAMS["features"]), BATCH.labels).mean()

    model = nnx.Linear(16, VOCABULARY, rngs=nnx.Rngs(0))
    fused, wrapped = mpjax.autocast(loss, POLICY), mpjax.with_policy(model, "mixed_bfloat16")
    assert "is fused" in str(mpjax.audit(fused, wrapped))
    assert_close(nnx.jit(nnx.grad(fused))(wrapped), nnx.grad(loss)(model), 0.01)


def test_a_loss_outside_the_policy_warns_with_the_line_to_add():
    def loss(variables):
        return cross_entropy(model.apply(variables, BATCH.labels), BATCH.labels).mean()

    model = mpjax.with_policy(Tied(), POLICY)
    with warnings.catch_warnings(action="error"):
        variables = model.init(jax.random.key(0), BATCH.labels)
    with pytest.warns(UserWarning, match="Add this line") as caught:
        loss(variables)
    assert "outside the policy" in str(mpjax.audit(loss, jax.eval_shape(lambda: variables)))
    names = {"mpjax": mpjax, "loss_fn": loss}
    exec(str(caught[0].message).partition("Add this line: ")[2], names)
    assert outcomes("loss", names["loss_fn"], variables) == [None]


def real_size(tokens, sharding=lambda *_: None):
    shapes = {"features": (8, tokens // 8, 32), "kernel": (32, 2**13), "bias": (2**13,)}
    params = {k: jax.ShapeDtypeStruct(v, "f4", sharding=sharding(k)) for k, v in shapes.items()}
    return params, jax.ShapeDtypeStruct((8, tokens // 8), "i4", sharding=sharding("labels"))


def real_loss(params, labels):
    return cross_entropy(head(params)[:, :-1], labels[:, 1:]).mean()


def test_at_real_size_it_begins_at_2_to_the_24_logits():
    fused = mpjax.autocast(real_loss, POLICY)
    for tokens, reason in (2048, None), (2040, "it has fewer than 2^24 logits"):
        found = mpjax.audit(fused, *real_size(tokens)).passes
        assert [each.reason for each in found if each.name == "loss"] == [reason]


def test_at_real_size_ten_times_the_tokens_make_no_larger_logits():
    def largest(tokens):
        text = (
            jax.jit(jax.grad(mpjax.autocast(real_loss, POLICY))).lower(*real_size(tokens)).as_text()
        )
        return max(int(n) for n in re.findall(r"tensor<8x(\d+)x(?:1x)*8192x", text)) * 8

    assert largest(8192) == largest(81920) == 2048


SHARDINGS = {
    "examples": {"features": P("a"), "labels": P("a")},
    "fully": {"features": P("a"), "labels": P("a"), "kernel": P("a")},
    "fully, by vocabulary": {"features": P("a"), "labels": P("a"), "kernel": P(None, "a")},
    "vocabulary": {"kernel": P(None, "a"), "bias": P("a")},
    "both": {"features": P("a"), "labels": P("a"), "kernel": P(None, "b"), "bias": P("b")},
    "positions too": {"features": P("a", "b"), "labels": P("a", "b"), "kernel": P("a")},
}


@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.parametrize("total", [jnp.mean, jnp.var])
@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.sampled(3)
def test_no_logits_are_sent_and_no_weight_is_gathered_in_each_chunk(name, total):
    def fn(params, labels):
        return total(cross_entropy(head(params)[:, :-1], labels[:, 1:]))

    shape = (2, 2) if name in ("both", "positions too") else (4, 1)
    mesh = make_mesh(shape, ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    params = {
        "features": normal(0, 4, 28, 16),
        "kernel": normal(1, 16, 200) / 4,
        "bias": normal(2, 200),
    }
    whole = {**params, "labels": jnp.arange(112).reshape(4, 28)}
    placed = {
        k: jax.device_put(x, jax.NamedSharding(mesh, SHARDINGS[name].get(k, P())))
        for k, x in whole.items()
    }
    args = {k: placed[k] for k in params}, placed["labels"]
    compiled = jax.jit(jax.grad(mpjax.autocast(fn, POLICY))).lower(*args).compile()
    assert_close(compiled(*args), jax.grad(fn)(params, whole["labels"]), 0.02)
    sent = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)\((.*)", compiled.as_text()
    )
    # A GPU's compiler moves the sum of the weights' gradient out of the loop, and a CPU's does not.
    for types, kind, rest in sent:
        shapes = [np.array(re.findall(r"\d+", x), int) for x in re.findall(r"\[(.*?)\]", types)]
        for shape in (x for x in shapes if {50, 100, 200}.intersection(x)):
            is_weight = 16 in shape and np.prod(shape) <= 16 * 200
            assert np.prod(shape) <= 200 or is_weight
            assert kind == "all-reduce" or "while/body" not in rest


@pytest.mark.parametrize("way", ["explicit", "shard_map", "unchecked"])
@pytest.mark.parametrize("name", ["z-loss", "log-probabilities"])
@pytest.mark.cpu_only("it needs four devices")
@pytest.mark.sampled(2)
def test_typed_shardings(way, name):
    def total(fn):
        def on_all(params, batch):
            return jax.tree.leaves(fn(params, batch))[0].mean()

        def on_one(params, batch):
            return jax.lax.pmean(on_all(params, batch), "a")

        options = {"in_specs": specs, "out_specs": P(), "check_vma": way == "shard_map"}
        return on_all if way == "explicit" else jax.shard_map(on_one, **options)

    (params, batch), fn = inputs(4, 12), FUSED[name][0]
    specs = {**dict.fromkeys(params, P()), "features": P("a")}, P("a")
    mesh = make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), warnings.catch_warnings(action="error"):
        args = jax.device_put((params, batch), specs)
        pair = [jax.jit(jax.grad(total(f)))(*args) for f in (mpjax.autocast(fn, POLICY), fn)]
    assert_close(*pair, 0.02)
