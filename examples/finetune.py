"""Tunes all of SmolLM2 on padded text, with accumulation, an EMA, and checkpoints to resume from.

Three lines differ from fp32 training. With --checkpoint-dir, stop it at any time and run it again.
"""

import argparse
import pathlib
import resource
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import text
import transformers
from flax import nnx
from llama import Llama

import mpjax

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAN = "fast_bfloat16,params=bfloat16"
RECIPES = {
    "stochastic": (LEAN, {"weights": "stochastic", "moments": "int8"}),
    "exact": (LEAN, {"weights": "exact", "moments": "int8"}),
    "float32": ("float32", {}),
}
BATCH, LENGTH, HELD_OUT, DECAY = 4, 96, 16, 0.9


def batches():
    """Paragraphs as tokens and a mask, in a fixed order. The first batches are held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    paragraphs = [p for p in text.load().splitlines() if p.endswith(".") and len(p) > 100]
    np.random.default_rng(0).shuffle(paragraphs)
    found = tokenizer(paragraphs, padding="max_length", truncation=True, max_length=LENGTH + 1)
    tokens, is_token = np.array(found.input_ids), np.array(found.attention_mask, bool)
    starts = range(0, len(tokens) - BATCH + 1, BATCH)
    both = [(tokens[n : n + BATCH], is_token[n : n + BATCH]) for n in starts]
    return both[:HELD_OUT], both[HELD_OUT:]


def loss_fn(model, tokens, is_token):
    logits = model(tokens[:, :-1], is_token=is_token[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.average(losses, weights=is_token[:, :-1])


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = mpjax.value_and_grad(loss_fn, optimizer)(model, *batch)  # 3
    optimizer.update(model, grads)
    return loss


@nnx.jit(donate_argnums=0)
def averaged(ema, model, optimizer):
    """The average is of fp32 weights. In bf16 it would not move."""
    weights = mpjax.master_weights(optimizer, nnx.state(model))
    return optax.incremental_update(weights, ema, 1 - DECAY)


def held_out_loss(model, data):
    evaluate = nnx.jit(loss_fn)
    return np.mean([evaluate(model, *batch) for batch in data])


def main(args):
    held_out, data = batches()
    policy, settings = RECIPES[args.recipe]
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.rate))
    model = Llama(NAME)
    plain = nnx.graphdef(model)
    model = mpjax.with_policy(model, policy)  # 1
    tx = mpjax.optimizer(adamw, accumulate=args.accumulate, **settings)  # 2
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    ema = jax.tree.map(jnp.copy, mpjax.master_weights(optimizer, nnx.state(model)))

    def everything():
        return {"run": nnx.state((model, optimizer)), "ema": ema}

    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    with ocp.CheckpointManager(args.checkpoint_dir.absolute(), options=options) as manager:
        if done := manager.latest_step() or 0:
            restored = manager.restore(done, args=ocp.args.StandardRestore(everything()))
            nnx.update((model, optimizer), restored.pop("run"))
            ema = restored.pop("ema")
            print(f"Resumed after update {done}")
        for update in range(done + 1, args.updates + 1):
            numbers = range((update - 1) * args.accumulate, update * args.accumulate)
            # `float` waits for each step. A CPU would otherwise hold two steps' buffers at once.
            losses = [float(train_step(model, optimizer, data[n % len(data)])) for n in numbers]
            ema = averaged(ema, model, optimizer)
            print(f"Update {update}: loss {np.mean(losses):.4f}", flush=True)
            if update % args.save_every == 0 or update == args.updates:
                manager.save(update, args=ocp.args.StandardSave(everything()))

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    print(f"Peak memory of the process so far, in GiB: {peak:.2f}")
    print(f"Skipped batches: {mpjax.scaling_metrics(optimizer).skipped_steps}")
    print(f"Held-out loss of the model: {held_out_loss(model, held_out):.4f}")
    weights = mpjax.master_weights(optimizer, nnx.state(model))
    for name, each in {"its weights": weights, "their EMA": ema}.items():
        loss = held_out_loss(nnx.merge(plain, each), held_out)
        print(f"Held-out loss of {name}, run in fp32: {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=RECIPES, default="stochastic")
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--updates", type=int, default=50)
    parser.add_argument("--accumulate", type=int, default=2, help="the batches in an update")
    parser.add_argument("--save-every", type=int, default=25)
    with tempfile.TemporaryDirectory() as temporary:
        parser.add_argument("--checkpoint-dir", type=pathlib.Path, default=temporary)
        main(parser.parse_args())
