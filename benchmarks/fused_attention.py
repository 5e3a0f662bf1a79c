"""What a compiler can tell of `attention=fused` without a device. It fails if a check does.

    SCRIPT=fused_attention.py benchmarks/compile_for {h100|v5e} [variants] [sharded] [lengths]
    SCRIPT=fused_attention.py benchmarks/compile_for h100 variants --gpu {a100|l4|b200|rtx5090}

variants  the kernel compiles, forward and backward, for each kind of operands that it is sent,
          and in no shape that is known to fail on a device
sharded   a train step on four devices gathers no query, key or value
lengths   the memory of a causal train step as the sequence grows, and of attention under each mask
"""

import argparse
import functools
import json
import re
import warnings

import compilers
import jax
import jax.numpy as jnp
from contenders import Contender
from models import GPT, Llama

import mpjax

KERNEL = r"custom_call_target=\"(?:__cudnn\$fmha|tpu_custom_call)"
USUAL = {
    "half": "bfloat16", "examples": 2, "queries": 256, "keys": 256, "key_heads": 4, "size": 64,
    "value_size": None, "mask": None, "bias": None, "is_causal": False, "window": None,
    "is_packed": False, "trains_bias": False, "added": None,
}  # fmt: skip
MASKS = [(1, 1, 256, 256), (2, 1, 1, 256), (2, 1, 256, 256), (1, 4, 256, 256), (2, 4, 256, 256)]
CAUSAL, LONG = {"is_causal": True}, {"queries": 512, "keys": 512}
FOR_BOTH = [
    {},
    CAUSAL,
    {**CAUSAL, "key_heads": 2},
    {**CAUSAL, "queries": 8192, "keys": 8192},
    {"key_heads": 1, "mask": MASKS[1]},
    {"mask": MASKS[2], "added": -1e9},
    {"queries": 128, "keys": 384},
    *({"size": size} for size in (8, 80, 128, 160, 256)),
    {**CAUSAL, "size": 128, "value_size": 64},
    {**CAUSAL, "size": 192, "value_size": 128, "mask": MASKS[1]},
    {"size": 64, "value_size": 128},
    {**CAUSAL, "size": 256, "mask": MASKS[1]},
    *({"mask": shape} for shape in MASKS),
    *({**CAUSAL, "mask": shape} for shape in MASKS[1:3]),
    *({**CAUSAL, "mask": MASKS[1], "added": fill} for fill in (-1e9, -1e4)),
    *({**CAUSAL, "window": (63, 0), "mask": shape} for shape in (None, MASKS[1])),
    {"window": (32, 32)},
    {"is_packed": True},
    {**CAUSAL, "is_packed": True, "mask": MASKS[1], "key_heads": 2},
]
FOR_GPUS = [
    *({"half": "float16", **each} for each in (CAUSAL, {"mask": MASKS[2]})),
    *({"queries": n, "keys": n} for n in (197, 192, 191)),
    # From 512 keys on, a mask's values choose among several modes.
    *({**LONG, "mask": shape} for shape in ((2, 1, 512, 512), (2, 1, 1, 512))),
    {**LONG, "mask": (2, 1, 512, 512), "added": -1e9},
    {**LONG, **CAUSAL, "mask": (2, 1, 1, 512), "window": (63, 0)},
    {**LONG, "queries": 100, "mask": (2, 1, 1, 512)},
    {"queries": 577, "keys": 577, "mask": (2, 1, 577, 577), "key_heads": 2},
    *({**CAUSAL, "queries": n, "keys": n, "mask": (2, 1, 1, n)} for n in (64, 191)),
    {**CAUSAL, "queries": 3, "keys": 3},
    {"queries": 2, "keys": 7, "mask": (2, 1, 2, 7)},
    {"queries": 49, "keys": 49, "bias": (1, 4, 49, 49), "trains_bias": True},
    {"examples": 2**16, "queries": 16, "keys": 16, "size": 16},
    *({"bias": shape, "trains_bias": trains} for shape in MASKS for trains in (False, True)),
    *({**CAUSAL, "bias": MASKS[3], "trains_bias": trains} for trains in (False, True)),
    {**CAUSAL, "window": (63, 0), "bias": MASKS[3], "trains_bias": True},
    {"half": "float16", "key_heads": 2, "bias": MASKS[3], "trains_bias": True},
]


