"""Policies on Equinox modules."""

import copy
import dataclasses
import functools
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.helpers import (
    TOLERANCE,
    assert_identical,
    counting_compilations,
    dtypes_used,
    leaf_dtypes,
    normal,
    operand_dtypes,
    relative_error,
)

import mpjax

BF16, FP16 = "mixed_bfloat16", "mixed_float16"
KEY, X = jax.random.key(0), normal(0, 16, 8)
SCALER = mpjax.with_loss_scaling(optax.identity(), initial_scale=256).init(())


class Block(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, seed=0):
        keys = jax.random.split(jax.random.key(seed))
        self.up, self.down = eqx.nn.Linear(8, 24, key=keys[0]), eqx.nn.Linear(24, 8, key=keys[1])

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class Net(eqx.Module):
    blocks: list
    head: eqx.nn.Linear
    activation: object = jnp.tanh

    def __init__(self):
        self.blocks, self.head = [Block(1), Block(2)], eqx.nn.Linear(8, 6, key=KEY)
        self.activation = jnp.tanh

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return self.activation(x)

    def last_layer(self):
        return self.head

    def __call__(self, x):
        return self.head(self.encode(x))


def arrays(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


def dtypes(fn):
    return operand_dtypes(lambda x: jax.vmap(fn)(x), X)


def loss(model, x=X):
    return jnp.mean(jax.vmap(model)(x) ** 2)


@pytest.mark.parametrize("policy", [BF16, FP16])
@pytest.mark.sampled(2)
def test_values_and_gradients_follow_float32(policy):
    model = mpjax.with_policy(Net(), policy)
    value, grads = eqx.filter_jit(mpjax.value_and_grad(loss, SCALER))(model)
    expected, expected_grads = eqx.filter_value_and_grad(loss)(Net())
    assert 0 < relative_error(value, expected) < TOLERANCE[policy]
    assert 0 < relative_error(grads, expected_grads) < TOLERANCE[policy]
    assert grads.activation is None and leaf_dtypes(grads) == {"float32"}
    params, rest = eqx.partition(model, eqx.is_array)
    step = mpjax.grad(lambda params: loss(eqx.combine(params, rest)), SCALER)
    assert dtypes_used(step, params) == {"bf16" if policy == BF16 else "f16"}


def test_it_looks_like_the_original():
    plain = Net()
    model = mpjax.with_policy(plain, BF16, rules={"head": "float32"})
    assert isinstance(model, Net) and isinstance(model.blocks[0].up, eqx.nn.Linear)
    assert repr(model) == repr(plain)
    assert dataclasses.fields(model) == dataclasses.fields(plain)
    for ours, theirs in zip(*map(jax.tree.leaves_with_path, (model, plain)), strict=True):
        assert ours[0] == theirs[0] and ours[1] is theirs[1]
    assert mpjax.policy_of(model) == mpjax.get_policy(BF16)
    assert mpjax.policy_of(plain) is None and mpjax.policy_of(model.head) is None
    assert set(dtypes(plain)) == {"f32"}


def test_the_two_read_each_others_checkpoints():
    plain, blank = Net(), jax.tree.map(lambda x: 0 * x if eqx.is_array(x) else x, Net())
    for saved, like in (
        (plain, mpjax.with_policy(blank, BF16)),
        (mpjax.with_policy(plain, BF16), blank),
    ):
        eqx.tree_serialise_leaves(file := io.BytesIO(), saved)
        file.seek(0)
        restored = eqx.tree_deserialise_leaves(file, like)
        assert_identical(arrays(restored), arrays(plain))
        assert mpjax.policy_of(restored) == mpjax.policy_of(like)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_policy_and_rules(duplicate):
    model = mpjax.with_policy(Block(), BF16, rules={"down": "float32"})
    assert dtypes(duplicate(model)) == ["bf16", "f32"]
    assert eqx.tree_equal(duplicate(model), model)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"head": "float32"}, "bf16 bf16 bf16 bf16 f32"),
        ({"blocks/1": FP16}, "bf16 bf16 f16 f16 bf16"),
        ({"*/down": "float32", Block: FP16}, "f16 f32 f16 f32 bf16"),
        ({eqx.nn.Linear: FP16, "head": "float32"}, "f16 f16 f16 f16 f16"),
    ],
)
@pytest.mark.sampled(2)
def test_rules(rules, expected):
    assert dtypes(mpjax.with_policy(Net(), BF16, rules=rules)) == expected.split()
    assert dtypes(mpjax.with_policy(Net, BF16, rules=rules)()) == expected.split()


