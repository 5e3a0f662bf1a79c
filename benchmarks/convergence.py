"""Trains a ResNet and a small language model in each precision, with three seeds.

Run it with `examples` on PYTHONPATH. XLA is made to round wherever the program says so.
"""

import argparse
import functools
import json
import os
import sys

import digits
import jax
import numpy as np
import optax
import text
from contenders import Contender
from models import GPT

import mpjax
from mpjax._src.fp8 import quantization

NAMES = ("fp32", "hand-bf16", "mpjax-bf16", "hand-fp16", "mpjax-fp16")
EVALUATIONS = 10


def resnet_task():
    (x, y), held_out = digits.load()

    def batches(seed):
        return (batch for epoch in range(10) for batch in digits.batches(x, y, [seed, epoch]))

    steps = 10 * (len(x) // digits.BATCH)
    return digits.ResNet, batches, steps, 1e-2, held_out, {"train": True}


def language_task(steps=600, width=64, length=32):
    train, held_out = text.characters()

    def batches(seed):
        rng = np.random.default_rng(seed)
        return (text.batch(train, rng, 16, length) for _ in range(steps))

    evaluation = text.batch(held_out, np.random.default_rng(0), 256, length)
    return functools.partial(GPT, 2, width, 128), batches, steps, 5e-3, evaluation, {}


def float8_task(steps=2500):
    """No layer that a CPU can train is wide enough for fp8, so here every layer counts as wide."""
    quantization.MIN_WIDTH = 0
    task = language_task(steps, width=128, length=64)
    model, tokens = mpjax.with_policy(task[0](), "mixed_float8"), task[4][0]
    report = mpjax.audit(model.apply, jax.eval_shape(model.init, jax.random.key(0), tokens), tokens)
    print(f"{report.float8_share:.1%} of the matmul FLOPs are in fp8.", file=sys.stderr)
    return task


TASKS = {
    "resnet": (resnet_task, NAMES),
    "language": (language_task, NAMES),
    "float8": (float8_task, ("mpjax-bf16", "mpjax-fp8")),
    "state": (
        functools.partial(language_task, 2500, 128, 64),
        ("fp32", "mpjax-bf16-lean"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    os.environ["XLA_FLAGS"] = (
        os.environ.get("XLA_FLAGS", "") + " --xla_allow_excess_precision=false"
    )
    for task in args.tasks:
        make_task, names = TASKS[task]
        build, batches, steps, peak, held_out, training = make_task()
        schedule = optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps)
        for name in names:
            tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
            contender = Contender(name, build, tx, training)
            # Jitted for a CPU, the by-hand bf16 ResNet evaluates to NaN; op by op it does not.
            init, evaluate = jax.jit(contender.init), contender.loss
            for seed in range(args.seeds):
                state, curve = init(held_out[0][:1], seed), {}
                for step, batch in enumerate(batches(seed), 1):
                    state, _ = contender.step(state, *batch)
                    if step % (steps // EVALUATIONS) == 0:
                        curve[step] = round(float(evaluate(*state[:2], *held_out)[0]), 5)
                print(
                    json.dumps({"task": task, "contender": name, "seed": seed, "loss": curve}),
                    flush=True,
                )


if __name__ == "__main__":
    main()
