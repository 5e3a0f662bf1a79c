"""The benchmark models. `dtype=None` is plain fp32; a half `dtype` is the by-hand baseline."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x, mask):
        width = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        x = x + nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)(y, mask=mask)
        y = nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(width, dtype=self.dtype)(nn.gelu(y))


class GPT(nn.Module):
    layers: int
    width: int
    vocab: int
    dtype: Any = None
    block: Any = Block

    @nn.compact
    def __call__(self, tokens):
        length = tokens.shape[1]
        x = nn.Embed(self.vocab, self.width, dtype=self.dtype)(tokens)
        x = x + nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        mask = nn.make_causal_mask(tokens, dtype=bool)
        for _ in range(self.layers):
            x = self.block(self.width // 64, self.dtype)(x, mask)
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


class LlamaBlock(nnx.Module):
    def __init__(self, width, dtype, rngs):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=dtype, rngs=rngs)

        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            width // 64,
            width,
            use_bias=False,
            decode=False,
            dtype=dtype,
            keep_rngs=False,
            rngs=rngs,
        )
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.gate, self.up = linear(width, 3 * width), linear(width, 3 * width)
        self.down = linear(3 * width, width)

    def __call__(self, x, mask):
        x = x + self.attention(self.attention_norm(x), mask=mask)
        y = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y))


class Llama(nnx.Module):
    """A scanned and rematerialised transformer with RMSNorm and SwiGLU."""

    def __init__(self, layers, width, vocab, dtype, rngs):
        self.embed = nnx.Embed(vocab, width, dtype=dtype, rngs=rngs)
        keys = jax.random.split(rngs(), layers)
        self.blocks = nnx.vmap(lambda key: LlamaBlock(width, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(width, vocab, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, tokens):
        mask = nnx.make_causal_mask(tokens, dtype=bool)
        layer = nnx.remat(lambda x, block: block(x, mask), prevent_cse=False)
        scan = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(self.norm(scan(self.embed(tokens), self.blocks)))


def workload(name, small):
    """Returns `build(dtype)`, and the shapes of the inputs and labels."""
    shape = jax.ShapeDtypeStruct
    if name == "resnet":
        images = shape((8, 64, 64, 3) if small else (64, 224, 224, 3), jnp.float32)
        size = ((1, 1, 1), 32) if small else ((2, 2, 2, 1), 64)
        return functools.partial(ResNet, *size), images, shape(images.shape[:1], jnp.int32)
    tokens = shape((4, 128) if small else (16, 512), jnp.int32)
    size = (2, 512, 2048) if small else (4, 768, 8192)
    if name == "gpt":
        return functools.partial(GPT, *size), tokens, tokens
    return lambda dtype: Llama(*size, dtype, nnx.Rngs(0)), tokens, tokens
