import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import mpjax


@pytest.mark.parametrize(
    "text",
    ["bf16", "f16", "full", "half", "f64", "c=f16", "p=f16,c=bf16", "o=bf16", "p=f16,params=f16",
     "params=float32,compute=bfloat16,output=float32"],
)  # fmt: skip
def test_jmp_strings_keep_their_meaning(text):
    assert mpjax.get_policy(text) == jmp.get_policy(text)


@pytest.mark.parametrize(
    "spec",
    ["mixed_float16", " Mixed_Float16 ", "P = FP32, C = fp16, O = f32,",
     jmp.Policy(np.dtype("float32"), np.dtype("float16"), np.float32)],
)  # fmt: skip
def test_equal_policies_hash_equal(spec):
    expected = jmp.Policy(jnp.float32, jnp.float16, jnp.float32)
    assert mpjax.get_policy(spec) == expected
    assert hash(mpjax.get_policy(spec)) == hash(expected)


@pytest.mark.parametrize(
    ("spec", "error", "shown"),
    [
        ("weights=f16", ValueError, "'weights'"),
        ("c=float17", ValueError, "'float17'"),
        ("mixed_float", ValueError, "'mixed_float'"),
        ("c=int8", ValueError, "'int8'"),
        ("c=f16,compute=bf16", ValueError, "float16 and bfloat16"),
        ("c=f16,f32", ValueError, "'f32'"),
        (" ", ValueError, "empty"),
        ("mixed_bfloat16,activations=full", ValueError, "activations=half"),
        ("fast_bfloat16,loss=fused,passes=minimal", ValueError, "asks for loss=fused, but"),
        ("params=keep", ValueError, "needs a compute dtype"),
        ("compute=keep", ValueError, "keep"),
        ("params=float8", ValueError, "float8"),
        (jmp.Policy(jnp.float32, jnp.int8, jnp.float32), ValueError, "int8"),
        (jmp.Policy(jnp.float32, jnp.float8_e4m3fn, jnp.float32), ValueError, "float8_e4m3fn"),
        (jnp.float16, TypeError, "float16"),
        (None, TypeError, "None"),
    ],
)
def test_errors_show_the_fault_and_a_valid_spelling(spec, error, shown):
    with pytest.raises(error) as caught:
        mpjax.get_policy(spec)
    assert shown in str(caught.value)
    assert "'mixed_bfloat16'" in str(caught.value)


def test_importing_and_parsing_start_no_back_end():
    code = "import mpjax; mpjax.get_policy('mixed_float16')"
    environment = {**os.environ, "JAX_PLATFORMS": "nonexistent"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


OPTIONS = {
    "mixed_bfloat16,activations=half": "p=float32,c=bfloat16,o=float32,activations=half",
    "mixed_bfloat16,loss=fused": "p=float32,c=bfloat16,o=float32,loss=fused",
    "Mixed_Float16, Attention=Fused,": "p=float32,c=float16,o=float32,attention=fused",
    "params=keep,compute=bf16": "p=keep,c=bfloat16,o=keep",
    "mixed_bfloat16,params=keep": "p=keep,c=bfloat16,o=keep",
    "p=keep,c=f16,o=f32": "p=keep,c=float16,o=float32",
    "mixed_float8": "p=float32,c=float8,o=float32",
    "compute=float8": "p=float32,c=float8,o=float32",
    "fast_bfloat16": "fast_bfloat16,p=float32,o=float32",
    "fast_float16,params=keep,loss=off": "fast_float16,p=keep,o=keep,loss=off",
    "fast_float8,attention=fused": "fast_float8,p=float32,o=float32,attention=fused",
    "fast_float16,compute=fp8": "fast_bfloat16,p=float32,o=float32,c=float8",
    "fast_float8,compute=f16": "fast_float16,p=float32,o=float32",
    "bf16,activations=half": "p=bfloat16,c=bfloat16,o=bfloat16,activations=half",
}


@pytest.mark.parametrize(("text", "shown"), OPTIONS.items())
def test_options(text, shown):
    policy = mpjax.get_policy(text)
    assert isinstance(policy, jmp.Policy) and type(policy) is not jmp.Policy
    assert str(policy) == shown
    for same in (str(policy), policy, pickle.loads(pickle.dumps(policy))):
        assert {policy: 1}[mpjax.get_policy(same)]
    assert policy != jmp.Policy(policy.param_dtype, policy.compute_dtype, policy.output_dtype)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_equals_a_policy_that_no_string_spells(copier):
    policy = dataclasses.replace(mpjax.get_policy("mixed_float8"), compute_dtype=jnp.float16)
    assert copier(policy) == policy


def test_keys_override_a_preset():
    policy = mpjax.get_policy("mixed_float8,compute=f16,output=bf16")
    assert policy == jmp.Policy(jnp.float32, jnp.float16, jnp.bfloat16)


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("fast_float16,activations=off,attention=off,loss=off", "mixed_float16"),
        ("mixed_bfloat16,passes=off,loss=off", "mixed_bfloat16"),
        ("fast_bfloat16,passes=minimal", "mixed_bfloat16,passes=minimal"),
        ("mixed_bfloat16,passes=minimal,loss=off", "mixed_bfloat16,passes=minimal"),
        ("fast_bfloat16,compute=float32", "float32"),
        ("fast_float8,loss=fused,activations=off,attention=off", "mixed_float8,loss=fused"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_options_are_switched_off(text, same):
    assert mpjax.get_policy(text) == mpjax.get_policy(same)


def test_keep_casts_nothing():
    policy, x = mpjax.get_policy("params=keep,compute=bfloat16"), jnp.ones(2, jnp.float16)
    assert policy.cast_to_param(x) is policy.cast_to_output(x) is x


def test_a_rule_inherits_no_option():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(8)(x) + nn.Dense(8)(x)
            return nn.Dense(8)(x + nn.Dense(8)(jnp.tanh(x)))

    def is_stored_in_half(policy, rules):
        model, x = (
            mpjax.with_policy(nn.Sequential([Block()]), policy, rules=rules),
            jnp.ones((4, 8)),
        )
        text = jax.jit(model.apply).lower(model.init(jax.random.key(0), x), x).as_text()
        return "reduce_precision" in text

    with_option = "mixed_bfloat16,activations=half"
    assert is_stored_in_half(with_option, None)
    assert is_stored_in_half("mixed_bfloat16", {Block: with_option})
    assert not is_stored_in_half(with_option, {Block: "mixed_bfloat16"})