def test_bad_rules_are_refused():
    with pytest.raises(ValueError, match=r"matches no module in Net.*'blocks/1/down'"):
        mpjax.with_policy(Net(), BF16, rules={"block/1/down": "float32"})
    with pytest.raises(ValueError, match="Conv2d"):
        mpjax.with_policy(Net, BF16, rules={eqx.nn.Conv2d: "float32"})()
    with pytest.raises(TypeError, match=r"subclass of equinox\.Module"):
        mpjax.with_policy(Net(), BF16, rules={dict: "float32"})


def test_submodules_and_other_methods_have_the_policy():
    model = mpjax.with_policy(Net(), BF16, rules={"blocks/1/up": FP16})
    assert dtypes(model.head) == ["bf16"]
    assert dtypes(model.blocks[1]) == ["f16", "bf16"]
    assert dtypes(model.encode) == ["bf16", "bf16", "f16", "bf16"]


def test_an_outer_rule_beats_a_submodules_own_policy():
    net = eqx.tree_at(lambda m: m.blocks, Net(), [mpjax.with_policy(Block(), FP16)] * 2)
    assert dtypes(net) == ["f16"] * 4 + ["f32"]
    model = mpjax.with_policy(net, BF16, rules={"blocks/0": "float32"})
    assert dtypes(model) == ["f32", "f32", "f16", "f16", "bf16"]
    assert dtypes(model.blocks[0]) == ["f32", "f32"]
    assert dtypes(mpjax.with_policy(model, BF16)) == ["f16"] * 4 + ["bf16"]


def test_a_decorated_class_and_its_subclasses():
    @mpjax.with_policy(policy="bfloat16")
    class Scaled(eqx.Module):
        weight: jax.Array = eqx.field(converter=jnp.asarray)

        def __call__(self, x):
            return x @ self.weight

    class Twice(Scaled):
        def __call__(self, x):
            return super().__call__(x) @ self.weight

    weight = np.asarray(normal(1, 8, 8))
    assert dtypes(Scaled(weight)) == ["bf16"] and dtypes(Twice(weight)) == ["bf16", "bf16"]
    assert Twice(weight).weight.dtype == Twice(weight)(X).dtype == jnp.bfloat16
    assert dtypes(dataclasses.replace(Scaled(weight), weight=weight.T)) == ["bf16"]


def test_rules_hold_for_a_layer_that_tree_at_puts_in():
    model = mpjax.with_policy(Net(), BF16, rules={"head": "float32"})
    for where in (lambda m: m.head, lambda m: m.last_layer()):
        edited = eqx.tree_at(where, model, eqx.nn.Linear(8, 12, key=KEY))
        assert dtypes(edited) == ["bf16"] * 4 + ["f32"]


def test_training_compiles_once_and_skips_a_bad_step():
    model, tx = mpjax.with_policy(Net(), FP16), mpjax.with_loss_scaling(optax.adam(1e-2))
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state, x):
        value, grads = mpjax.value_and_grad(loss, state)(model, x)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, value

    model, state, first = step(model, state, X)
    with counting_compilations() as events:
        for _ in range(20):
            model, state, last = step(model, state, X)
    assert not events and last < first / 2 and mpjax.policy_of(model)
    after, state, _ = step(model, state, X.at[0, 0].set(1e6))
    assert_identical(arrays(after), arrays(model))
    assert not mpjax.scaling_metrics(state).grads_finite


