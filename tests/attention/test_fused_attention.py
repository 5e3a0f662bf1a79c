"""`attention=fused`: what is recognised, what is declined, and that nothing else changes."""

import itertools
import os
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src import config
from jax.extend.core import jaxprs_in_params
from support.attention_forms import (
    BIAS,
    BOOLEAN,
    CAUSAL,
    DECLINED,
    FUSED,
    NONE,
    PADDING,
    attend,
    holes,
    random_mask,
    scanned,
    tri,
    where,
)
from support.engine import gradients, without
from support.helpers import assert_identical, make_mesh, normal, relative_error, saved_bytes

import mpjax

POLICY, PLAIN = "mixed_bfloat16,attention=fused", "mixed_bfloat16"
QKV = [normal(seed, 3, 10, 4, 16) for seed in range(3)]
EQUAL = [normal(seed, 8, 8, 8, 8) for seed in range(3)]
fused = mpjax.autocast(policy=POLICY)

pytestmark = pytest.mark.cpu_only("one kernel takes only some of these; see test_the_real_kernel")


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def kernel_calls(fn, *args):
    return [
        e for e in equations(jax.make_jaxpr(fn)(*args).jaxpr) if e.primitive.name == "attention"
    ]


def forms(fn, *args):
    def form(eqn):
        kernel = eqn.params["attention"]
        given = dict(zip(kernel.given, (x.aval for x in eqn.invars[3:]), strict=True))
        behind, ahead = kernel.window
        parts = ["causal"] * (ahead == 0) + ["window"] * (behind is not None or bool(ahead))
        parts += ["segments"] * ("key_ids" in given)
        if dense := given.get("dense"):
            is_padding = dense.shape[-4:-1] == (1, 1, 1)
            parts.append(BIAS if dense.dtype != bool else PADDING if is_padding else BOOLEAN)
        return " + ".join(parts) or NONE

    return list(map(form, kernel_calls(fn, *args)))


def cases(names, variants, also_quick):
    """Each name in the first variant, and in the others when it is asked for or exhaustive."""
    for name, (index, (label, variant)) in itertools.product(names, enumerate(variants.items())):
        marks = [pytest.mark.exhaustive] if index and not re.search(also_quick, name) else []
        yield pytest.param(name, variant, id=f"{name}-{label}", marks=marks)


SIZES = {"different": QKV, "equal": EQUAL}


@pytest.mark.parametrize(
    ("name", "args"), list(cases(FUSED, SIZES, "vmap|group|first|head|jax.nn"))
)
@pytest.mark.sampled(5)
def test_it_is_recognised_and_follows_float32(name, args):
    fn, form = FUSED[name]
    assert forms(fused(fn), *args) == [form]
    (grads, out), (expected_grads, expected) = gradients(fused(fn), *args), gradients(fn, *args)
    assert relative_error(out, expected) < 0.015
    assert max(map(relative_error, grads, expected_grads)) < 0.02


@pytest.mark.filterwarnings("ignore:.*could convert none")
@pytest.mark.parametrize("name", DECLINED)
@pytest.mark.sampled(5)
def test_a_declined_attention_runs_as_without_the_option(name):
    fn, reason = DECLINED[name]
    with pytest.warns(UserWarning, match=f"could fuse none of it, because .*{reason}"):
        actual = gradients(fused(fn), *QKV)
    assert_identical(actual, gradients(mpjax.autocast(fn, PLAIN), *QKV))
    report = mpjax.audit(fused(fn), *QKV)
    assert reason in report.attention[0].reason and reason in str(report)


def test_it_warns_if_there_is_no_attention():
    with pytest.warns(UserWarning, match="no attention to fuse"):
        fused(lambda x: jax.nn.softmax(x @ x.mT))(QKV[0])
    with warnings.catch_warnings(action="error"):
        fused(lambda *a: attend()(*a) + DECLINED["dropout"][0](*a))(*QKV)


