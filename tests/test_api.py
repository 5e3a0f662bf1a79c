"""What `autocast` converts, and what it leaves alone."""

import dataclasses
import functools
import pickle
import traceback

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas
from support.helpers import (
    counting_compilations,
    dtypes_used,
    lowered_matmuls,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

half = mpjax.autocast(policy="mixed_float16")
W, X = normal(0, 8, 8, std=0.3), normal(1, 4, 8)


def gradient(fn):
    return jax.grad(lambda *args: jnp.sum(fn(*args) ** 2), argnums=(0, 1))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x @ w,
        lambda w, x: jnp.einsum("ab,cb,cd->ad", x, w, w),
        lambda w, x: lax.conv(x[None, None], w[None, None, :3, :3], (1, 1), "SAME"),
        lambda w, x: jnp.convolve(x[0], w[0]),
        lambda w, x: jnp.cov(x + w[0]),
        lambda w, x: lax.ragged_dot(x, w.reshape(2, 8, 4), jnp.array([1, 3])),
        lambda w, x: jnp.matmul(x, w, precision="high"),
        lambda w, x: lax.dot(x.astype(jnp.float16), w),
    ],
    ids=["matmul", "einsum", "conv", "convolve", "cov", "ragged", "high", "one-half-operand"],
)
def test_matmuls_run_in_half_both_ways(fn):
    assert dtypes_used(gradient(half(fn)), W, X) == {"f16"}
    assert 0 < relative_error(gradient(half(fn))(W, X), gradient(fn)(W, X)) < 3e-3


def pallas_matmul(w, x):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, w)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.matmul(x, w, precision="highest"),
        lambda w, x: jnp.matmul(x, w, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        lambda w, x: x[:, :1] @ w[:1],
        lambda w, x: ((x + 1j) @ (w + 1j)).real,
        lambda w, x: ((9 * x).astype(int) @ (9 * w).astype(int)).astype(float),
        lambda w, x: jnp.linalg.solve(w + jnp.eye(8), x.T),
        lambda w, x: jax.scipy.sparse.linalg.cg(lambda v: w @ (w.T @ v) + v, x[0])[0],
        pallas_matmul,
    ],
    ids=["highest", "algorithm", "outer", "complex", "integer", "solve", "cg", "pallas"],
)
@pytest.mark.filterwarnings("ignore:mpjax found")
def test_left_alone(fn):
    if "cg" in fn.__code__.co_names:  # its first residual is computed outside the solver
        assert relative_error(half(fn)(W, X), fn(W, X)) < 1e-6
    else:
        np.testing.assert_array_equal(half(fn)(W, X), fn(W, X))


def test_warns_when_nothing_can_be_converted():
    with jax.default_matmul_precision("highest"), pytest.warns(match="HIGHEST") as caught:
        half(jnp.matmul)(X, W)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_jaxs_leak_checker_finds_the_users_leaks_only():
    layer, leaked = mpjax.with_policy(nn.BatchNorm(False), "mixed_float16"), []
    variables = layer.init(jax.random.key(0), X)
    with jax.checking_leaks():
        jax.jit(functools.partial(layer.apply, mutable=True))(variables, X)
        jax.jit(gradient(half(lambda w, x: jax.nn.relu(x @ w))))(W, X)
        with pytest.raises(Exception, match="Leaked trace"):
            half(jax.jit(lambda x: leaked.append(x)))(X)


def test_casts_that_the_author_wrote_are_kept():
    def fn(w, x):
        return jnp.tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))

    assert operand_dtypes(half(fn), W, X) == ["bf16"]
    np.testing.assert_array_equal(half(fn)(W, X), fn(W, X).astype(jnp.float32))


def test_innermost_policy_wins():
    def fn(w, x):
        x = mpjax.autocast(jnp.matmul, "mixed_bfloat16")(x @ w, w)
        return mpjax.full_precision(lambda x: half(jnp.matmul)(x @ w, w))(x)

    assert operand_dtypes(half(fn), W, X) == ["f16", "bf16", "f32", "f16"]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_only_weight_gradients_ask_for_float32_results(platform):
    def loss(w, x):
        return jnp.sum(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]))

    step = jax.grad(mpjax.autocast(loss, "mixed_bfloat16"))
    weights, x = [W, normal(2, 8, 32)], normal(3, 32, 8)  # a large result, which is rounded
    results = [m.result for m in lowered_matmuls(step, weights, x, platform=platform)]
    assert sorted(results) == ["bf16"] * 3 + ["f32"] * 2


def test_gpu_convolutions_never_ask_for_float32_results():
    step = gradient(half(lambda w, x: lax.conv(x, w, (1, 1), "SAME")))
    found = lowered_matmuls(step, W.reshape(4, 4, 2, 2), X.reshape(1, 4, 4, 2), platform="cuda")
    assert [m.result for m in found] == ["f16"] * 3


def test_arguments_and_results():
    @mpjax.autocast(policy="c=f16,o=bf16")
    def fn(x, name, *, w, repeat):
        """Documented."""
        assert x.dtype == jnp.float32
        for _ in range(repeat):
            x = x @ w
        return {"z": x, "count": jnp.arange(2), "name": name}

    out = fn(X.astype(jnp.float16), "text", w=np.asarray(W), repeat=2)
    assert list(out) == ["z", "count", "name"]
    assert (out["z"].dtype, out["count"].dtype, out["name"]) == (jnp.bfloat16, jnp.int32, "text")
    assert fn.__doc__ == "Documented."


def test_numpy_arguments_are_converted_too():
    w, x = np.asarray(W), np.asarray(X)
    assert operand_dtypes(lambda: half(lambda w, x: x @ w)(w, x)) == ["f16"]


