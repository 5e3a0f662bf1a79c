"""Tunes all of SmolLM2 on padded text with fused attention, beside fp32 and casts by hand."""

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
POLICY = "mixed_bfloat16,attention=fused,activations=half"


def batches(count, size, length):
    """Paragraphs, padded on the left. A causal mask alone would hide padding on the right."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    paragraphs = [p for p in text.load().splitlines() if p.endswith(".") and len(p) > 60]
    for chosen in np.random.default_rng(0).choice(paragraphs, (count, size), replace=False):
        found = tokenizer(
            list(chosen), padding="max_length", truncation=True, max_length=length + 1
        )
        yield np.array(found.input_ids), np.array(found.attention_mask, bool)


def loss_fn(model, tokens, is_token):
    logits = model(tokens[:, :-1], is_token=is_token[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.average(losses, weights=is_token[:, :-1])


def loss_by_hand(model, tokens, is_token):
    """As Flax's `dtype=bfloat16` casts: the kernels and the table, but no norm's scale."""
    graphdef, scales, rest = nnx.split(model, nnx.PathContains("scale"), ...)
    halved = nnx.merge(graphdef, scales, optax.tree.cast(rest, jnp.bfloat16))
    return loss_fn(halved, tokens, is_token)


def load():
    model = Llama(NAME)
    nnx.update(model, optax.tree.cast(nnx.state(model), jnp.float32))
    return model


def tune(model, loss_fn, data, rate):
    """The loss of each step, and the gradients of the first."""
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.adam(rate)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        loss, grads = mpjax.value_and_grad(loss_fn, optimizer)(model, *batch)
        optimizer.update(model, grads)
        return loss, grads

    first, grads = train_step(model, optimizer, data[0])
    losses = [first, *(train_step(model, optimizer, batch)[0] for batch in data[1:])]
    assert mpjax.scaling_metrics(optimizer).skipped_steps == 0
    return np.array(losses), {"/".join(path): g[...] for path, g in nnx.to_flat_state(grads)}


def errors(grads, exact):
    """Relative L2 errors by name, with one for each layer of a stacked parameter."""

    def error(name):
        rows = len(exact[name]) if name.startswith("layers") else 1
        got, wanted = (np.asarray(g[name]).reshape(rows, -1) for g in (grads, exact))
        return np.sqrt(np.square(got - wanted).sum(1) / np.square(wanted).sum(1))

    return {name: error(name) for name in exact}


def compare(ours, by_hand):
    def summary(values):
        return f"{np.median(values):10.2%}{values.max():8.2%}"

    print(
        f"\n{'Error of the first gradient':30}{'mpjax':>18}{'by hand':>18}{'mpjax / by hand':>18}"
    )
    print(f"{'':30}" + f"{'median':>10}{'worst':>8}" * 3)
    for table in (ours, by_hand):
        table["all"] = np.concatenate(list(table.values()))
    for name in ours:
        ratios = ours[name] / by_hand[name]
        print(f"{name:30}{summary(ours[name])}{summary(by_hand[name])}", end="")
        print(f"{np.median(ratios):10.2f}{ratios.max():8.2f}")
    print(f"Closer to fp32 than by hand: {(ratios < 1).sum()} of {ratios.size} parameters")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rate", type=float, default=2e-4)
    args = parser.parse_args()
    *data, held_out = batches(args.steps + 1, args.batch, args.length)
    print(f"Padding: {1 - np.mean([is_token for _, is_token in data]):.0%} of the positions")

    model = mpjax.with_policy(load(), POLICY)
    shapes = jax.eval_shape(lambda *inputs: inputs, model, *data[0])
    report = mpjax.audit(loss_fn, *shapes)
    for each in report.attention:  # the layers are scanned, so one line stands for them all
        print(f"Attention in {each.name!r}: {each.reason or 'fused'}")
    print("Parameters:", *{leaf.dtype.name for leaf in jax.tree.leaves(model)})
    print(f"Matmul FLOPs in half: {report.half_share:.0%}")

    tuned = {"mpjax": model, "float32": load(), "by hand": load()}
    runs = {"mpjax": tune(model, loss_fn, data, args.rate)}
    with jax.default_matmul_precision("highest"):  # or a GPU or TPU would round
        exact_losses, exact_grads = runs["float32"] = tune(
            tuned["float32"], loss_fn, data, args.rate
        )
    runs["by hand"] = tune(tuned["by hand"], loss_by_hand, data, args.rate)
    for name, (losses, _) in runs.items():
        print(f"{name} losses:", " ".join(f"{loss:.4f}" for loss in losses))
    for name in ("mpjax", "by hand"):
        gap = np.abs(runs[name][0] / exact_losses - 1).max()
        print(f"{name} largest gap to float32's curve: {gap:.2%}")
    plain, evaluate = nnx.graphdef(tuned["float32"]), nnx.jit(loss_fn)
    for name, each in tuned.items():
        loss = evaluate(nnx.merge(plain, nnx.state(each)), *held_out)
        print(f"{name} weights, held-out loss in fp32: {loss:.4f}")
    print(f"Pretrained weights, held-out loss in fp32: {evaluate(load(), *held_out):.4f}")
    compare(*(errors(runs[name][1], exact_grads) for name in ("mpjax", "by hand")))


if __name__ == "__main__":
    main()
