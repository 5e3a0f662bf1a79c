"""What `audit` says when much of the work stays in fp32."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from support.helpers import dense, normal

import mpjax

pytestmark = pytest.mark.filterwarnings("ignore:mpjax")
BF16 = "mixed_bfloat16"
ARGS = X, SMALL, LARGE = normal(0, 32, 16), dense(1, 16, 16), dense(2, 16, 384)
SHAPES = jax.eval_shape(lambda: ARGS)


def tiled(a, b, steps=3, inside=None, **options):
    def kernel(a, b, out):
        a, b = (x[...].astype(inside or x.dtype) for x in (a, b))
        out[...] = jnp.dot(a, b, preferred_element_type=jnp.float32)

    columns = [pl.BlockSpec((rows, 128), lambda n: (0, n)) for rows in (16, 32)]
    specs = {"in_specs": [pl.BlockSpec(a.shape, lambda n: (0, 0)), columns[0]]}
    out = jax.ShapeDtypeStruct((32, 384), jnp.float32)
    options = {"grid": (steps,), "out_specs": columns[1], "interpret": True, **specs, **options}
    return pl.pallas_call(kernel, out, **options)(a, b)


@pytest.mark.parametrize(
    "args", [pytest.param(ARGS, marks=pytest.mark.slow), SHAPES], ids=["values", "shapes"]
)
def test_a_kernel_that_gets_fp32_is_named(args):
    report = mpjax.audit(mpjax.autocast(lambda x, a, b: tiled(x @ a, b), BF16), *args)
    assert report.half_share == 16 / (16 + 384)
    (line,) = report.advice
    assert line.startswith(
        f"The kernel at audit/test_coverage.py:{tiled.__code__.co_firstlineno + 9} "
    )
    assert "96%" in line and "Cast its operands to bfloat16" in line
    assert "Only 4.0%" in report.verdict and "sound" not in report.verdict


@pytest.mark.parametrize("inside", [None, jnp.float32])
def test_a_kernel_that_gets_half_counts_as_half(inside):
    def fn(x, a, b):
        return tiled((x @ a).astype(jnp.bfloat16), b.astype(jnp.bfloat16), inside=inside)

    report = mpjax.audit(mpjax.autocast(fn, BF16), *SHAPES)
    assert (report.half_share, report.advice) == (1, [])


@pytest.mark.slow
def test_a_grid_whose_size_is_a_value():
    def fn(x, a, b):
        cost = pl.CostEstimate(2 * 32 * 16 * 384, 0, 0)
        return tiled(x @ a, b, 2 + (x.sum() > 1e9).astype(int), cost_estimate=cost)[:, :256]

    assert mpjax.audit(mpjax.autocast(fn, BF16), *ARGS).half_share == 16 / (16 + 256)
    assert mpjax.audit(mpjax.autocast(fn, BF16), *SHAPES).half_share == 16 / (16 + 384)


@pytest.mark.parametrize("is_meant", [False, True])
def test_a_low_share_is_not_sound(is_meant):
    def fn(x, a, b):
        if is_meant:
            return mpjax.full_precision(jnp.matmul)(x @ a, b)
        return jnp.matmul(x @ a, b, precision="highest")

    report = mpjax.audit(mpjax.autocast(fn, BF16), *ARGS)
    assert report.verdict.startswith("Check") and "Only 4.0%" in report.verdict
    line = f"audit/test_coverage.py:{fn.__code__.co_firstlineno + 3}"
    said = f"96% of the matmul FLOPs, at {line}, are not converted: it asks for precision=HIGHEST."
    assert report.advice == ([] if is_meant else [said])


def test_a_kernel_that_gets_integers_is_not_said_to_get_fp32():
    def fn(x, a, b):
        return tiled((x @ a).astype(jnp.int8), b.astype(jnp.int8), inside=jnp.float32)

    advice = mpjax.audit(mpjax.autocast(fn, BF16), *SHAPES).advice
    assert advice and not any("gets fp32" in line for line in advice)


@pytest.mark.parametrize(
    ("fn", "said"),
    [
        (jnp.matmul, "Give the model a bf16 or fp16 policy first."),
        (mpjax.autocast(lambda x, a: x + a[0], BF16), "It runs no matmul for a policy to convert."),
        (mpjax.autocast(mpjax.full_precision(jnp.matmul), BF16), "The table says why."),
    ],
    ids=["no policy", "no matmul", "an island"],
)
def test_why_nothing_runs_in_half(fn, said):
    assert mpjax.audit(fn, X, SMALL).verdict.endswith(said)