def test_inputs_are_not_narrowed():
    times = jnp.array([1000.123, 1e6])
    np.testing.assert_array_equal(half(lambda t: jnp.sin(t))(times), jnp.sin(times))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: half(lambda m, x: m(x))(m, X),
        lambda m: half(m)(X),
        lambda m: half(m.__call__)(X),
        lambda m: half(functools.partial(lambda m, x: m(x), m))(X),
        lambda m: nnx.jit(half(lambda m, x: m(x)))(m, X),
    ],
)
def test_updates_to_nnx_arguments_propagate(call):
    layer = nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0))
    call(layer)
    np.testing.assert_allclose(layer.mean[...], X.mean(0), rtol=1e-6)


def test_linen_modules_may_be_built_and_closed_over_inside():
    class Model(nn.Module):
        wrap: object

        @nn.compact
        def __call__(self, x):
            sibling = nn.Dense(8)
            inner = self.wrap(lambda x: nn.BatchNorm(False)(nn.Dense(8)(sibling(x))))
            return sibling(inner(x))

    model, plain = Model(half), Model(lambda fn: fn)
    variables = model.init(jax.random.key(0), X)
    assert relative_error(variables, plain.init(jax.random.key(0), X)) == 0
    apply = functools.partial(model.apply, mutable="batch_stats")
    assert operand_dtypes(apply, variables, X) == ["f16", "f16", "f32"]
    expected = plain.apply(variables, X, mutable="batch_stats")
    assert relative_error(apply(variables, X)[1], expected[1]) < 1e-3


def test_as_a_decorator_of_a_compact_method():
    class Model(nn.Module):
        @half
        @nn.compact
        def __call__(self, x):
            return x @ self.param("kernel", nn.initializers.normal(), (8, 8))

    assert operand_dtypes(Model().apply, Model().init(jax.random.key(0), X), X) == ["f16"]


def test_an_error_points_to_the_users_line():
    def broken(w, x):
        return w @ x  # the faulty line

    with pytest.raises(TypeError, match="contracting dimensions") as caught:
        half(broken)(W, X)
    assert any("the faulty line" in frame.line for frame in traceback.extract_tb(caught.tb))


def test_reading_a_value_is_explained():
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        half(lambda x: x if x.sum() > 0 else -x)(X)
    assert "as jax.jit does" in "".join(caught.value.__notes__)


def test_a_repeated_eager_call_compiles_nothing():
    def fn(w, x):
        x = lax.scan(lambda x, _: (jax.nn.gelu(x @ w), None), x, length=2)[0]
        return jnp.sum(jax.nn.softmax(jax.nn.relu(x @ w)) @ w)

    half(fn)(W, X)
    with counting_compilations() as repeated:
        half(fn)(W, X)
    assert not repeated
    fn(W, X)
    with counting_compilations() as unconverted:
        fn(W, X)
    assert unconverted  # the control: JAX by itself compiles the loop at every call


def test_a_repeated_eager_gradient_compiles_nothing():
    step = jax.grad(half(lambda w, x: jnp.sum(jax.nn.softmax(jax.nn.silu(x @ w)) @ w)))
    step(W, X)
    with counting_compilations() as repeated:
        step(W, X)
    assert not repeated
    with counting_compilations() as jitted:
        jax.jit(step)(W, X)
    assert jitted  # the control: a new function has to be compiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Convolving:
    kernel: jax.Array

    def twice(self, x):
        return self(self(x))

    def __call__(self, x):
        return jax.lax.conv(x, self.kernel, (1,), "SAME")


WRAPPERS = pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(mpjax.full_precision, "f32"), (mpjax.autocast(policy="mixed_float16"), "f16")],
)


@WRAPPERS
def test_a_callable_pytree_keeps_its_leaves_paths_and_attributes(wrap, dtype):
    plain, x = Convolving(normal(0, 8, 8, 3).astype(jnp.bfloat16)), normal(1, 2, 8, 5)
    layer = pickle.loads(pickle.dumps(jax.tree.map(jnp.copy, wrap(plain))))
    assert jax.tree.leaves_with_path(layer)[0][0] == jax.tree.leaves_with_path(plain)[0][0]
    assert isinstance(layer, Convolving) and layer.kernel.dtype == jnp.bfloat16
    assert operand_dtypes(lambda layer: layer.twice(x), layer) == [dtype] * 2
    gradient = jax.grad(lambda layer: jnp.mean(layer(x) ** 2))
    assert relative_error(gradient(layer), gradient(Convolving(jnp.float32(plain.kernel)))) < 1e-2


@WRAPPERS
def test_a_wrapped_nnx_layer_stays_in_its_model(wrap, dtype):
    class Model(nnx.Module):
        def __init__(self, wrap, rngs):
            self.layer = wrap(
                nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
            )

    @nnx.jit
    def step(model):
        return nnx.grad(lambda model: jnp.mean(model.layer(normal(0, 16, 8)) ** 3))(model)

    model, plain = Model(wrap, nnx.Rngs(0)), Model(lambda layer: layer, nnx.Rngs(0))
    assert relative_error(step(model), step(plain)) < 1e-2
    assert relative_error(*(nnx.state(each, nnx.BatchStat) for each in (model, plain))) < 1e-4
    model.eval()
    assert model.layer.layers[1].use_running_average


def test_a_callable_pytree_may_read_its_numpy_leaves():
    scaled = jax.tree_util.Partial(lambda table, x: float(np.max(table)) * x @ x, np.ones(3))
    assert operand_dtypes(mpjax.autocast(scaled, "mixed_float16"), normal(0, 8, 8)) == ["f16"]
