"""The memory of an output layer and its loss as the tokens grow, with and without `loss=fused`.

SCRIPT=fused_loss.py benchmarks/compile_for {h100|v5e}
"""

import json
import sys

import compilers
import jax
import jax.numpy as jnp
import optax
from published import LLAMA_1B

import mpjax


def loss(features, table, labels):
    return optax.softmax_cross_entropy_with_integer_labels(features @ table.T, labels).mean()


def main(target):
    table = jax.ShapeDtypeStruct((LLAMA_1B.vocab, LLAMA_1B.width), jnp.float32)
    for policy in ("mixed_bfloat16", "mixed_bfloat16,loss=fused"):
        step = jax.jit(jax.value_and_grad(mpjax.autocast(loss, policy), (0, 1)))
        for tokens in (8192, 81920)[: 1 + (target == "h100" or "fused" in policy)]:
            features = jax.ShapeDtypeStruct((tokens, LLAMA_1B.width), jnp.float32)
            labels = jax.ShapeDtypeStruct((tokens,), jnp.int32)
            found = compilers.figures(target, step, features, table, labels)
            print(json.dumps({"policy": policy, "tokens": tokens, **found}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
