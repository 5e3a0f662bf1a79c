"""JAX's transformations, inside and outside `autocast`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import checkify, io_callback
from support.generated.ingredients import with_custom_jvp, with_custom_vjp
from support.helpers import (
    dtypes_used,
    lowered_matmuls,
    make_mesh,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

half = mpjax.autocast(policy="mixed_float16")
W, X = normal(0, 8, 8, std=0.3), normal(1, 4, 8)
P = jax.P


def model(w, x):
    """Uses every storage device: a shared ReLU, a GELU with bias, and attention."""
    x = jax.nn.relu(x @ w + w[0])
    x = jax.nn.gelu(jax.nn.relu(x @ w + x) @ w + w[1])
    return jax.nn.softmax(x @ x.T) @ x


def summed(fn):
    return lambda w, x: jnp.sum(jnp.arctan(fn(w, x) + 1))


def sharded(f, **kwargs):
    mesh = make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), **kwargs)


def through_a_ref(f):
    def g(w, x):
        ref = jax.new_ref(x)
        ref[...] = f(w, ref[...])
        return ref[...]

    return g


DIFFERENTIABLE = {
    "jit": jax.jit,
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])),
    "vmap-weights": lambda f: lambda w, x: jax.vmap(f, (2, None))(jnp.stack([w, w.T], 2), x),
    "scan": lambda f: lambda w, x: lax.scan(lambda c, _: (f(w, c), None), x, length=2)[0],
    "cond": lambda f: lambda w, x: lax.cond(x[0, 0] > 0, f, lambda w, x: -f(w, x), w, x),
    "remat": jax.checkpoint,
    "remat-dots": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": sharded,
    "shard_map-unchecked": functools.partial(sharded, check_vma=False),
    "ref": through_a_ref,
    "grad": lambda f: jax.grad(lambda w, x: summed(f)(w, x) / x.size),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x))[1],
}
FORWARD_ONLY = {
    "hessian": lambda f: jax.hessian(summed(f), 1),
    "per-example": lambda f: (
        lambda w, x: jax.vmap(jax.grad(summed(f)), (None, 0))(w, x.reshape(2, 2, 8))
    ),
    "while": lambda f: (
        lambda w, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(w, c[1])), (0, x))[1]
    ),
    "checkify": lambda f: lambda w, x: checkify.checkify(f, checkify.float_checks)(w, x)[1],
}


@pytest.mark.parametrize("policy_is", ["outside", "inside"])
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *FORWARD_ONLY])
@pytest.mark.sampled(3)
def test_transformation(name, policy_is):
    transform = {**DIFFERENTIABLE, **FORWARD_ONLY}[name]
    converted = half(transform(model)) if policy_is == "outside" else transform(half(model))
    expected = transform(model)
    if name in DIFFERENTIABLE:
        converted, expected = (jax.value_and_grad(summed(f), (0, 1)) for f in (converted, expected))
    with jax.enable_checks(name != "checkify"):  # on JAX 0.10, checkify itself fails them
        assert dtypes_used(converted, W, X) == {"f16"}
    assert relative_error(jax.jit(converted)(W, X), jax.jit(expected)(W, X)) < 1e-2


@pytest.mark.parametrize("name", ["remat", "custom_jvp", "custom_vjp"])
def test_jaxs_opt_in_forms(name):
    flag = f"jax_{name}3"
    if not hasattr(jax.config, flag):
        pytest.skip(f"this JAX has no {flag}")
    jax.config.update(flag, True)
    try:
        step = jax.grad(half(lambda w, x: summed(DIFFERENTIABLE[name](model))(w, x)))
        assert dtypes_used(step, W, X) == {"f16"}
    finally:
        jax.config.update(flag, False)


def test_custom_rules_are_kept_and_honour_inner_policies():
    @jax.custom_vjp
    def project(w, x):
        return x @ w

    def backward(saved, g):
        w, x = saved
        return 3 * mpjax.full_precision(jnp.matmul)(x.T, g), g @ w.T

    project.defvjp(lambda w, x: (x @ w, (w, x)), backward)
    step = jax.grad(summed(half(project)), (0, 1))
    assert sorted(operand_dtypes(step, W, X)) == ["f16", "f16", "f32"]
    assert relative_error(step(W, X), jax.grad(summed(project), (0, 1))(W, X)) < 3e-3


def test_an_island_differentiated_inside_a_policy_stays_float32():
    step = half(jax.grad(summed(mpjax.full_precision(model))))
    assert dtypes_used(step, W, X) == {"f32"}


@pytest.mark.parametrize("policy_is", ["outside", "inside"])
@pytest.mark.parametrize(
    "saving",
    [
        None,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names("hidden"),
    ],
)
def test_checkpoint_policies_keep_their_meaning(saving, policy_is, capsys):
    def block(w, x):
        return jnp.sum(jnp.sin(checkpoint_name(jnp.tanh(x @ w), "hidden") @ w[:, :5]))

    def saved_shapes(fn):
        print_saved_residuals(fn, W, X)
        return sorted(
            line.split()[0].partition("[")[2] for line in capsys.readouterr().out.splitlines()
        )

    remat = functools.partial(jax.checkpoint, policy=saving)
    converted = half(remat(block)) if policy_is == "outside" else remat(half(block))
    assert saved_shapes(converted) == saved_shapes(remat(block))
    counts = [len(lowered_matmuls(jax.grad(f), W, X)) for f in (converted, remat(block))]
    assert counts[0] == counts[1]


def test_only_half_activations_are_saved_for_the_backward_pass():
    def mlp(w, x):
        x = jax.nn.gelu(x @ w + w[0]) @ w
        gated = jax.nn.silu(x @ w) * (x @ w.T)
        return jax.nn.softmax(gated @ gated.T) @ gated

    x = normal(0, 32, 8)
    scanned = lambda w, x: lax.scan(lambda x, _: (mlp(w, x), None), x, length=2)[0]  # noqa: E731
    for fn in (mlp, scanned):
        saved = jax.tree.leaves(
            jax.eval_shape(lambda w, x, fn=fn: jax.vjp(half(fn), w, x)[1], W, x)
        )
        assert {leaf.dtype.name for leaf in saved if leaf.size >= x.size} == {"float16"}


def test_explicit_sharding():
    mesh = make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))

    def fn(w, x):
        hidden = jax.nn.relu(jax.nn.gelu(x @ w + w[0]) @ w)
        return jax.nn.softmax(hidden @ w) @ w

    expected = jax.grad(summed(fn))(W, X)
    with jax.set_mesh(mesh):
        w, x = jax.device_put((W, X), (P(), P("data")))
        assert jax.typeof(half(fn)(w, x)).sharding.spec == P("data", None)
        assert relative_error(jax.jit(jax.grad(summed(half(fn))))(w, x), expected) < 1e-2


def test_eval_shape():
    assert jax.eval_shape(half(model), W, X) == jax.eval_shape(model, W, X)


def test_export_with_symbolic_shapes():
    step = jax.jit(jax.grad(summed(half(model))))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), jnp.float32)
    restored = jax.export.deserialize(jax.export.export(step)(W, shape).serialize())
    assert "xf16>" in restored.mlir_module()
    for x in (X, X[:3]):
        assert relative_error(restored.call(W, x), step(W, x)) < 2e-3


def test_effects_happen_once_and_in_order(capsys):
    seen = []

    @half
    def fn(w, x):
        jax.debug.print("first", ordered=True)
        y = jnp.tanh(x @ w)
        io_callback(lambda v: seen.append(v.dtype), None, lax.stop_gradient(y), ordered=True)
        jax.debug.print("second", ordered=True)
        return jnp.sum(y * jax.pure_callback(np.cos, x, lax.stop_gradient(x)))

    jax.jit(jax.grad(fn))(W, X)
    jax.effects_barrier()
    assert seen == [np.float32]
    assert capsys.readouterr().out.split() == ["first", "second"]


def test_refs_as_arguments():
    @half
    def accumulate(total, w, x):
        total[...] += x @ w

    total = jax.new_ref(jnp.ones_like(X))
    accumulate(total, W, X)
    jax.jit(accumulate)(total, W, X)
    assert 0 < relative_error(total[...], 1 + 2 * X @ W) < 1e-3


def test_x64_mode():
    def fn(w, x):
        return (x @ w).astype(jnp.float64) @ w.astype(jnp.float64)

    with jax.enable_x64(True):
        assert operand_dtypes(half(fn), W, X) == ["f16", "f64"]
        assert jax.grad(summed(half(model)))(W, X).dtype == jnp.float32
        assert operand_dtypes(mpjax.autocast(jnp.matmul, "f64"), X, W) == ["f64"]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        mpjax.autocast(jnp.matmul, "f64")(X, W)


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        grads = jax.grad(summed(half(model)))(W, X.astype(jnp.float16))
    assert relative_error(grads, jax.grad(summed(model))(W, X)) < 1e-2


def test_linear_transpose():
    (actual,) = jax.linear_transpose(half(lambda x: 2 * (x @ W)), X)(X)
    assert relative_error(actual, 2 * X @ W.T) < 1e-3


@pytest.mark.parametrize("name", ["jit", "vmap", "scan", "remat", "shard_map", "grad"])
@pytest.mark.sampled(3)
def test_a_convolutional_stream_in_bfloat16(name):
    def conv(x, w):
        return lax.conv(x, w.reshape(4, 4, 2, 2), (1, 1), "SAME")

    def blocks(w, x):
        stream = conv(x.reshape(-1, 4, 2, 1), w)
        for _ in range(2):
            hidden = jax.nn.silu(conv(jnp.tanh(stream), w) + w[0, :4, None, None])
            stream += conv(hidden * jax.nn.sigmoid(hidden.mean((2, 3), keepdims=True)), w)
        return conv(stream, w).reshape(x.shape)

    converted, expected = (
        jax.value_and_grad(summed(DIFFERENTIABLE[name](fn)), (0, 1))
        for fn in (mpjax.autocast(blocks, "mixed_bfloat16"), blocks)
    )
    with jax.enable_checks(True):
        assert dtypes_used(converted, W, X) == {"bf16"}
    assert relative_error(jax.jit(converted)(W, X), jax.jit(expected)(W, X)) < 5e-2
