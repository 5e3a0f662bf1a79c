"""Tunes pretrained GPT-2 on real text in fp16, with plain `jax.grad` and plain AdamW, beside fp32.

It needs `examples` on PYTHONPATH.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import perplexity
import text

import mpjax

POLICY = "mixed_float16,attention=fused,activations=half"
BATCH, LENGTH = 2, 128


def losses(model, params, tokens, steps, size):
    """`size` multiplies the loss, as a mean over more tokens would."""
    tx, rng = optax.adamw(5e-5, eps=1e-8 * size), np.random.default_rng(0)
    positions = jnp.broadcast_to(jnp.arange(LENGTH), (BATCH, LENGTH))

    def loss(params, x, y):
        logits = model.apply({"params": params}, x, jnp.ones_like(x), positions).logits
        return size * optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value / size

    state, found = tx.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state, *text.batch(tokens, rng, BATCH, LENGTH))
        found.append(float(value))
    return np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--size", type=float, default=2.0**-12, help="a factor of the loss")
    args = parser.parse_args()
    module, params, tokenizer = perplexity.load()
    tokens = np.array(tokenizer(text.load(), verbose=False).input_ids)
    print("| Policy | Mean loss of the first 5 steps | Of the last 5 | Largest gap to fp32 |")
    curves = []
    for policy in ("float32", POLICY, POLICY + ",gradients=off"):
        model = mpjax.with_policy(module, policy)
        curves.append(curve := losses(model, params, tokens, args.steps, args.size))
        gap = np.abs(curve / curves[0] - 1).max()
        print(
            f"| {policy} | {curve[:5].mean():.4f} | {curve[-5:].mean():.4f} | {gap:.3%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
