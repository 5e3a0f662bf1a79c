"""Policies and rules on modules: what Linen and NNX have in common.

The model's matmuls, in order: first/wi, first/wo, second/wi, second/wo, head.
"""

import concurrent.futures
import copy
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from support.helpers import (
    assert_identical,
    counting_compilations,
    leaf_dtypes,
    operand_dtypes,
    relative_error,
)
from support.models import X

import mpjax

H, B, F = "f16", "bf16", "f32"


def dtypes(call):
    return operand_dtypes(lambda x: call(x), X)


def test_one_call_converts_and_leaves_the_original(flavour):
    plain = flavour.build()
    model = mpjax.with_policy(plain, "mixed_float16")
    assert dtypes(flavour.ready(model)) == [H] * 5
    assert dtypes(flavour.ready(plain)) == [F] * 5
    assert_identical(flavour.params(model), flavour.params(plain))
    assert 0 < relative_error(flavour.ready(model)(X), flavour.ready(plain)(X)) < 2e-3
    assert mpjax.policy_of(model) == mpjax.get_policy("mixed_float16")
    assert mpjax.policy_of(plain) is None


def test_float32_policy_changes_nothing(flavour):
    model = mpjax.with_policy(flavour.build(), "float32")
    assert_identical(flavour.ready(model)(X), flavour.ready(flavour.build())(X))


def test_class_and_subclass(flavour):
    wrapped = mpjax.with_policy(policy="mixed_bfloat16", rules={"head": "float32"})(flavour.Model)

    class Child(wrapped):
        def __call__(self, x):
            return super().__call__(x @ jnp.eye(8))

    assert dtypes(flavour.ready(flavour.build(wrapped))) == [B, B, B, B, F]
    assert dtypes(flavour.ready(flavour.build(Child))) == [B, B, B, B, B, F]
    assert mpjax.policy_of(wrapped) == mpjax.get_policy("mixed_bfloat16")


def test_every_method_and_direct_calls(flavour):
    rules = {"encoder/first": "mixed_bfloat16", "*/second/wo": "float32"}
    model = flavour.ready(mpjax.with_policy(flavour.build(), "mixed_float16", rules=rules))
    assert dtypes(model.encode) == [B, B, H, F]
    assert dtypes(model.gram) == [H]
    assert dtypes(model.first_only) == [B, B]
    assert dtypes(model.head) == [H]
    assert dtypes(model.encoder) == [B, B, H, F]
    assert dtypes(model.encoder.first) == [B, B]
    assert dtypes(model.encoder.second) == [H, F]
    assert mpjax.policy_of(model.encoder) is None


@pytest.mark.sampled(2)
def test_rule_order(flavour):
    def under(rules):
        return dtypes(
            flavour.ready(mpjax.with_policy(flavour.build(), "mixed_float16", rules=rules))
        )

    assert under({flavour.Block: "float32"}) == [F, F, F, F, H]
    assert under({"*/wo": "float32", flavour.Dense: "mixed_bfloat16"}) == [B, F, B, F, B]
    assert under({flavour.Dense: "mixed_bfloat16", "*/wo": "float32"}) == [B] * 5
    assert under({"encoder": "float32", "encoder/second/w[i]": "mixed_bfloat16"}) == [F, F, B, F, H]


def test_param_and_output_dtypes(flavour):
    plain = flavour.build()
    model = mpjax.with_policy(plain, "bf16", rules={"head": "p=f32,c=f32,o=f16"})
    params, expected = flavour.params(model), flavour.params(plain)
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), expected["encoder"])
    assert_identical(params, {"encoder": rounded, "head": expected["head"]})
    assert leaf_dtypes(expected) == {"float32"}
    ready = flavour.ready(model)
    with jax.numpy_dtype_promotion("strict"):
        assert ready(X.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert ready.encoder(X).dtype == ready.head(X).dtype == jnp.float32
    assert dtypes(ready) == [B, B, B, B, F]


def test_full_precision_on_a_submodule_or_method(flavour):
    class Model(flavour.Model):
        def __call__(self, x):
            y = self.encode(x)
            return mpjax.full_precision(self.head)(y @ mpjax.full_precision(self.gram)(y.T))

    model = flavour.ready(mpjax.with_policy(flavour.build(Model), "mixed_float16"))
    assert dtypes(model) == [H, H, H, H, F, H, F]


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [("encoder/frist", "encoder/first"), ("*/WO", "/wo'"), ("head/kernel", "'head'")],
)
def test_a_rule_that_matches_nothing(flavour, pattern, nearest):
    with pytest.raises(ValueError, match="matches no module") as caught:
        flavour.ready(
            mpjax.with_policy(flavour.build(), "mixed_float16", rules={pattern: "float32"})
        )
    assert nearest in str(caught.value).partition("Nearest paths")[2].split(",")[0]


def test_a_class_rule_that_matches_nothing(flavour):
    class Unused(flavour.Block):
        pass

    with pytest.raises(ValueError, match="'Unused' matches no module"):
        flavour.ready(
            mpjax.with_policy(flavour.build(), "mixed_float16", rules={Unused: "float32"})
        )


def test_wrapping_again_replaces_policy_and_rules(flavour):
    first = mpjax.with_policy(flavour.build(), "mixed_float16", rules={"head": "float32"})
    assert dtypes(flavour.ready(mpjax.with_policy(first, "mixed_bfloat16"))) == [B] * 5


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: pickle.loads(cloudpickle.dumps(m)),
    ],
    ids=["deepcopy", "pickle", "cloudpickle"],
)
def test_a_wrapped_model_is_an_ordinary_value(flavour, duplicate):
    rules = {flavour.Block: "mixed_bfloat16"}
    model = duplicate(mpjax.with_policy(flavour.build(), "mixed_float16", rules=rules))
    assert isinstance(model, flavour.Model)
    assert type(model) is type(mpjax.with_policy(flavour.build(), "mixed_float16", rules=rules))
    assert type(model).__name__ == flavour.Model.__name__
    assert pickle.loads(pickle.dumps(type(model))) is type(model)
    assert dtypes(flavour.ready(model)) == [B, B, B, B, H]


def test_threads_do_not_see_each_others_policies(flavour):
    plain = flavour.build()
    models = [plain, *(mpjax.with_policy(plain, p) for p in ("mixed_float16", "mixed_bfloat16"))]
    expected = [flavour.ready(model)(X) for model in models]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda model: flavour.ready(model)(X), models * 4))
    assert_identical(results, expected * 4)


def test_a_repeated_eager_call_compiles_nothing(flavour):
    model = flavour.ready(mpjax.with_policy(flavour.build(), "mixed_float16"))
    model(X)
    with counting_compilations() as repeated:
        model(X)
    assert not repeated
    with counting_compilations() as jitted:
        jax.jit(lambda x: model(x))(X)
    assert jitted  # the control: a new function has to be compiled