@pytest.mark.parametrize("name", ["repeat", "tile", "jax.nn grouped", "grouped"])
def test_repeated_keys_reach_the_kernel_once(name):
    (call,) = kernel_calls(fused(FUSED[name][0]), *QKV)
    assert [x.aval.shape for x in call.invars[:2]] == [(3, 10, 2, 2, 16), (3, 10, 2, 16)]


def test_a_mask_made_outside_a_loop_is_causal_by_a_pass():
    with without("masks_in_calls"):
        assert forms(fused(FUSED["scan"][0]), *QKV) == [BOOLEAN]


def test_no_scores_are_saved():
    def saved(policy, length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        return saved_bytes(mpjax.autocast(FUSED["scan"][0], policy), x, x, x)

    assert saved(POLICY, 20480) == 10 * saved(POLICY, 2048) < saved(PLAIN, 2048)


def test_a_bias_beside_a_mask_is_not_saved_as_large_as_the_scores():
    def fn(q, k, v, bias, kept):
        return attend(lambda s: jnp.where(kept[:, None, None] > 0, s + bias, -1e9))(q, k, v)

    shapes = *[(8, 256, 2, 16)] * 3, (2, 256, 256), (8, 256)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    assert saved_bytes(fused(fn), *args) < 8 * 2 * 256**2 * 2


def test_a_variable_factor_of_few_scores_is_declined():
    def fn(q, k, v, factor):
        return attend(lambda s: s * factor)(q, k[:, :3], v[:, :3])

    with pytest.warns(UserWarning, match="few keys and a variable scale"):
        jax.eval_shape(fused(fn), *QKV, normal(0, 4, 1, 1))


@pytest.mark.parametrize("policy", [POLICY, "mixed_float16,attention=fused"])
@pytest.mark.parametrize("fill", [jnp.finfo(jnp.float32).min, -jnp.inf])
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.sampled(3)
def test_a_row_that_keeps_no_key_gives_what_the_model_gave(policy, fill, is_added):
    added = attend(lambda s: s + jnp.where(random_mask(s), 0, fill))
    fn = added if is_added else where(random_mask, fill)
    actual, expected = mpjax.autocast(fn, policy)(*QKV), fn(*QKV)
    np.testing.assert_allclose(actual[0, 0], expected[0, 0], atol=0.01)
    assert jnp.isnan(actual).sum() == jnp.isnan(expected).sum()
    grads = jax.grad(lambda *a: jnp.nansum(mpjax.autocast(fn, policy)(*a)), (0, 1, 2))(*QKV)
    assert all(jnp.isfinite(grad).all() for grad in grads)


def test_it_is_more_accurate_and_cannot_overflow_in_its_scores():
    q, k, v = (x.astype(jnp.bfloat16).astype(jnp.float32) for x in (4 * QKV[0], 4 * QKV[1], QKV[2]))
    errors = [
        relative_error(mpjax.autocast(attend(), p)(q, k, v), attend()(q, k, v))
        for p in (POLICY, PLAIN)
    ]
    assert errors[0] < errors[1] / 2
    args, half = (100 * q, 100 * k, v), "mixed_float16"
    assert jnp.isfinite(mpjax.autocast(attend(), f"{half},attention=fused")(*args)).all()
    assert mpjax.audit(mpjax.autocast(attend(), half), *args).overflows
    assert not mpjax.audit(mpjax.autocast(attend(), f"{half},attention=fused"), *args).overflows


@pytest.mark.parametrize("times_shape", [(64,), (2, 1, 1, 64)])
def test_a_slope_times_large_times_gets_an_accurate_gradient(times_shape):
    q, k, v, target = (normal(seed, 2, 64, 4, 16) for seed in range(4))
    times = 1e4 + 100 * jnp.exp(normal(4, *times_shape)).cumsum(-1)

    def fn(slopes, times):
        return attend(lambda s: jnp.where(tri(s), s + slopes * times, -1e30))(q, k, v)

    def gradient(fn):
        slopes = 2.0 ** -jnp.arange(6, 10).reshape(4, 1, 1)
        return jax.jit(jax.grad(lambda *a: ((fn(*a) - target) ** 2).mean()))(slopes, times)

    assert relative_error(gradient(fused(fn)), gradient(fn)) < 0.02


@pytest.mark.parametrize("name", ["window by distance", "jax.nn window", "tril"])
def test_with_no_rest_nothing_is_quadratic(name):
    x = jax.ShapeDtypeStruct((1, 4096, 2, 16), jnp.float32)
    jaxpr = jax.make_jaxpr(jax.grad(loss(fused(FUSED[name][0]))))(x, x, x).jaxpr
    assert max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars) < 4096**2


