"""Tunes all of the bf16 SmolLM2 at a small rate: in fp32, as it is, and with master weights."""

import argparse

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


def loss_fn(model, tokens, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), labels).mean()


def tune(model, tx, data, value_and_grad=lambda fn, _: nnx.value_and_grad(fn)):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        loss, grads = value_and_grad(loss_fn, optimizer)(model, *batch)
        optimizer.update(model, grads)
        return loss

    losses = np.array([train_step(model, optimizer, batch) for batch in data])
    held = sum(x.nbytes for x in jax.tree.leaves((model, optimizer)))
    return losses, held / sum(x.size for x in jax.tree.leaves(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-5)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = np.array(tokenizer(text.load(), verbose=False).input_ids)
    rng, adamw = np.random.default_rng(0), optax.adamw(args.rate)
    data = [text.batch(tokens, rng, 4, 64) for _ in range(args.steps)]

    wide = Llama(NAME)
    nnx.update(wide, optax.tree.cast(nnx.state(wide), jnp.float32))
    with jax.default_matmul_precision("highest"):  # or a GPU or TPU would round
        runs = {"float32": tune(wide, adamw, data)}
    runs["plain bf16"] = tune(Llama(NAME), adamw, data)
    runs["mpjax"] = tune(
        mpjax.with_policy(Llama(NAME), "params=keep,compute=bfloat16"),
        mpjax.with_loss_scaling(mpjax.with_master_weights(mpjax.with_compact_state(adamw))),
        data,
        mpjax.value_and_grad,
    )
    last = slice(-max(args.steps // 3, 1), None)
    for name, (losses, size) in runs.items():
        print(f"{name} losses:", " ".join(f"{loss:.3f}" for loss in losses))
        print(f"{name}, mean loss of the last third: {losses[last].mean():.4f}")
        print(f"{name}, bytes of weights and state for a parameter: {size:.2f}")


if __name__ == "__main__":
    main()