def attention(case, q, k, v, bias, mask, ids):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    scores = scores if bias is None else scores + bias
    behind = jnp.arange(case.queries)[:, None] - jnp.arange(case.keys)
    parts = [] if mask is None else [mask]
    parts += [behind >= 0] if case.is_causal else []
    parts += [behind <= case.window[0], -behind <= case.window[1]] if case.window else []
    parts += [(ids[:, :, None] == ids[:, None])[:, None]] if case.is_packed else []
    if parts:
        kept = functools.reduce(jnp.logical_and, parts)
        added = case.added and scores + jnp.where(kept, 0, case.added)
        scores = added if case.added else jnp.where(kept, scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def compiled_case(target, changes):
    """Forward alone and backward, and why it was declined if it was."""
    case = argparse.Namespace(**USUAL | changes)
    attend = mpjax.autocast(
        functools.partial(attention, case), f"mixed_{case.half},attention=fused"
    )
    gradient = jax.grad(lambda *a: attend(*a).var(), (0, 1, 2, 3)[: 3 + case.trains_bias])
    keys = case.examples, case.keys, case.key_heads
    shapes = (case.examples, case.queries, 4, case.size), (*keys, case.size)
    shapes += (*keys, case.value_size or case.size), case.bias, case.mask, keys[:2]
    dtypes = *[jnp.float32] * 4, bool, jnp.int32
    args = [x and jax.ShapeDtypeStruct(x, dtype) for x, dtype in zip(shapes, dtypes, strict=True)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = compilers.compiled(target, jax.jit(lambda *a: (attend(*a), gradient(*a))), *args)
    reasons = (re.search("fuse none of it, because (.*?)\\. The", str(x.message)) for x in caught)
    return program, next((found[1] for found in reasons if found), None)


def variants(target):
    for changes in [*FOR_BOTH, *([{"size": 20}] if target == "v5e" else FOR_GPUS)]:
        program, declined = compiled_case(target, changes)
        calls = [line for line in program.as_text().splitlines() if re.search(KERNEL, line)]
        yield {**changes, "kernels": len(calls), "declined": declined}
        assert bool(calls) != bool(declined)
        assert not declined or (target not in ("h100", "v5e") and "head size" in declined)
        for call in calls if target != "v5e" else ():
            scores = re.search(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]', call)[1]
            examples, *_, keys = map(int, re.findall(r"\d+", scores))
            assert examples < 2**16 and keys % 128 != 64


def sharded(target):
    batch, length = 8, 384  # no parameter has a dimension of that length
    mesh = compilers.mesh_of(target, 4)
    tokens = jax.ShapeDtypeStruct(
        (batch, length), jnp.int32, sharding=jax.NamedSharding(mesh, jax.P("chips"))
    )
    contender = Contender("mpjax-bf16-fused", functools.partial(Llama, 1, 1024, 2048))
    for way in ("data-parallel", "fully sharded"):

        def placed(leaf, way=way):
            spec = jax.P("chips") if way == "fully sharded" and leaf.ndim == 2 else jax.P()
            return leaf.update(sharding=jax.NamedSharding(mesh, spec))

        state = jax.tree.map(placed, jax.eval_shape(contender.init, tokens))
        text = contender.step.lower(state, tokens, tokens).compile().as_text()
        kernels = [line for line in text.splitlines() if re.search(KERNEL, line)]
        examples = {int(re.search(r"bf16\[(\d+),", line)[1]) for line in kernels}
        gathered = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
        heads = [types for types in gathered if re.search(rf"\b{length},(\d+,)*128\]", types)]
        yield {
            "way": way,
            "kernels": len(kernels),
            "examples in each": [*examples],
            "gathered": heads,
        }
        assert examples == {batch // 4} and not heads


def lengths(target):
    for length in (2048, 20480):
        contender = Contender("mpjax-bf16-fused", functools.partial(GPT, 4, 768, 8192))
        tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
        state = jax.eval_shape(contender.init, tokens)
        yield {"length": length, **compilers.figures(target, contender.step, state, tokens, tokens)}
    for changes in CAUSAL, {**CAUSAL, "window": (1023, 0)}, {**CAUSAL, "is_packed": True}:
        for length in (2048, 20480):
            program, _ = compiled_case(target, {**changes, "queries": length, "keys": length})
            memory = round(program.memory_analysis().temp_size_in_bytes / 2**20)
            yield {**changes, "length": length, "temp_MiB": memory}


CHECKS = {check.__name__: check for check in (variants, sharded, lengths)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=("h100", "v5e"))
    parser.add_argument("--gpu", choices=compilers.OTHER_GPUS, help="in place of the H100")
    parser.add_argument("checks", nargs="*", help=", ".join(CHECKS))
    args = parser.parse_args()
    for name in args.checks or CHECKS:
        for row in CHECKS[name](args.gpu or args.target):
            print(json.dumps({"check": name, **row}), flush=True)


if __name__ == "__main__":
    main()