def test_a_bias_after_a_mask_has_a_gradient_in_rows_that_are_masked_whole():
    def fn(q, k, v, bias):
        return attend(lambda s: jnp.where(tri(s) & holes(s), s, -1e9) + bias)(q, k, v)

    assert_follows_float32(lambda fn: jax.grad(loss(fn), 3), fn, *QKV, normal(3, 4, 10, 10))


def test_an_integer_that_a_float_cannot_hold_is_not_made_again():
    def fn(*qkv):
        ends = jnp.where(jnp.tri(4, dtype=bool), 1, jnp.iinfo(jnp.int64).max)
        return attend()(*qkv), jax.checkpoint(lambda x: x - 1)(ends)

    with jax.enable_x64():
        np.testing.assert_array_equal(fused(fn)(*QKV)[1], fn(*QKV)[1])


def test_a_mask_made_outside_two_calls_is_split_on_an_explicit_mesh():
    def fn(q, k, v, is_token):
        mask = jnp.where(jnp.tri(8, dtype=bool) & is_token[:, None, None], 0, -1e9)
        return scanned(lambda q, mask: attend(lambda s: s + mask)(q, k, v), q, mask)

    with jax.set_mesh(make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        args = jax.device_put((*EQUAL, EQUAL[0][..., 0, 0] > 0), jax.P("data"))
        assert forms(fused(fn), *args) == ["causal + key padding"]


def biased(q, k, v, bias):
    return attend(lambda s: jnp.where(tri(s), s + bias, -1e9))(q, k, v)


def loss(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


def on_all(fn):
    return jax.grad(loss(fn), (0, 1, 2, 3))


def transposed(fn):
    def run(*args):
        out, pullback = jax.vjp(fn, *args)
        return jax.linear_transpose(pullback, out)(args)

    return run


def stacked(x, axis):
    return jnp.stack([x, x[::-1]], axis)


TRANSFORMS = {
    "grad": on_all,
    "of the bias alone": lambda f: jax.grad(loss(f), 3),
    "of the values alone": lambda f: jax.grad(loss(f), 2),
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "linearize": lambda f: lambda *a: jax.linearize(f, *a)[1](*a),
    "forward over reverse": lambda f: lambda *a: jax.jvp(on_all(f), a, a),
    "reverse over reverse": lambda f: on_all(jax.grad(loss(f))),
    "reverse over forward": lambda f: on_all(lambda *a: jax.jvp(f, a, a)[1]),
    "transposed pullback": transposed,
    "vmap": lambda f: lambda q, *a: jax.vmap(f, (2, None, None, None))(stacked(q, 2), *a),
    "vmap of the bias": lambda f: (
        lambda *a: jax.vmap(f, (None, None, None, 1))(*a[:3], stacked(a[3], 1))
    ),
    "per example": lambda f: (
        lambda q, *a: jax.vmap(on_all(f), (0, None, None, None))(stacked(q, 0), *a)
    ),
    "grad of vmap": lambda f: on_all(
        lambda q, *a: jax.vmap(f, (0, None, None, None))(stacked(q, 0), *a)
    ),
    "jacfwd": lambda f: (
        lambda *a: jax.jacfwd(lambda t: f(t[0] * a[0], *a[1:3], t[1] * a[3]))(jnp.ones(2))
    ),
    "checkpoint": lambda f: on_all(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)),
}


BIASES = {"for each head": (1, 4, 10, 10), "for each example": (3, 1, 1, 10)}


@pytest.mark.parametrize(("name", "bias_shape"), list(cases(TRANSFORMS, BIASES, "grad|example")))
@pytest.mark.sampled(5)
def test_transformations(name, bias_shape):
    args = *(x / 2 for x in QKV), normal(3, *bias_shape)
    actual, expected = (jax.jit(TRANSFORMS[name](fn))(*args) for fn in (fused(biased), biased))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 0.03


LEFT_PADDING = FUSED["left padding"][0]


def assert_follows_float32(transform, fn, *args):
    actual, expected = (jax.jit(transform(each))(*args) for each in (fused(fn), fn))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 0.03


def test_second_derivatives_where_an_added_mask_covers_whole_rows():
    def hessian_times_vector(fn):
        return lambda *a: jax.jvp(jax.grad(loss(fn), (0, 1, 2)), a, jax.tree.map(jnp.cos, a))[1]

    assert_follows_float32(hessian_times_vector, LEFT_PADDING, *(x / 2 for x in QKV))


def test_grad_of_vmap_with_an_added_mask_for_each_example():
    def padded(q, k, v, is_token):
        return attend(lambda s: s + jnp.where(is_token, 0, -1e9))(q, k, v)

    def transform(fn):
        is_token = jnp.arange(10) < jnp.array([[6], [0]])
        mapped = jax.vmap(fn, (0, None, None, 0))
        return jax.grad(loss(lambda *a: mapped(*a, is_token)), (0, 1, 2))

    assert_follows_float32(transform, padded, stacked(QKV[0], 0), *QKV[1:])


def test_a_derivative_rule_may_attend_to_the_tangent_of_the_values():
    frozen = jax.custom_jvp(attend())
    frozen.defjvp(lambda p, t: (attend()(*p), attend()(*p[:2], t[2])))
    assert_follows_float32(lambda fn: jax.grad(loss(fn), 2), frozen, *QKV)


def test_rows_that_are_masked_whole_need_no_custom_rule():
    names = {e.primitive.name for e in equations(jax.make_jaxpr(fused(LEFT_PADDING))(*QKV).jaxpr)}
    assert "attention" in names and not names & {"custom_jvp_call", "custom_vjp_call"}


@pytest.mark.parametrize("is_remat3", [False, True])
@pytest.mark.sampled(2)
def test_a_while_loop_in_a_checkpoint(is_remat3):
    def fn(q, k, v, bias, kept):
        layer = attend(lambda s: jnp.where(kept, s + jax.lax.stop_gradient(bias), -1e9))
        *fixed, first = jax.lax.stop_gradient((k, v, q))
        step = lambda carry: (carry[0] + 1, layer(carry[1], *fixed))  # noqa: E731
        return q * jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, first))[1]

    args = *QKV, normal(3, 4, 10, 10), normal(4, 3, 1, 1, 10) > -1
    with config.remat3(is_remat3), warnings.catch_warnings(action="error"):
        assert_follows_float32(lambda fn: jax.grad(loss(fn)), jax.checkpoint(fn), *args)


