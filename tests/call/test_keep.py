"""`params=keep`, for models that are half already."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.experimental import pallas
from support.helpers import (
    assert_identical,
    dense,
    leaf_dtypes,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

KEEP, BF16 = "params=keep,compute=bfloat16", jnp.bfloat16
KEY, X = jax.random.key(0), normal(0, 8, 8).astype(BF16)
SCALING = mpjax.with_loss_scaling(optax.sgd(0.1)).init(jnp.zeros(1))


def doubled(x):
    """A kernel written for bf16."""

    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, BF16), interpret=True)(x)


def only_half(x):
    assert x.dtype == BF16
    return x


class LinenBlock(nn.Module):
    after: callable

    @nn.compact
    def __call__(self, x, _):
        return self.after(nn.RMSNorm(param_dtype=BF16)(nn.Dense(8, param_dtype=BF16)(x))), None


class Linen(nn.Module):
    after: callable

    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            LinenBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            check_constancy_invariants=False,  # on JAX 0.11, that check fails on a Pallas call
        )
        return scan(self.after, name="blocks")(x, None)[0]


class NNX(nnx.Module):
    def __init__(self, after):
        self.body = nnx.Linear(8, 8, param_dtype=BF16, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 8, param_dtype=BF16, rngs=nnx.Rngs(1))
        self.after = after

    def __call__(self, x):
        return self.head(self.after(self.body(x)))


def ways(after, policy):
    """For each entry point: a function of (weights, x) under the policy, its twin, the weights."""
    linen, model = Linen(after), NNX(after)
    variables = linen.init(KEY, X)

    def call(model, x):
        return model(x)

    def frozen(fn, weights):
        return lambda _, x: mpjax.for_inference(fn, weights, X, policy=policy)(x)

    return {
        "Linen": (mpjax.with_policy(linen, policy).apply, linen.apply, variables),
        "NNX": (lambda m, x: mpjax.with_policy(m, policy)(x), call, model),
        "autocast-Linen": (mpjax.autocast(linen.apply, policy), linen.apply, variables),
        "autocast-NNX": (mpjax.autocast(call, policy), call, model),
        "frozen-Linen": (frozen(linen.apply, variables), linen.apply, variables),
        "frozen-NNX": (frozen(call, model), call, model),
    }


WAYS = ["Linen", "NNX", "autocast-Linen", "autocast-NNX", "frozen-Linen", "frozen-NNX"]


@pytest.mark.parametrize("way", WAYS)
def test_a_half_model_runs_as_it_does_unwrapped(way):
    converted, plain, weights = ways(doubled, KEEP)[way]
    assert_identical(converted(weights, X), plain(weights, X))


PLAIN_ARGUMENTS = ["autocast-Linen", "frozen-Linen"]  # where nothing tells parameters from inputs


@pytest.mark.sampled(2)
@pytest.mark.parametrize("after", [doubled, only_half])
@pytest.mark.parametrize("way", [way for way in WAYS if way not in PLAIN_ARGUMENTS])
def test_where_widening_breaks_a_model_the_error_says_to_keep(way, after):
    converted, _, weights = ways(after, "mixed_bfloat16")[way]
    with pytest.raises((ValueError, AssertionError), match="params=keep,compute=bfloat16"):
        converted(weights, X)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("after", [only_half, doubled])
@pytest.mark.parametrize("way", PLAIN_ARGUMENTS)
def test_where_widening_its_arguments_breaks_a_model_it_runs_as_unwrapped(way, after):
    converted, plain, weights = ways(after, "mixed_bfloat16")[way]
    with pytest.warns(UserWarning, match="half-precision inputs as they are"):
        assert_identical(converted(weights, X), plain(weights, X).astype(jnp.float32))


def test_other_errors_say_nothing_of_it():
    with pytest.raises(TypeError, match="contracting") as caught:
        mpjax.autocast(jnp.matmul, "mixed_bfloat16")(X, X[:3])
    assert "keep" not in "".join(getattr(caught.value, "__notes__", ()))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS[:4])
def test_audit_and_gradients_see_the_model_in_half(way):
    converted, plain, weights = ways(only_half, KEEP)[way]

    def loss(fn):
        return lambda weights: fn(weights, X).astype(jnp.float32).var()

    assert mpjax.audit(loss(converted), weights).half_share == 1
    grads = mpjax.grad(loss(converted), SCALING)(weights)
    expected = (nnx.grad if "NNX" in way else jax.grad)(loss(plain))(weights)
    assert leaf_dtypes(grads) == {"float32"}
    # Only the sums differ, which the unwrapped model does in half.
    assert relative_error(grads, expected) < jnp.finfo(BF16).eps


def test_nothing_is_cast_when_it_is_made_or_wrapped():
    assert_identical(
        mpjax.with_policy(Linen(doubled), KEEP).init(KEY, X), Linen(doubled).init(KEY, X)
    )
    model = NNX(doubled)
    assert mpjax.with_policy(model, KEEP).body.kernel is model.body.kernel


class Adapted(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(dense(0, 8, 8).astype(BF16))
        self.a, self.b = nnx.LoRAParam(dense(1, 8, 8)), nnx.LoRAParam(dense(2, 8, 8))

    def __call__(self, x):
        return x @ only_half(self.kernel[...]) + x @ self.a @ self.b


@pytest.mark.parametrize("wrapped", [True, False])
def test_fp32_adapters_on_a_half_base(wrapped):
    def gradients(model):
        wrt = nnx.DiffState(0, nnx.LoRAParam)
        return mpjax.grad(lambda m: jnp.sin(m(X)).sum(), SCALING, argnums=wrt)(model)

    model = mpjax.with_policy(Adapted(), KEEP) if wrapped else Adapted()
    assert (model.kernel.dtype, model.a.dtype) == (BF16, jnp.float32)
    expected = nnx.grad(lambda m: jnp.sin(m(X)).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert relative_error(gradients(model), expected(Adapted())) < 0.02
    assert (set(operand_dtypes(gradients, model)) == {"bf16"}) == wrapped


def test_rules_choose_what_is_widened():
    seen = []

    def note(x):
        seen.append(x.dtype.name)
        return x

    kept = mpjax.with_policy(NNX(note), "bf16", rules={"body": KEEP})
    widened = mpjax.with_policy(NNX(note), KEEP, rules={"body": "bf16"})
    kept.body(X), kept(X), widened(X)
    assert (kept.body(X).dtype, widened.body(X).dtype, widened.head(X).dtype) == (
        BF16,
        "float32",
        BF16,
    )
    assert seen == ["float32", "float32"]
    variables = Linen(note).init(KEY, X)
    model = mpjax.with_policy(LinenBlock(note), KEEP, rules={"Dense_0": "float32"})
    one = {"params": jax.tree.map(lambda x: x[0], variables["params"]["blocks"])}
    assert operand_dtypes(model.apply, one, X, None) == ["f32"]


def test_full_precision_widens_what_the_policy_keeps():
    class Layer(nnx.Linear):
        def __call__(self, x):
            return x.astype(self.kernel.dtype) @ self.kernel

    class Model(nnx.Module):
        def __init__(self):
            self.layer = Layer(8, 8, param_dtype=BF16, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return mpjax.full_precision(self.layer)(self.layer(x))

    class LinenLayer(nn.Module):
        @nn.compact
        def __call__(self, x):
            kernel = self.param("kernel", nn.initializers.normal(dtype=BF16), (8, 8))
            return x.astype(kernel.dtype) @ kernel

    class LinenModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            return mpjax.full_precision(layer := LinenLayer())(layer(x))

    assert operand_dtypes(lambda m: m(X), mpjax.with_policy(Model(), KEEP)) == ["bf16", "f32"]
    apply = mpjax.with_policy(LinenModel(), KEEP).apply
    assert operand_dtypes(apply, LinenModel().init(KEY, X), X) == ["bf16", "f32"]


@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
def test_batchnorm_is_fp32_and_hands_on_the_dtype_that_it_would(dtype):
    plain = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    nnx.update(plain, optax.tree.cast(nnx.state(plain), dtype))
    model = mpjax.with_policy(mpjax.with_policy(plain, KEEP), KEEP)
    assert leaf_dtypes(model) == {"float32"}
    assert model(X).dtype == plain(X).dtype == dtype

    plain = nn.BatchNorm(use_running_average=True, param_dtype=dtype)
    model = mpjax.with_policy(plain, KEEP)
    assert leaf_dtypes(model.init(KEY, X)) == {"float32"}
    for variables in (model.init(KEY, X), plain.init(KEY, X)):
        assert model.apply(variables, X).dtype == dtype
    cast = optax.tree.cast(plain.init(KEY, X), BF16)
    assert model.apply(cast, X).dtype == plain.apply(cast, X).dtype == BF16


def test_gradients_through_an_inner_jit():
    apply, plain, variables = ways(only_half, KEEP)["Linen"]
    for fn in (jax.jit(apply), plain):
        grads = mpjax.grad(lambda v, fn=fn: fn(v, X).astype(jnp.float32).var(), SCALING)(variables)
        expected = jax.grad(lambda v: plain(v, X).astype(jnp.float32).var())(variables)
        assert leaf_dtypes(grads) == {"float32"} and relative_error(grads, expected) < 0.02


def test_an_fp32_rule_inside_a_half_scan_gets_advice():
    model = Linen(lambda x: x)
    ruled = mpjax.with_policy(model, KEEP, rules={"*/Dense_0": "float32"})
    with pytest.raises(TypeError, match="Give the whole model 'mixed_bfloat16'"):
        ruled.apply(model.init(KEY, X), X)


def test_audit_cures_an_overflow_of_a_half_checkpoint():
    plain, x = nn.Sequential([nn.Dense(8), nn.Dense(8)]), X.astype(jnp.float16)
    variables = jax.tree.map(lambda a: (500 * a).astype(jnp.float16), plain.init(KEY, x))
    policy = "params=keep,compute=float16"
    rules = mpjax.audit(mpjax.with_policy(plain, policy).apply, variables, x).suggested_rules
    assert rules == {"layers_1": "float32"}
    assert jnp.isfinite(mpjax.with_policy(plain, policy, rules=rules).apply(variables, x)).all()


@pytest.mark.parametrize("stored", [BF16, jnp.float32])
@pytest.mark.parametrize("given", [BF16, jnp.float32])
def test_an_error_that_keeping_would_not_cure_does_not_say_to_keep(stored, given):
    layer, x = nn.Dense(4, param_dtype=stored), jnp.ones((2, 3), given)
    model = mpjax.with_policy(nn.Sequential([layer, lambda y: y + jnp.ones(5)]), "mixed_bfloat16")
    params = {"params": {"layers_0": layer.init(jax.random.key(0), x)["params"]}}
    with pytest.raises(ValueError, match="Incompatible shapes") as caught:
        model.apply(params, x)
    assert "keep" not in "".join(getattr(caught.value, "__notes__", ()))


@pytest.mark.parametrize("around", [jax.jit, jax.checkpoint, lambda fn: fn])
def test_under_mpjax_grad_a_hidden_model_sees_half_parameters_whose_sums_are_float32(around):
    seen, w, xs = set(), jnp.ones((8, 8), jnp.bfloat16), jnp.full((1000, 8), 1.5)

    @mpjax.autocast(policy="params=keep,compute=bfloat16")
    def model(w, x):
        seen.add(w.dtype)
        return (x @ w).sum()

    def loss(w):
        return jax.lax.map(lambda x: around(model)(w, x), xs).sum()

    gradient = mpjax.grad(loss, mpjax.with_loss_scaling(optax.sgd(0.1)).init(()))(w)
    assert seen == {jnp.dtype(jnp.bfloat16)}
    assert gradient.dtype == jnp.float32 and (abs(gradient - 1500) < 8).all()


def test_mpjax_grad_does_not_start_again_with_what_it_cannot_rewind():
    model = jax.jit(mpjax.autocast(lambda w, x: (x @ w).sum(), "params=keep,compute=bfloat16"))
    w, state = jnp.ones((8, 8), jnp.bfloat16), mpjax.with_loss_scaling(optax.sgd(0.1)).init(())
    batches, count = (jnp.full((1, 8), n) for n in (1.0, 2.0)), jax.new_ref(0)

    def counting(w):
        count[...] += 1
        return model(w, jnp.ones((2, 8)))

    with pytest.raises(TypeError, match=r"(?s)Move it outside.*rewind the iterator"):
        mpjax.grad(lambda w, data: model(w, next(data)), state)(w, batches)
    with pytest.raises(TypeError, match="rewind the Ref"):
        mpjax.grad(counting, state)(w)
    assert len(list(batches)) == count[...] == 1


def test_a_hidden_model_sees_half_parameters_under_a_loss_that_reads_values():
    seen, state = set(), mpjax.with_loss_scaling(optax.sgd(0.1)).init(())

    @jax.jit
    @mpjax.autocast(policy="params=keep,compute=bfloat16")
    def model(w):
        seen.add(w.dtype)
        return (jnp.ones((3, 8)) @ w).sum()

    step = mpjax.grad(lambda w: y if (y := model(w)) > 0 else -y, state)
    gradient = step(jnp.ones((8, 8), jnp.bfloat16))
    assert seen == {jnp.dtype(jnp.bfloat16)}
    assert gradient.dtype == jnp.float32 and (gradient == 3).all()
