"""A next-token train step of the gemma package's Gemma 3 1B. See other_code.py to run it.

own            as the package has it: parameters, compute and AdamW's state are all bf16
own-cudnn      the same with cuDNN's causal and windowed attention, which ignores the padding
mpjax          its fp32 model under fast_bfloat16
mpjax-compact  and bf16 parameters with 8-bit moments
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import other_code

import mpjax

POLICIES = {
    "own": None,
    "own-cudnn": None,
    "mpjax": "fast_bfloat16",
    "mpjax-compact": "fast_bfloat16,params=bfloat16",
}


def cudnn_attention(call, args, kwargs, context):
    """A Flax interceptor that computes gemma's attention layers, from their own submodules."""
    from gemma import gm

    layer = context.module
    if not isinstance(layer, gm.nn.Attention) or context.method_name != "__call__":
        return call(*args, **kwargs)
    x, positions, *_ = args
    rotate = functools.partial(
        gm.math.apply_rope,
        positions=positions,
        base_frequency=layer.rope_base_frequency,
        scale_factor=layer.rope_scale_factor,
    )
    key, value = layer.kv_einsum("btd,ckdh->cbtkh", x)
    is_local = layer.attn_type == gm.nn.AttentionType.LOCAL_SLIDING
    mixed = jax.nn.dot_product_attention(
        rotate(layer._query_norm(layer.q_einsum("btd,ndh->btnh", x))),
        rotate(layer._key_norm(key)),
        value,
        scale=layer.query_pre_attn_scalar,
        is_causal=True,
        local_window_size=(layer.sliding_window_size - 1, 0) if is_local else None,
        implementation="cudnn",
    )
    return None, layer.attn_vec_einsum("btnh,nhd->btd", mixed)


def build(args, name):
    from gemma import gm

    policy = POLICIES[name]
    config = gm.nn.Gemma3_1B.config
    config = dataclasses.replace(config, attention_types=config.attention_types[: args.layers])
    model = gm.nn.Gemma3_1B(config=config, dtype=jnp.float32 if policy else jnp.bfloat16)
    tx = optax.adamw(1e-5)
    if policy:
        model = mpjax.with_policy(model, policy)
        tx = mpjax.optimizer(tx, moments="int8") if name == "mpjax-compact" else mpjax.optimizer(tx)

    def init():
        params = model.init(jax.random.key(0), jnp.ones((1, 8), int))["params"]
        return params, tx.init(params)

    def step(state, batch):
        (params, opt_state), (tokens, targets, mask) = state, batch

        def loss_fn(params):
            is_cudnn = name == "own-cudnn"
            with nn.intercept_methods(cudnn_attention) if is_cudnn else contextlib.nullcontext():
                logits = model.apply({"params": params}, tokens).logits.astype(jnp.float32)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
            return (losses * mask).sum() / mask.sum()

        both = mpjax.value_and_grad(loss_fn, opt_state) if policy else jax.value_and_grad(loss_fn)
        loss, grads = both(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    shaped = functools.partial(jax.ShapeDtypeStruct, (args.batch, args.tokens))
    return init, step, (shaped(jnp.int32), shaped(jnp.int32), shaped(jnp.bool))


def main():
    parser = other_code.parser(__doc__, POLICIES, layers=26)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    args = other_code.parse(parser)
    other_code.stub("gemma.gm.ckpts", "gemma.gm.text", "grain", "kauldron.typing")
    # JAX asks an attached GPU whether cuDNN takes a head size of 256. Answer as an H100 does.
    check = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
    with mock.patch(check, lambda capability: float(capability) <= 9):
        other_code.measure(args, "gemma", functools.partial(build, args))


if __name__ == "__main__":
    main()
