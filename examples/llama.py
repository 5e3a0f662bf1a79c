"""A plain NNX Llama with a KV cache, loaded from Hugging Face. It knows nothing of mpjax."""

import json
import pathlib

import jax
import jax.numpy as jnp
import pretrained
from flax import nnx
from huggingface_hub import hf_hub_download


def rotate(x, positions, base):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * base ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Linear(nnx.Module):
    """Its adapter, if it is given one, computes in fp32."""

    def __init__(self, kernel):
        self.kernel, self.adapter = nnx.Param(kernel), nnx.data(None)

    def __call__(self, x):
        y = x @ self.kernel[...]
        return y if self.adapter is None else (y + self.adapter(x)).astype(y.dtype)


class Norm(nnx.Module):
    def __init__(self, scale, epsilon):
        self.scale, self.epsilon = nnx.Param(scale), epsilon

    def __call__(self, x):
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.epsilon)
        return (wide * self.scale[...]).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config, weight):
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.base = config["rope_theta"]
        self.query, self.key, self.value, self.out = (
            Linear(weight(f"self_attn.{name}_proj").mT) for name in "qkvo"
        )
        self.gate, self.up, self.down = (
            Linear(weight(f"mlp.{name}_proj").mT) for name in ("gate", "up", "down")
        )
        self.attention_norm, self.mlp_norm = (
            Norm(weight(f"{name}_layernorm"), config["rms_norm_eps"])
            for name in ("input", "post_attention")
        )
        self.keys = self.values = nnx.data(None)

    def __call__(self, x, start, is_token):
        y, positions = self.attention_norm(x), start + jnp.arange(x.shape[1])
        q, k, v = (
            project(y).reshape(*x.shape[:2], -1, self.head_size)
            for project in (self.query, self.key, self.value)
        )
        q, k = rotate(q, positions, self.base), rotate(k, positions, self.base)
        if self.keys is not None:
            k = self.keys[...] = jax.lax.dynamic_update_slice_in_dim(self.keys[...], k, start, 1)
            v = self.values[...] = jax.lax.dynamic_update_slice_in_dim(
                self.values[...], v, start, 1
            )
        mask = jnp.arange(k.shape[1]) <= positions[:, None]
        if is_token is not None:
            mask &= is_token[:, None, None, :]
        x += self.out(jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape))
        y = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class Llama(nnx.Module):
    """Its layers are stacked and scanned, and its embedding is its output layer too."""

    def __init__(self, name):
        config = json.loads(pathlib.Path(hf_hub_download(name, "config.json")).read_text())
        tensors, depth = pretrained.tensors(name), config["num_hidden_layers"]

        def stacked(part):
            return jnp.stack([tensors[f"model.layers.{n}.{part}.weight"] for n in range(depth)])

        self.table = nnx.Param(jnp.asarray(tensors["model.embed_tokens.weight"]))
        self.layers = Layer(config, stacked)
        self.norm = Norm(jnp.asarray(tensors["model.norm.weight"]), config["rms_norm_eps"])

    def __call__(self, tokens, start=0, is_token=None):
        """`is_token` is false for the keys that are padding."""
        scan = nnx.scan(
            lambda x, layer: layer(x, start, is_token), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        x = self.norm(scan(self.table[...][tokens], self.layers))
        return jnp.matmul(x, self.table[...].T, preferred_element_type=jnp.float32)

    def add_adapters(self, rank, rngs):
        def adapters(depth, inputs, outputs):
            make = nnx.vmap(lambda key: nnx.LoRA(inputs, rank, outputs, rngs=nnx.Rngs(key)))
            return make(jax.random.split(rngs(), depth))

        for linear in (self.layers.query, self.layers.value, self.layers.down):
            linear.adapter = adapters(*linear.kernel.shape)

    def init_cache(self, batch, length, dtype):
        depth, _, width = self.layers.key.kernel.shape
        shape = depth, batch, length, width // self.layers.head_size, self.layers.head_size
        self.layers.keys, self.layers.values = (nnx.Cache(jnp.zeros(shape, dtype)) for _ in "kv")
