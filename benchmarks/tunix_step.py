"""The step of tunix's PeftTrainer on its Qwen3 0.6B, with remat. See other_code.py to run it.

own           tunix's bf16 compute, with fp32 parameters and AdamW
own-cudnn     the same with cuDNN's causal attention, which ignores the padding
mpjax-policy  its fp32 model under fast_bfloat16
mpjax         and bf16 parameters, 8-bit moments, and its loss under autocast
"""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import other_code
from flax import nnx

import mpjax

POLICIES = {
    "own": None,
    "own-cudnn": None,
    "mpjax-policy": "fast_bfloat16",
    "mpjax": "fast_bfloat16,params=bfloat16",
}


def import_tunix():
    other_code.stub(
        "huggingface_hub", "metrax", "opentelemetry.sdk", "perfetto", "qwix", "safetensors"
    )
    other_code.skip_init("tunix")


def cudnn_attention(query, key, value, *, scale, **_):
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=True, implementation="cudnn"
    )


def build(args, name):
    from tunix.models import reference_attention
    from tunix.models.qwen3 import model as qwen3
    from tunix.sft import peft_trainer, utils

    policy = POLICIES[name]
    config = dataclasses.replace(
        qwen3.ModelConfig.qwen3_0p6b(),
        num_layers=args.layers,
        remat_config=qwen3.RematConfig.DECODER,
        dtype=jnp.float32 if policy else jnp.bfloat16,
    )
    attention = cudnn_attention if name == "own-cudnn" else reference_attention.reference_attention
    trainer = graph = None

    def model_inputs(batch):
        is_token = batch.input_tokens != 0
        return {
            "input_tokens": batch.input_tokens,
            "input_mask": batch.input_mask,
            "positions": utils.build_positions_from_mask(is_token),
            "attention_mask": utils.make_causal_attn_mask(is_token),
        }

    def init():
        nonlocal trainer, graph
        model, tx = qwen3.Qwen3(config, rngs=nnx.Rngs(0)), optax.adamw(1e-5)
        if policy:
            model = mpjax.with_policy(model, policy)
        if name == "mpjax":
            tx = mpjax.optimizer(tx, moments="int8", initial_scale=1, dynamic=False)
        options = peft_trainer.TrainingConfig(eval_every_n_steps=1)
        trainer = peft_trainer.PeftTrainer(model, tx, options)
        if name == "mpjax":
            trainer.with_loss_fn(mpjax.autocast(trainer.loss_fn, policy))
        if args.mask_in_step:
            trainer.with_gen_model_input_fn(model_inputs)
        graph, state = nnx.split((model, trainer.optimizer, trainer.grad_accumulator))
        return state

    def step(state, batch):
        parts = nnx.merge(graph, state)
        with mock.patch.object(reference_attention, "reference_attention", attention):
            loss, _, norm = trainer._train_step(*parts, batch, jnp.array(True))
        return nnx.state(parts), (loss, norm)

    shaped = functools.partial(jax.ShapeDtypeStruct, (args.batch, args.tokens))
    batch = peft_trainer.TrainingInput(shaped(jnp.int32), shaped(jnp.bool))
    return init, step, batch if args.mask_in_step else jax.eval_shape(model_inputs, batch)


def main():
    parser = other_code.parser(__doc__, POLICIES, layers=28)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument(
        "--mask-in-step",
        action="store_true",
        help="make the attention mask in the trainer's gen_model_input_fn, instead of passing it",
    )
    args = other_code.parse(parser)
    import_tunix()
    other_code.measure(args, "tunix", functools.partial(build, args))


if __name__ == "__main__":
    main()
