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


def widened(model):
    nnx.update(model, optax.tree.cast(nnx.state(model), jnp.float32))
    return model


def tune(model, tx, data, value_and_grad=lambda fn, _: nnx.value_and_grad(fn)):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        loss, grads = value_and_grad(loss_fn, optimizer)(model, *batch)
        optimizer.update(model, grads)
        return loss

    losses = np.array([train_step(model, optimizer, batch) for batch in data])
    held = sum(x.nbytes for x in jax.tree.leaves((model, optimizer)))
    return losses, optimizer, held / sum(x.size for x in jax.tree.leaves(model))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rate", type=float, default=1e-5)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = np.array(tokenizer(text.load(), verbose=False).input_ids)
    rng, adamw = np.random.default_rng(0), optax.adamw(args.rate)
    train, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    data = [text.batch(train, rng, 2, 64) for _ in range(args.steps)]
    batch = text.batch(held_out, rng, 16, 64)

    models = {"float32": widened(Llama(NAME)), "plain bf16": Llama(NAME)}
    models["mpjax"] = mpjax.with_policy(Llama(NAME), "params=keep,compute=bfloat16")
    tx = mpjax.with_loss_scaling(mpjax.with_master_weights(mpjax.with_compact_state(adamw)))
    with jax.default_matmul_precision("highest"):  # or a GPU or TPU would round
        runs = {"float32": tune(models["float32"], adamw, data)}
    runs["plain bf16"] = tune(models["plain bf16"], adamw, data)
    runs["mpjax"] = tune(models["mpjax"], tx, data, mpjax.value_and_grad)

    evaluate = nnx.jit(loss_fn)
    print(f"Pretrained, held-out loss: {evaluate(widened(Llama(NAME)), *batch):.4f}")
    for name, (losses, _, size) in runs.items():
        means = (each.mean() for each in np.array_split(losses, 5))
        print(f"{name}, mean loss in each fifth:", " ".join(f"{loss:.3f}" for loss in means))
        print(f"{name}, held-out loss: {evaluate(models[name], *batch):.4f}")
        print(f"{name}, bytes of weights and state for a parameter: {size:.2f}")
    weights = mpjax.master_weights(runs["mpjax"][1], nnx.state(models["mpjax"]))
    exported = nnx.merge(nnx.graphdef(models["float32"]), weights)
    print(f"Master weights in fp32, held-out loss: {evaluate(exported, *batch):.4f}")


if __name__ == "__main__":
    main()
