"""The Linen benchmark models. `dtype=None` is fp32; a half `dtype` is the by-hand baseline.

The transformers take `fused`, which edits cuDNN's attention into them. The Llama also takes `dot`,
Flax's fp8 matmul for the layers of its blocks.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


def cudnn_attention(is_causal, query, key, value, **_):
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation="cudnn"
    )


class Block(nn.Module):
    heads: int
    dtype: Any
    fused: bool = False

    @nn.compact
    def __call__(self, x, mask=None):
        width = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        attend = functools.partial(cudnn_attention, mask is not None)
        attend = attend if self.fused else nn.dot_product_attention
        x = x + nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype, attention_fn=attend)(
            y, mask=mask
        )
        y = nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(width, dtype=self.dtype)(nn.gelu(y))


class GPT(nn.Module):
    layers: int
    width: int
    vocab: int
    dtype: Any = None
    block: Any = Block
    fused: bool = False

    @nn.compact
    def __call__(self, tokens):
        length = tokens.shape[1]
        x = nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens)
        x = x + nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        mask = nn.make_causal_mask(tokens, dtype=bool)
        for _ in range(self.layers):
            x = self.block(self.width // 64, self.dtype, self.fused)(x, mask)
        return nn.Dense(self.vocab, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


class ResNet(nn.Module):
    stages: tuple[int, ...]
    width: int
    dtype: Any = None
    train: bool = True

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=not self.train, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(conv_norm(x, self.width, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            features = self.width * 2**stage
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                y = nn.relu(conv_norm(x, features, 1))
                y = conv_norm(nn.relu(conv_norm(y, features, 3, stride)), 4 * features, 1)
                if x.shape != y.shape:
                    x = conv_norm(x, 4 * features, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


class ViT(nn.Module):
    layers: int
    width: int
    dtype: Any = None
    fused: bool = False

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(self.width, (16, 16), 16, dtype=self.dtype)(images).reshape(
            len(images), -1, self.width
        )
        x = x + self.param("position", nn.initializers.normal(), x.shape[1:]).astype(x.dtype)
        for _ in range(self.layers):
            x = Block(self.width // 64, self.dtype, self.fused)(x)
        return nn.Dense(1000, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x).mean(1))


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def grouped_attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, jnp.repeat(k, 4, 2)) * 128**-0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), jnp.repeat(v, 4, 2))


class LlamaBlock(nn.Module):
    """Rotary positions, grouped queries, SwiGLU, and attention written out with einsum."""

    dtype: Any
    fused: bool
    dot: Any = None

    @nn.compact
    def __call__(self, x):
        batch, length, width = x.shape
        linear = functools.partial(
            nn.Dense, use_bias=False, dtype=self.dtype, dot_general_cls=self.dot
        )
        y = nn.RMSNorm(dtype=self.dtype)(x)
        q, k, v = (
            linear(n)(y).reshape(batch, length, -1, 128) for n in (width, width // 4, width // 4)
        )
        attend = functools.partial(cudnn_attention, True) if self.fused else grouped_attention
        y = attend(rotate(q), rotate(k), v)
        x = x + linear(width)(y.reshape(x.shape))
        y = nn.RMSNorm(dtype=self.dtype)(x)
        return x + linear(width)(nn.silu(linear(7 * width // 2)(y)) * linear(7 * width // 2)(y))


class Llama(nn.Module):
    layers: int
    width: int
    vocab: int
    dtype: Any = None
    fused: bool = False
    dot: Any = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens)
        for _ in range(self.layers):
            x = LlamaBlock(self.dtype, self.fused, self.dot)(x)
        return nn.Dense(self.vocab, use_bias=False, dtype=self.dtype)(
            nn.RMSNorm(dtype=self.dtype)(x)
        )


class DeepLlama(Llama):
    """Scanned and rematerialised, as large models are trained."""

    @nn.compact
    def __call__(self, tokens):
        layer = nn.remat(lambda block, x, _: (block(x), None), prevent_cse=False)
        stack = nn.scan(
            layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = stack(
            LlamaBlock(self.dtype, self.fused, self.dot),
            nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens),
            None,
        )
        return nn.Dense(self.vocab, use_bias=False, dtype=self.dtype)(
            nn.RMSNorm(dtype=self.dtype)(x)
        )


class UNet(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, x):
        def conv(x, n, size=3, stride=1):
            return nn.Conv(n, (size, size), stride, dtype=self.dtype)(x)

        def act(x):
            return nn.silu(nn.GroupNorm(dtype=self.dtype)(x))

        def block(x, n):
            y = conv(act(x), n) + nn.Dense(n, dtype=self.dtype)(time)[:, None, None]
            return conv(act(y), n) + (x if x.shape[-1] == n else conv(x, n, 1))

        time = jnp.sin(x[:, 0, 0, :1] * jnp.arange(128))
        skip = block(block(conv(x, 128), 128), 128)
        x = block(conv(skip, 256, stride=2), 256)
        x = jax.image.resize(x, (*skip.shape[:-1], 256), "nearest")
        x = block(jnp.concatenate([x, skip], -1), 128)
        return nn.Dense(1000, dtype=self.dtype)(act(x).mean((1, 2)))


class Decoder(nn.Module):
    """An image decoder, whose residual sums are scaled to keep their variance."""

    dtype: Any = None

    @nn.compact
    def __call__(self, x):
        def conv(x, n):
            return nn.Conv(n, (3, 3), dtype=self.dtype)(x)

        def act(x):
            return nn.silu(nn.GroupNorm(16, dtype=self.dtype)(x))

        for stage, n in enumerate((256, 128, 64)):
            x = conv(x.repeat(2, 1).repeat(2, 2) if stage else x, n)
            for _ in range(2):
                y = conv(act(conv(act(x), n)), n)
                x = (x + y) * 0.5**0.5
        return nn.Dense(1000, dtype=self.dtype)(act(x).mean((1, 2)))


class LSTM(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(4096, 1024, dtype=self.dtype)(tokens)
        carry = (jnp.zeros((len(x), 1024), x.dtype),) * 2
        x = nn.RNN(nn.OptimizedLSTMCell(1024, dtype=self.dtype))(x, initial_carry=carry)
        return nn.Dense(4096, dtype=self.dtype)(x)


class GRU(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(4096, 512, dtype=self.dtype)(tokens)
        start = jnp.zeros((len(x), 512), x.dtype)
        for _ in range(2):
            x = nn.RNN(nn.GRUCell(512, dtype=self.dtype))(x, initial_carry=start)
        return nn.Dense(4096, dtype=self.dtype)(x)
