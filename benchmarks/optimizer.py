"""What an optimizer's update costs to build and to run, for a model whose layers are not scanned.

SCRIPT=optimizer.py benchmarks/compile_for {h100|v5e} [LAYERS]
"""

import json
import sys
import time

import compilers
import jax
import jax.numpy as jnp
import optax

import mpjax

ADAMW = optax.adamw(1e-5)
# The seven matrices of a layer of Qwen3 0.6B.
LAYER = [(1024, 16, 128), *[(1024, 8, 128)] * 2, (16, 128, 1024), *[(1024, 3072)] * 2, (3072, 1024)]
OPTIMIZERS = {
    "SGD, which also starts the compiler": (optax.sgd(0.1), jnp.float32),
    "AdamW": (ADAMW, jnp.float32),
    "master weights and 8-bit moments alone": (
        mpjax.with_master_weights(mpjax.with_compact_state(ADAMW)),
        jnp.bfloat16,
    ),
    "int8": (mpjax.optimizer(ADAMW, moments="int8"), jnp.bfloat16),
    "int8, stochastic": (
        mpjax.optimizer(ADAMW, moments="int8", weights="stochastic"),
        jnp.bfloat16,
    ),
}


def main(target, layers=4):
    for name, (tx, dtype) in OPTIMIZERS.items():

        def step(params, state, grads, tx=tx):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = [jax.ShapeDtypeStruct(shape, dtype) for shape in LAYER * int(layers)]
        args, start = (params, jax.eval_shape(tx.init, params), params), time.process_time()
        program = compilers.compiled(target, jax.jit(step, donate_argnums=(0, 1)), *args)
        seconds = round(time.process_time() - start, 2)
        found = compilers.figures_of(target, program)
        print(json.dumps({"optimizer": name, "seconds_to_build": seconds, **found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
