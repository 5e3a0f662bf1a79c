"""Fine-tunes pretrained DistilGPT-2 in float32 and in mixed_float16, and compares the losses."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
import text
import transformers
from flax.training.train_state import TrainState
from matplotlib import pyplot
from tqdm import trange

import mpjax

NAME = "distilbert/distilgpt2"


def train_step(state, x, y):
    def loss_fn(params):
        positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape)
        logits = state.apply_fn({"params": params}, x, jnp.ones_like(x), positions).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, grads = mpjax.value_and_grad(loss_fn, state)(state.params)
    return state.apply_gradients(grads=grads), loss


def finetune(policy, tokens, steps):
    gpt2 = transformers.FlaxGPT2LMHeadModel(
        transformers.AutoConfig.from_pretrained(NAME), _do_init=False
    )
    params = pretrained.params_like(gpt2.params_shape_tree, pretrained.tensors(NAME))
    model = mpjax.with_policy(gpt2.module, policy)
    # A skipped step would put the run one update behind, so start from a scale that fits.
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-5))
    tx = mpjax.with_loss_scaling(tx, initial_scale=2.0**12)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    step, rng, losses = jax.jit(train_step, donate_argnums=0), np.random.default_rng(0), []
    for _ in trange(steps, desc=f"{policy:13}"):
        state, loss = step(state, *text.batch(tokens, rng, 2, 64))
        losses.append(float(loss))
    print(f"{policy}: {mpjax.scaling_metrics(state).skipped_steps} steps skipped")
    return np.array(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--plot", metavar="FILE", help="save the curves here")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = np.array(tokenizer(text.load(), verbose=False).input_ids)
    exact, mixed = (finetune(policy, tokens, args.steps) for policy in ("float32", "mixed_float16"))
    print(
        f"mean loss of the first and last 5 steps: {mixed[:5].mean():.3f}, {mixed[-5:].mean():.3f}"
    )
    print(f"largest gap between the curves: {np.abs(mixed / exact - 1).max():.3%}")
    if args.plot:
        figure, ax = pyplot.subplots(figsize=(7, 3), layout="constrained")
        ax.plot(exact, color="0.75", linewidth=4, label="float32")
        ax.plot(mixed, color="#1f5f8b", linewidth=1.2, label="mixed_float16")
        ax.set(xlabel="step", ylabel="training loss", title="Fine-tuning DistilGPT-2")
        ax.legend(frameon=False)
        figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
