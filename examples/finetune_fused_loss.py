"""Tunes SmolLM2 with and without `loss=fused`, each in a process of its own, and compares them."""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import text
import transformers
from flax import nnx
from llama import Llama

import mpjax

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICY = "mixed_bfloat16,attention=fused,activations=half"


def log_probabilities(model, tokens, labels):
    return -optax.softmax_cross_entropy_with_integer_labels(model(tokens), labels)


def loss_fn(model, tokens, labels):
    return -log_probabilities(model, tokens, labels).mean()


def load():
    model = Llama(NAME)
    nnx.update(model, optax.tree.cast(nnx.state(model), jnp.float32))
    return model


def tune(policy, data):
    """The losses, the median time of a step, and the peak memory of the process."""
    model = mpjax.with_policy(load(), policy)
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.adam(2e-4)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        loss, grads = mpjax.value_and_grad(mpjax.autocast(loss_fn, policy), optimizer)(
            model, *batch
        )
        optimizer.update(model, grads)
        return loss

    losses, times = [], [time.perf_counter()]
    for batch in data:
        losses.append(float(train_step(model, optimizer, batch)))
        times.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts in KiB
    return losses, statistics.median(np.diff(times)[1:]), peak


def errors(policies, batch):
    """For each policy, the root mean square and the largest error of a token's log-probability."""
    model = load()
    with jax.default_matmul_precision("highest"):  # or a GPU or TPU would round
        exact = nnx.jit(log_probabilities)(model, *batch)
    gaps = (nnx.jit(mpjax.autocast(log_probabilities, p))(model, *batch) - exact for p in policies)
    return [(float(jnp.sqrt(jnp.mean(gap**2))), float(abs(gap).max())) for gap in gaps]


def in_new_process(fn, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens, rng = (
        np.array(tokenizer(text.load(), verbose=False).input_ids),
        np.random.default_rng(0),
    )
    data = [text.batch(tokens, rng, args.batch, args.length) for _ in range(args.steps)]
    policies = {"Without": POLICY, "With": f"{POLICY},loss=fused"}
    found = in_new_process(errors, list(policies.values()), data[0])
    for (name, policy), (typical, largest) in zip(policies.items(), found, strict=True):
        losses, seconds, peak = in_new_process(tune, policy, data)
        print(f"{name} loss=fused, losses:", " ".join(f"{loss:.4f}" for loss in losses))
        print(f"{name} loss=fused, peak memory in MiB: {peak:.0f}")
        print(f"{name} loss=fused, seconds for a step: {seconds:.1f}")
        print(
            f"{name} loss=fused, error of a log-probability: {typical:.4f}, at most {largest:.4f}"
        )


if __name__ == "__main__":
    main()
