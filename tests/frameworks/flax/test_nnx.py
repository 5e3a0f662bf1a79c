import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import errors, nnx
from support.helpers import (
    assert_identical,
    dtypes_used,
    leaf_dtypes,
    normal,
    operand_dtypes,
    relative_error,
)
from support.models import NNXBlock, NNXModel, X

import mpjax

H, B, F = "f16", "bf16", "f32"


def half(module, rules=None):
    return mpjax.with_policy(module, "mixed_float16", rules=rules)


def dtypes(model):
    return operand_dtypes(lambda m, x: m(x), model, X)


@mpjax.with_policy(policy="mixed_bfloat16")
class Decorated(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return self.inner(x)


def test_a_decorated_class_pickles_and_leaves_its_arguments_alone():
    given = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model = pickle.loads(pickle.dumps(Decorated(given)))
    assert type(model) is Decorated
    assert (dtypes(model), dtypes(model.inner), dtypes(given)) == ([B], [B], [F])


def test_variables_are_shared_unless_their_dtype_changes():
    plain = NNXModel(nnx.Rngs(0))
    model = half(plain, {"head": "f16"})
    assert model.encoder.first.wi.kernel is plain.encoder.first.wi.kernel
    assert (model.head.kernel.dtype, plain.head.kernel.dtype) == (jnp.float16, jnp.float32)


def test_policies_inside_a_model_definition_and_outermost_rules():
    inner = half(NNXBlock(nnx.Rngs(0)), {"wi": "mixed_bfloat16", "wo": "mixed_bfloat16"})
    model = nnx.Sequential(
        inner, half(nnx.Linear)(8, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    )
    assert dtypes(model) == [B, B, H, F]
    assert dtypes(mpjax.with_policy(model, "mixed_bfloat16", rules={"*/wo": "float32"})) == [
        B,
        F,
        H,
        B,
    ]
    assert dtypes(half(model, {"layers/1": "float32"})) == [B, B, F, H]


def test_wrapping_twice_alike_causes_no_retrace():
    traces = []
    for transform in (nnx.jit, jax.jit):
        apply = transform(lambda m: traces.append(1) or m(X))
        for _ in range(2):
            apply(half(NNXBlock(nnx.Rngs(0)), {"wo": "float32"}))
    assert len(traces) == 2


def test_split_clone_display_and_tabulate(capsys):
    model = half(NNXModel(nnx.Rngs(0)))
    assert dtypes(nnx.merge(*nnx.split(model))) == dtypes(nnx.clone(model)) == [H] * 5
    assert repr(model) == repr(NNXModel(nnx.Rngs(0)))
    nnx.display(model)
    assert "NNXModel" in capsys.readouterr().out
    assert "encoder/first" in nnx.tabulate(model, X, console_kwargs={"width": 200})
    assert dtypes(model) == [H] * 5


def test_abstract_models_take_a_checkpoint(tmp_path):
    plain = NNXModel(nnx.Rngs(1))
    model = mpjax.with_policy(nnx.eval_shape(lambda: NNXModel(nnx.Rngs(0))), "bf16")
    target = nnx.to_pure_dict(nnx.state(model))
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(target))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fp32", nnx.to_pure_dict(nnx.state(plain)))
        checkpointer.wait_until_finished()
        nnx.update(model, checkpointer.restore(tmp_path / "fp32", target))
    assert leaf_dtypes(nnx.state(model)) == {"bfloat16"}
    assert dtypes(model) == [B] * 5
    assert_identical(model(X), mpjax.with_policy(plain, "bf16")(X))


def test_tied_modules_and_variables_stay_tied():
    plain = NNXBlock(nnx.Rngs(0))
    plain.wo.kernel, plain.alias = plain.wi.kernel, plain.wi
    model = mpjax.with_policy(plain, "bf16", rules={"alias": "p=bf16,c=f16"})
    assert model.wo.kernel is model.wi.kernel
    assert model.alias is model.wi
    assert operand_dtypes(lambda x: model(x), X) == [H, B]


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs, kernel_metadata={"role": "input"})
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.mean = nnx.BatchStat(jnp.zeros(8, jnp.bfloat16))
        self.calls = jnp.zeros((), jnp.int32)

    def __call__(self, x):
        x = self.linear(x)
        self.sow(nnx.Intermediate, "hidden", x)
        self.mean.set_value(x.mean(0))
        self.calls += 1
        return self.dropout(x)

    def fail(self, x):
        self(x)
        raise KeyError("midway")


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_state_sow_and_random_streams(transform):
    model, plain = mpjax.with_policy(Stateful(nnx.Rngs(0)), "f16"), Stateful(nnx.Rngs(0))
    call = transform(lambda m, x: m(x))
    for _ in range(2):
        np.testing.assert_array_equal(call(model, X) == 0, call(plain, X) == 0)
    assert relative_error(model.hidden.get_value(), plain.hidden.get_value()) < 2e-3
    assert (model.calls, model.mean.dtype, model.linear.kernel.role) == (2, jnp.bfloat16, "input")
    assert relative_error(model.mean[...], plain.mean[...]) < 1e-2