def test_eager_calls_and_gradients():
    fn = FUSED["tril"][0]
    assert relative_error(jax.grad(loss(fused(fn)))(*QKV), jax.grad(loss(fn))(*QKV)) < 0.02
    with jax.disable_jit():
        assert relative_error(fused(fn)(*QKV), fn(*QKV)) < 0.01


@pytest.mark.parametrize("policy", [POLICY, "params=keep,compute=bfloat16,attention=fused"])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.sampled(3)
def test_stock_modules(policy, dtype):
    x = normal(0, 2, 10, 32)
    linen = nn.MultiHeadAttention(2, dtype=dtype)
    variables = linen.init(jax.random.key(0), x)
    model = nnx.MultiHeadAttention(2, 32, decode=False, dtype=dtype, rngs=nnx.Rngs(0))
    pairs = [
        (mpjax.with_policy(linen, policy).apply, linen.apply, [variables]),
        (mpjax.with_policy(model, policy), model, []),
    ]
    for converted, plain, weights in pairs:

        def causal(fn, weights=weights):
            return lambda x: fn(
                *weights, x, mask=nn.make_causal_mask(x[..., 0], dtype=dtype or float)
            )

        assert forms(causal(converted), x) == [BOOLEAN]  # it was made outside the policy
        assert forms(mpjax.autocast(causal(converted), PLAIN), x) == [CAUSAL]
        assert relative_error(causal(converted)(x), causal(plain)(x)) < 0.02


