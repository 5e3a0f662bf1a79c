import os
import subprocess
import sys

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