def test_grad_takes_any_argument_and_leaves_other_arrays_out():
    class Counting(eqx.Module):
        block: Block
        count: jax.Array

    def fn(x, model):
        return loss(model.block, x), model.count

    model = Counting(Block(), jnp.int32(3))
    (of_x, grads), count = mpjax.grad(fn, SCALER, argnums=(0, -1), has_aux=True)(X, model)
    assert grads.count is None and count == 3
    assert relative_error(grads.block, eqx.filter_grad(loss)(Block())) < 1e-6
    assert relative_error(of_x, jax.grad(loss, 1)(Block(), X)) < 1e-6


def test_half_parameters_are_stored_half_and_get_float32_gradients():
    model = mpjax.with_policy(Net(), "p=bf16,c=bf16,o=f32", rules={"head": BF16})
    assert leaf_dtypes(model.blocks) == {"bfloat16"} and leaf_dtypes(model.head) == {"float32"}
    assert leaf_dtypes(mpjax.grad(loss, SCALER)(model)) == {"float32"}
    kept = mpjax.with_policy(model.blocks[0], "params=keep,compute=bf16")
    x = X.astype(jnp.bfloat16)

    def half_loss(model):
        y = jax.vmap(model)(x)
        assert y.dtype == jnp.bfloat16
        return jnp.mean(y**2)

    assert leaf_dtypes(mpjax.grad(half_loss, SCALER)(kept)) == {"float32"}


@pytest.mark.slow
def test_layers_that_are_stacked_and_scanned():
    class Stack(eqx.Module):
        blocks: list

        def __call__(self, x):
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.blocks)
            return jax.lax.scan(lambda x, block: (block(x), None), x, stacked)[0]

    model = mpjax.with_policy(Stack([Block(1), Block(2)]), BF16, rules={"*/down": FP16})
    assert dtypes(model) == ["bf16", "f16"]
    assert mpjax.audit(loss, model).half_share == 1


def test_a_dict_of_layers_keeps_its_order():
    class Chain(eqx.Module):
        layers: dict

        def __call__(self, x):
            for layer in self.layers.values():
                x = layer(x)
            return x

    plain = Chain({"z": Block(1), "a": Block(2)})
    model = mpjax.with_policy(plain, "p=f16,c=f16,o=f32", rules={"layers/a": "float32"})
    assert relative_error(model(X[0]), plain(X[0])) < 1e-3


def test_a_jitted_method_is_converted_and_leaves_the_original_alone():
    class Jitted(Block):
        @eqx.filter_jit
        def __call__(self, x):
            return super().__call__(x)

    assert dtypes(mpjax.with_policy(Jitted(), BF16, rules={"up": FP16})) == ["f16", "bf16"]
    assert dtypes(Jitted()) == ["f32", "f32"]


@pytest.mark.parametrize("wraps_first", [False, True])
def test_full_precision_on_a_layer_of_the_tree(wraps_first):
    model = mpjax.with_policy(Net(), BF16) if wraps_first else Net()
    model = eqx.tree_at(lambda m: m.blocks[1], model, replace_fn=mpjax.full_precision)
    model = model if wraps_first else mpjax.with_policy(model, BF16)
    assert dtypes(model) == ["bf16", "bf16", "f32", "f32", "bf16"]
    assert relative_error(eqx.filter_grad(loss)(model), eqx.filter_grad(loss)(Net())) < 0.02


@pytest.mark.slow
def test_audit_names_modules_and_finds_rules():
    plain = eqx.tree_at(lambda m: m.blocks[1].up.weight, Net(), replace_fn=lambda w: 3e5 * w)
    report = mpjax.audit(loss, mpjax.with_policy(plain, FP16))
    names = {f"blocks/{n}/{name}" for n in (0, 1) for name in ("up", "down")} | {"head"}
    assert {row.name for row in report.rows} == names
    assert report.overflows == ["blocks/1/up"]
    cured = mpjax.with_policy(plain, FP16, rules=report.suggested_rules)
    assert not mpjax.audit(loss, cured).overflows

    report = mpjax.audit(loss, mpjax.with_policy(Net(), BF16))
    rules = report.rules_for(tolerance := report.gradient_error / 2)
    grads = eqx.filter_grad(loss)(mpjax.with_policy(Net(), BF16, rules=rules))
    assert rules and 0 < relative_error(grads, eqx.filter_grad(loss)(Net())) <= tolerance


