"""`passes=minimal`: matmuls are converted, BatchNorm is guarded, and nothing else is rewritten."""

import collections
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from support import engine
from support.engine import IMAGES, KERNEL, KEY, W, X
from support.helpers import dtypes_used, matmul_lines, normal, relative_error

import mpjax
from mpjax._src import pipeline
from mpjax._src.rewrite.editor import Pass

MINIMAL = "mixed_bfloat16,passes=minimal"


def primitives(fn, *args):
    """But for what converting a matmul adds or takes away."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            yield {"half_matmul": "matmul", **dict.fromkeys(MATMULS, "matmul")}.get(
                eqn.primitive.name, eqn.primitive.name
            )
            for inner in jaxprs_in_params(eqn.params):
                yield from names(inner)

    found = collections.Counter(names(jax.make_jaxpr(fn)(*args).jaxpr))
    return {name: n for name, n in found.items() if name not in ("convert_element_type", "jit")}


def recurrent(w, x):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), x[:4], x.reshape(-1, 4, 16))[0]


MATMULS = "dot_general", "conv_general_dilated"
PROGRAMS = {
    "gelu": (engine.mlp, W, X),
    "relu": (engine.relu_layers, W, X),
    "pool": (engine.pooled, KERNEL, IMAGES),
    "softmax": (engine.attention(jax.nn.softmax), W, X),
    "stream": (engine.conv_stream, KERNEL, IMAGES),
    "recurrent": (recurrent, W, X),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_matmuls_change(name):
    fn, *args = PROGRAMS[name]
    assert primitives(mpjax.autocast(fn, "mixed_bfloat16"), *args) != primitives(fn, *args)
    assert primitives(mpjax.autocast(fn, MINIMAL), *args) == primitives(fn, *args)
    assert dtypes_used(jax.grad(lambda *a: mpjax.autocast(fn, MINIMAL)(*a).sum()), *args) == {
        "bf16"
    }


def test_an_optimisation_does_not_even_run(monkeypatch):
    def broken(graph, edit):
        raise RuntimeError

    monkeypatch.setattr(pipeline, "PASSES", (Pass("broken", broken), *pipeline.PASSES))
    assert relative_error(mpjax.autocast(engine.mlp, MINIMAL)(W, X), engine.mlp(W, X)) < 0.01


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(16, name="first")(x))
        x = mpjax.full_precision(lambda x: jnp.tanh(x @ W))(nn.gelu(x))
        return nn.Sequential([nn.Dense(16), nn.gelu, nn.Dense(16)], name="last")(x)


def test_it_covers_batchnorm_and_islands_which_keep_their_guarantees():
    model, variables = mpjax.with_policy(Net(), MINIMAL), Net().init(KEY, X)
    assert "remat2" not in primitives(model.apply, variables, X)
    assert sum("HIGHEST" in line for line in matmul_lines(model.apply, variables, X)) == 1
    _, new = model.apply(variables, X * jnp.inf, train=True, mutable="batch_stats")
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(new))
    fired = {each.name for each in mpjax.audit(model.apply, variables, X).passes if not each.reason}
    assert fired == {"matmuls", "precision"}


def test_a_rule_sets_it_for_a_part_or_lifts_it():
    def rewritten(policy, rule):
        model = mpjax.with_policy(Net(), policy, rules={"Dense_[01]": rule, "last": rule})
        passes = mpjax.audit(model.apply, Net().init(KEY, X), X).passes
        found = (each.places for each in passes if each.name == "remat" and not each.reason)
        return {place for places in found for place in places}

    last = {"Dense_0", "Dense_1"}
    both = rewritten("mixed_bfloat16", "mixed_bfloat16")
    assert "Dense_1" in rewritten(MINIMAL, "mixed_bfloat16") <= last < both
    assert rewritten("mixed_bfloat16", MINIMAL) == both - last


def test_for_inference_folds_nothing():
    variables = jax.tree.map(lambda x: x + abs(normal(0, *x.shape)) / 4, Net().init(KEY, X))
    frozen = mpjax.for_inference(Net().apply, variables, X, policy=MINIMAL)
    assert [norm[1:] for norm in frozen.batch_norms] == [(False, "its policy has passes=minimal")]
    assert relative_error(frozen(X), Net().apply(variables, X)) < 0.02


def test_its_spelling():
    policy = mpjax.get_policy(" Mixed_Float8, passes=Minimal")
    assert mpjax.get_policy(str(policy)) == policy == pickle.loads(pickle.dumps(policy))
    assert policy != mpjax.get_policy("mixed_float8")
    with pytest.raises(ValueError, match="write 'passes=minimal'"):
        mpjax.get_policy("mixed_bfloat16,passes=none")
    for option in ("attention=fused", "activations=half", "loss=fused"):
        with pytest.raises(ValueError, match=f"asks for {option}, but passes=minimal"):
            mpjax.get_policy(f"{MINIMAL},{option}")


@pytest.mark.parametrize(
    "option", ["attention=fused", "activations=half", "loss=fused", "passes=minimal"]
)
def test_an_option_without_a_half_dtype_warns(option):
    for use in (
        lambda policy: mpjax.with_policy(nn.Dense(4), policy),
        lambda policy: mpjax.with_policy(Net(), "mixed_bfloat16", rules={"first": policy}),
        lambda policy: mpjax.autocast(jnp.sin, policy),
    ):
        with pytest.warns(match=f"{option} can have no effect. Write 'mixed_bfloat16,{option}'"):
            use(option)


@pytest.mark.filterwarnings("error:.*can have no effect")
def test_audit_suggests_no_option_beside_float32():
    model = mpjax.with_policy(nn.Sequential([nn.Dense(4)]), "mixed_float16,passes=minimal")
    report = mpjax.audit(model.apply, model.init(KEY, X), 1e5 * X)
    assert report.suggested_rules == {"layers_0": "float32"}
