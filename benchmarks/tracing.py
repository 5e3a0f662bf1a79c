"""Seconds to trace and lower a train step, as the GPT gets deeper."""

import argparse
import functools
import json

import clock
import jax
import jax.numpy as jnp
from contenders import Contender
from models import GPT, Block

import mpjax


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 120])
    tokens = jax.ShapeDtypeStruct((2, 16), jnp.int32)
    wrapped = mpjax.with_policy(Block, "mixed_bfloat16")
    ways = {
        "by hand": ("hand-bf16", Block),
        "policy on the model": ("mpjax-bf16", Block),
        "on the model and every block": ("mpjax-bf16", wrapped),
        "on every block alone": ("fp32", wrapped),
    }
    for layers in [1, *parser.parse_args().layers]:  # one layer warms JAX's caches
        for way, (name, block) in ways.items():
            contender = Contender(name, functools.partial(GPT, layers, 64, 128, block=block))
            state = jax.eval_shape(contender.init, tokens)
            taken = clock.seconds(functools.partial(contender.step.lower, state, tokens, tokens))
            if layers > 1:
                print(
                    json.dumps({"layers": layers, "way": way, "seconds": round(taken, 1)}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