def test_for_inference_keeps_the_rules():
    model = mpjax.with_policy(Net(), BF16, rules={"head": "float32"})
    frozen = mpjax.for_inference(lambda m, x: jax.vmap(m)(x), model, X, policy=BF16)
    assert 1e-5 < relative_error(frozen(X), jax.vmap(Net())(X)) < TOLERANCE[BF16]
    kernels = [leaf.dtype.name for leaf in jax.tree.leaves(frozen) if leaf.squeeze().ndim == 2]
    assert sorted(kernels) == ["bfloat16"] * 4 + ["float32"]


def test_a_wrapped_layer_has_its_signature():
    layer = eqx.filter_jit(mpjax.autocast(Block(), BF16))
    assert dtypes(layer) == ["bf16", "bf16"]


def test_grad_keeps_a_number_beside_a_module_and_the_writes_to_an_nnx_object():
    def fn(params):
        return params["factor"] * loss(params["model"])

    grads = mpjax.grad(fn, SCALER)({"model": Net(), "factor": 1.0})
    assert relative_error(grads["factor"], loss(Net())) < 1e-6
    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    mpjax.grad(lambda block, norm: loss(block, norm(X)), SCALER)(Block(), norm)
    assert (norm.mean[...] != 0).all()


def test_an_nnx_layer_inside_keeps_its_statistics():
    class Mixed(eqx.Module):
        norm: nnx.BatchNorm

        def __call__(self, x):
            return self.norm(x)

    model = mpjax.with_policy(Mixed(nnx.BatchNorm(8, rngs=nnx.Rngs(0))), "bfloat16")
    model(X)
    assert relative_error(model.norm.mean[...], 0.01 * X.mean(0)) < 1e-4


def test_methods_that_are_no_plain_functions_have_the_policy():
    class Partly(eqx.Module):
        weight: jax.Array

        def _scaled(self, factor, x):
            return factor * x @ self.weight

        __call__ = functools.partialmethod(_scaled, 2)

    class Bound(eqx.Module):
        encode: object

        def __call__(self, x):
            return self.encode(x)

    assert dtypes(mpjax.with_policy(Partly(normal(1, 8, 8)), BF16)) == ["bf16"]
    bound = Bound(Net().encode)
    model = mpjax.with_policy(mpjax.with_policy(bound, BF16), BF16, rules={Net: FP16})
    assert dtypes(model) == ["f16"] * 4


def test_a_rule_on_mere_data_can_only_change_how_it_is_stored():
    class Weights(eqx.Module):
        weight: jax.Array

    class Reading(eqx.Module):
        weights: Weights

        def __call__(self, x):
            return x @ self.weights.weight

    plain = Reading(Weights(normal(1, 8, 8)))
    with pytest.raises(ValueError, match="matches no module"):
        mpjax.with_policy(plain, BF16, rules={"weights": "float32"})
    assert leaf_dtypes(mpjax.with_policy(plain, BF16, rules={"weights": "bf16"})) == {"bfloat16"}


def test_a_method_that_returns_the_model_returns_it_as_stored():
    class Shrinking(Block):
        def shrunk(self):
            return jax.tree.map(lambda x: x / 2, self)

    assert leaf_dtypes(mpjax.with_policy(Shrinking(), "bfloat16").shrunk()) == {"bfloat16"}


def test_the_model_still_knows_its_parts_and_a_register_stays_as_it_was():
    register = {}

    class Function(eqx.Module):
        def __init_subclass__(cls, label):
            register[label] = cls

    class Negation(Function, label="negation"):
        def __call__(self, x):
            return -x

    class Choosing(eqx.Module):
        function: Function

        def __call__(self, x):
            return self.function(x) if self.function == Negation() else x

    model = mpjax.with_policy(Choosing(Negation()), BF16)
    assert_identical(model(X), -X)
    assert register == {"negation": Negation} and model != Choosing(Negation())
