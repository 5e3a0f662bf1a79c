import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.helpers import leaf_dtypes, normal, relative_error

import mpjax

STATE = {
    "scale": 1 + normal(0, 4, std=0.1),
    "bias": normal(1, 4),
    "mean": normal(2, 4, std=50),
    "var": jnp.full(4, 160_000.0),
}
WEIGHTS = normal(3, 64, 4).astype(jnp.float16).astype(jnp.float32)


class LinenSubclass(nn.BatchNorm):
    pass


class NNXSubclass(nnx.BatchNorm):
    pass


def linen(policy, train, **options):
    if options:
        options["force_float32_reductions"] = False
    model = mpjax.with_policy(
        nn.Sequential([LinenSubclass(not train, momentum=0.9, **options)]), policy
    )
    assert leaf_dtypes(model.init(jax.random.key(0), jnp.ones((2, 4), jnp.float16))) == {"float32"}

    def run(state, x):
        variables = {
            "params": {"layers_0": {name: state[name] for name in ("scale", "bias")}},
            "batch_stats": {"layers_0": {name: state[name] for name in ("mean", "var")}},
        }
        out, new = model.apply(variables, x, mutable="batch_stats")
        return out, new["batch_stats"]["layers_0"]

    return run


def nnx_(policy, train, **options):
    layer = NNXSubclass(4, use_running_average=not train, momentum=0.9, rngs=nnx.Rngs(0), **options)
    model = mpjax.with_policy(nnx.Sequential(layer), policy)
    assert leaf_dtypes(model) == {"float32"}

    def run(state, x):
        copy = nnx.clone(model)
        nnx.update(copy.layers[0], state)
        return copy(x), {name: getattr(copy.layers[0], name)[...] for name in ("mean", "var")}

    return run


def reference(x, train):
    x, g = np.asarray(x, np.float64), np.asarray(WEIGHTS, np.float64)
    s = {name: np.asarray(value, np.float64) for name, value in STATE.items()}
    mean, var = (x.mean(0), x.var(0)) if train else (s["mean"], s["var"])
    unit = (x - mean) / np.sqrt(var + 1e-5)
    through = g - g.mean(0) - unit * (g * unit).mean(0) if train else g
    statistics = {"mean": 0.9 * s["mean"] + 0.1 * mean, "var": 0.9 * s["var"] + 0.1 * var}
    gradients = (g * unit).sum(0), g.sum(0), through * s["scale"] / np.sqrt(var + 1e-5)
    return unit * s["scale"] + s["bias"], statistics, gradients


@pytest.mark.parametrize("build", [linen, nnx_])
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("half_layer", [False, True])
def test_agrees_with_float64(build, train, half_layer):
    options = {"dtype": jnp.float16, "param_dtype": jnp.float16} if half_layer else {}
    run = build("p=f16,o=f32", train, **options)
    x = normal(4, 64, 4, std=400).astype(jnp.float16)

    def loss(state, x):
        out, statistics = run(state, x)
        return jnp.sum(out * WEIGHTS), (out, statistics)

    (grads, x_grad), (out, statistics) = jax.grad(loss, (0, 1), has_aux=True)(STATE, x)
    expected_out, expected_statistics, (scale, bias, inputs) = reference(x, train)
    assert leaf_dtypes((grads, statistics)) == {"float32"}
    assert relative_error(out, expected_out) < (2**-11 if half_layer else 1e-6)
    assert (out == out.astype(jnp.float16)).all() == half_layer
    assert relative_error(statistics, expected_statistics) < 1e-6
    assert relative_error((grads["scale"], grads["bias"]), (scale, bias)) < 1e-6
    assert relative_error(x_grad, inputs) < 2**-11


@pytest.mark.parametrize("build", [linen, nnx_])
@pytest.mark.parametrize("policy", ["mixed_float16", "float32"])
def test_each_statistic_keeps_its_last_finite_value(build, policy):
    x = normal(4, 64, 4).at[0, 0].set(jnp.inf).at[0, 1].set(jnp.nan).at[0, 2].set(1e30)
    _, statistics = jax.jit(build(policy, True))(STATE, x)
    assert (statistics["mean"] == STATE["mean"]).tolist() == [True, True, False, False]
    assert (statistics["var"] == STATE["var"]).tolist() == [True, True, True, False]
