"""Trains a tiny Qwen3 in tunix's own trainer, with bf16 parameters and 8-bit moments.

It needs `pip install google-tunix`. A run that is stopped and resumed from tunix's checkpoint ends
with the same bits as one that is not, and both follow fp32.
"""

import tempfile

import jax
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer, utils

import mpjax

STEPS = 20
# Leave tunix's `dtype` and `param_dtype` at float32.
CONFIG = qwen3.ModelConfig(
    num_layers=2,
    vocab_size=512,
    embed_dim=128,
    hidden_dim=256,
    num_heads=4,
    head_dim=32,
    num_kv_heads=2,
    rope_theta=10_000,
    norm_eps=1e-6,
    remat_config=qwen3.RematConfig.DECODER,
)


def mixed_trainer(model, tx, options):
    policy = "fast_bfloat16,params=bfloat16"
    model = mpjax.with_policy(model, policy)
    tx = mpjax.optimizer(tx, moments="int8", initial_scale=1, dynamic=False)
    trainer = peft_trainer.PeftTrainer(model, tx, options)
    return trainer.with_loss_fn(mpjax.autocast(trainer.loss_fn, policy))


def model_inputs(batch):
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(batch.input_mask),
        "attention_mask": utils.make_causal_attn_mask(batch.input_mask),
    }


def train(make_trainer, steps, folder=None):
    """Trains up to that step, from the folder's checkpoint if it has one."""
    options = peft_trainer.TrainingConfig(
        eval_every_n_steps=STEPS, max_steps=steps, checkpoint_root_directory=folder
    )
    trainer = make_trainer(qwen3.Qwen3(CONFIG, rngs=nnx.Rngs(0)), optax.adamw(1e-3), options)
    first = trainer.train_steps
    trainer.with_gen_model_input_fn(model_inputs).train(batches())
    losses = trainer.metrics_logger.get_metric_history("", "loss", "train")
    print(f"steps {first + 1} to {steps}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
    return losses, jax.tree.leaves(nnx.state((trainer.model, trainer.optimizer)))


def batches():
    """Sequences that count upwards, padded with zeros."""
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        tokens = 1 + (rng.integers(100, size=(8, 1)) + np.arange(64)) % 100
        mask = np.arange(64) < rng.integers(32, 65, (8, 1))
        yield peft_trainer.TrainingInput(tokens * mask, mask)


if __name__ == "__main__":
    exact, _ = train(peft_trainer.PeftTrainer, STEPS)
    losses, state = train(mixed_trainer, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        train(mixed_trainer, STEPS // 2, folder)
        later, resumed = train(mixed_trainer, STEPS, folder)

    np.testing.assert_array_equal(later, losses[STEPS // 2 :])
    assert all(np.array_equal(a, b) for a, b in zip(state, resumed, strict=True))
    gap = np.abs(losses / exact - 1).max()
    print(f"the resumed run is identical; the largest gap to fp32's loss is {gap:.2%}")
    assert gap < 0.02
