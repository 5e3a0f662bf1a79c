"""Checks that XLA gives our fp8 matmuls to cuBLASLt, and shows from which sizes they gain.

Start it with `SCRIPT=float8.py ./compile_for h100`. An fp8 matmul that XLA does not match runs in
half, silently, so this fails if too few FLOPs are in fp8 calls. It also fails if Triton, which
XLA may choose by default, would sum a gradient in fewer bits than fp32's.
"""

import functools
import json
import pathlib
import re
import tempfile

import compilers
import flax.linen as nn
import jax
import jax.numpy as jnp
from contenders import Contender
from workloads import workload

import mpjax

LEAST_SHARE = 0.85


def of_a_step(name, build, x, y):
    contender = Contender(name, build)
    return compilers.figures("h100", contender.step, jax.eval_shape(contender.init, x), x, y)


def stack(width, _dtype):
    layers = [part for _ in range(4) for part in (nn.Dense(width), nn.gelu)]
    return nn.Sequential([*layers, nn.Dense(16)])


def sums_in_triton():
    """The operands of each product that Triton gets, and whether it sums them loosely."""
    x = jax.ShapeDtypeStruct(
        (2048, 2048), jnp.float32, sharding=jax.NamedSharding(compilers.mesh_of("h100", 1), jax.P())
    )
    layers = mpjax.autocast(lambda x, w: (x @ w @ w[:, :16]).sum(), "mixed_float8")
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "xla_gpu_enable_triton_gemm": True,
            "xla_gpu_cublas_fallback": False,
            "xla_dump_to": folder,
            "xla_dump_emitter_re": "triton.*",
        }
        jax.jit(jax.grad(layers, (0, 1))).lower(x, x).compile(options)
        text = "".join(path.read_text() for path in pathlib.Path(folder).glob("*.ttir.txt"))
    dots = re.findall(r"= tt\.dot (.*?) : \S+x(\w+)> \* \S+x(\w+)>", text)
    return {(lhs, rhs, "maxNumImpreciseAcc" in settings) for settings, lhs, rhs in dots}


def main():
    found = sums_in_triton()
    print(json.dumps({"triton": sorted(found)}), flush=True)
    if not found or any(is_loose and "f8E5M2" in dtypes for *dtypes, is_loose in found):
        raise SystemExit("Triton got no product, or sums a gradient loosely.")
    flops = of_a_step("mpjax-fp8-fused", *workload("wide", small=False))["TFLOP"]
    share = flops.get("f8", 0) / sum(flops.values())
    print(json.dumps({"model": "wide", "share_in_fp8_calls": round(share, 3)}), flush=True)
    if share < LEAST_SHARE:
        raise SystemExit(f"Less than {LEAST_SHARE:.0%} of the FLOPs are in cuBLASLt's fp8 calls.")
    for width in (1600, 4096):
        for tokens in (256, 1024, 4096, 16384):
            x = jax.ShapeDtypeStruct((tokens, width), jnp.float32)
            y = jax.ShapeDtypeStruct((tokens,), jnp.int32)
            fp8, bf16 = (
                of_a_step(name, functools.partial(stack, width), x, y)["roofline_ms"]
                for name in ("mpjax-fp8", "mpjax-bf16")
            )
            row = {"width": width, "tokens": tokens, "time_over_bf16": round(fp8 / bf16, 2)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