@pytest.mark.slow
def test_rules_and_for_inference():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            mask = nn.make_causal_mask(x[..., 0])
            return nn.MultiHeadAttention(2, name="b")(
                nn.MultiHeadAttention(2, name="a")(x), mask=mask
            )

    x = normal(0, 2, 10, 32)
    variables = Model().init(jax.random.key(0), x)
    model = mpjax.with_policy(Model(), PLAIN, rules={"b": POLICY})
    assert forms(model.apply, variables, x) == [CAUSAL]
    assert [tuple(row) for row in mpjax.audit(model.apply, variables, x).attention] == [("b", None)]
    frozen = mpjax.for_inference(Model().apply, variables, x, policy=POLICY)
    assert forms(frozen, x) == [NONE, CAUSAL]
    assert relative_error(frozen(x), Model().apply(variables, x)) < 0.02


def generated(seed):
    """Attention with its axes in any order, and a few steps before its softmax."""
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bhgqk", [4] * 5 if seed % 2 else rng.choice([1, 2, 3, 6], 5), strict=True))
    sizes |= {"d": 8, "e": 8, "q": max(sizes["q"], 2)}
    sizes["k"] = sizes["q"] if rng.random() < 0.7 else 5

    def order(letters, optional=""):
        kept = [*letters, *(letter for letter in optional if rng.random() < 0.7)]
        return "".join(rng.permutation(kept))

    q, k, v, s, out = (
        order("bhgqd"),
        order("hkd", "b"),
        order("ke", "bh"),
        order("bhgqk"),
        order("bhgqe"),
    )

    def drawn(letters, draw):
        return draw(size=[sizes[letter] if letter in letters else 1 for letter in s]).astype(
            "float32"
        )

    def position(letter):
        return jnp.arange(sizes[letter]).reshape([-1 if each == letter else 1 for each in s])

    bias, kept = drawn(order("k", "bhgq"), rng.normal), drawn(order("k", "bhgq"), rng.uniform) < 0.7
    row, shift = rng.choice([*"qqqhgb"]), rng.choice([0, 0, 0, 1])
    choices = [
        lambda x: x / 3,
        lambda x: bias + x,
        lambda x: jnp.where(kept, x, -1e9),
        lambda x: jnp.where(position(row) + shift < position("k"), -1e9, x),
    ]
    steps = [choices[n] for n in rng.permutation(4)[: rng.integers(4)]]

    def attention(query, key, value):
        scores = jnp.einsum(f"{q},{k}->{s}", query, key) / 2
        for step in steps:
            scores = step(scores)
        return jnp.einsum(f"{s},{v}->{out}", jax.nn.softmax(scores, s.index("k")), value)

    return attention, [normal(n, *map(sizes.get, x)) for n, x in enumerate((q, k, v))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTENTION_SEEDS", "16"))))
@pytest.mark.sampled(5)
def test_generated_attention(seed):
    fn, args = generated(seed)
    assert len(kernel_calls(fused(fn), *args)) == 1
    assert relative_error(gradients(fused(fn), *args), gradients(fn, *args)) < 0.02