def test_a_failed_call_loses_nothing():
    model = half(Stateful(nnx.Rngs(0)))
    before = jax.tree.leaves(model)
    with pytest.raises(KeyError):
        model.fail(X)
    assert_identical(jax.tree.leaves(model), before)


def test_a_closed_over_model_may_be_read_but_not_changed():
    model = half(NNXBlock(nnx.Rngs(0)))
    out, _ = jax.jit(lambda x: jax.lax.scan(lambda x, _: (model(x), None), x, length=2))(X)
    assert relative_error(out, model(model(X))) < 2e-3
    stateful = half(Stateful(nnx.Rngs(0)))
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda x: stateful(x))(X)


def test_train_eval_and_views():
    model = half(nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    assert (nnx.view(model, deterministic=True)(X) == X).all()
    assert (model(X) == 0).any()
    model.eval()
    assert (model(X) == X).all()


def test_decode_cache():
    def decode(wrap):
        model = wrap(nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0)))
        model.init_cache((1, 3, 8))
        return [model(normal(t, 1, 1, 8)) for t in range(3)], model

    (outputs, model), (expected, _) = decode(half), decode(lambda m: m)
    assert relative_error(outputs, expected) < 3e-3
    assert (model.cached_key.dtype, model.cache_index[...]) == (jnp.float32, 3)


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: NNXBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.last = NNXBlock(rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs))

    def __call__(self, x):
        step = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        x = nnx.vmap(lambda block: block(x))(self.blocks)
        return self.rnn(self.finish(x))

    @nnx.jit
    def finish(self, x):
        return self.last(x)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "p=f16,o=f32"])
def test_lifted_transforms_and_jits_cache(policy):
    plain = Stack(nnx.Rngs(0))
    model = mpjax.with_policy(plain, policy)
    step = nnx.grad(lambda m: m(X).sum())
    assert [dtypes_used(step, m) for m in (plain, model, plain)] == [{F}, {H}, {F}]
    assert relative_error(step(model), step(plain)) < 1e-2
    ruled = mpjax.with_policy(plain, policy, rules={"*/wo": "float32"})
    assert sorted(dtypes(ruled)) == [H] * 5 + [F] * 3


def test_like_submodules_still_stack():
    encoder = half(NNXModel(nnx.Rngs(0))).encoder
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), encoder.first, encoder.second)
    assert stacked.wo.kernel.shape == (2, 8, 8)


def test_ref_variables():
    plain = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    model = half(nnx.with_vars(plain, ref=True))
    assert relative_error(model(X), plain(X)) < 1e-2
    assert relative_error(model.layers[1].var[...], plain.layers[1].var[...]) < 1e-4


def test_hijax_variables_are_refused():
    with pytest.raises(TypeError, match="hijax=False"):
        half(nnx.with_vars(NNXBlock(nnx.Rngs(0)), hijax=True))


def test_a_bridged_linen_module():
    model = half(nnx.bridge.ToNNX(nn.Dense(8), rngs=nnx.Rngs(0)).lazy_init(X))
    assert dtypes(model) == [H]
