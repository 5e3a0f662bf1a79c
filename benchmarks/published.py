"""Decoders with the sizes of published models, scanned and rematerialised as those are trained."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from models import rotate


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    vocab: int
    is_tied: bool = True


LLAMA_1B = Sizes(16, 2048, 32, 8, 64, 8192, 128256)  # Llama 3.2 1B
QWEN = Sizes(28, 1024, 16, 8, 128, 3072, 151936)  # Qwen3 0.6B
LLAMA_8B = Sizes(32, 4096, 32, 8, 128, 14336, 128256, is_tied=False)  # Llama 3 8B
NEMO_12B = Sizes(40, 5120, 32, 8, 128, 14336, 131072, is_tied=False)  # Mistral NeMo 12B
SMALL = Sizes(2, 256, 4, 2, 64, 768, 32768)
CHUNKS = 8


def by_example(x):
    is_sharded = jax.sharding.get_abstract_mesh().size > 1
    return jax.lax.with_sharding_constraint(x, jax.P("chips")) if is_sharded else x


@jax.custom_gradient
def chunked_loss(features, kernel, labels):
    """The mean cross-entropy in chunks of positions, as with MaxText's `num_vocab_tiling=8`.

    The kernel is gathered once. Each chunk gives its gradients at once, so no matmul is repeated.
    """
    if jax.sharding.get_abstract_mesh().size > 1:
        kernel = jax.lax.with_sharding_constraint(kernel, jax.P())

    def share(features, kernel, labels):
        logits = by_example(features @ kernel).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() / CHUNKS

    def add_chunk(total, chunk):
        loss, (of_features, of_kernel) = jax.value_and_grad(share, (0, 1))(
            chunk[0], kernel, chunk[1]
        )
        return total + of_kernel, (loss, of_features)

    def split(x):
        return x.reshape(len(x), CHUNKS, -1, *x.shape[2:]).swapaxes(0, 1)

    chunks = split(features), split(labels)
    of_kernel, (losses, of_chunks) = jax.lax.scan(add_chunk, jnp.zeros_like(kernel), chunks)
    gradients = of_chunks.swapaxes(0, 1).reshape(features.shape), of_kernel
    return losses.sum(), lambda g: (*((g * x).astype(x.dtype) for x in gradients), None)


class Block(nn.Module):
    sizes: Sizes
    window: int | None
    dtype: Any
    fused: bool
    dot: Any

    @nn.compact
    def __call__(self, x, allowed):
        """`allowed` is what the tokens add to the causal mask, or `None`."""
        sizes = self.sizes
        linear = functools.partial(
            nn.Dense, use_bias=False, dtype=self.dtype, dot_general_cls=self.dot
        )
        y = nn.RMSNorm(dtype=self.dtype)(x)
        q, k, v = (
            linear(heads * sizes.head_size)(y).reshape(*x.shape[:2], heads, -1)
            for heads in (sizes.heads, sizes.key_heads, sizes.key_heads)
        )
        y = (self.by_cudnn if self.fused else self.written_out)(rotate(q), rotate(k), v, allowed)
        x = x + linear(sizes.width)(y.reshape(*x.shape[:2], -1))
        y = nn.RMSNorm(dtype=self.dtype)(x)
        return x + linear(sizes.width)(nn.silu(linear(sizes.hidden)(y)) * linear(sizes.hidden)(y))

    def written_out(self, q, k, v, allowed):
        behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
        mask = (behind >= 0) & (behind < self.window) if self.window else behind >= 0
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        mask = mask if allowed is None else mask & allowed
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    def by_cudnn(self, q, k, v, allowed):
        shape = len(q), 1, q.shape[1], q.shape[1]
        return jax.nn.dot_product_attention(
            *(q, k, v),
            mask=None if allowed is None else jnp.broadcast_to(allowed, shape),
            is_causal=True,
            local_window_size=self.window and (self.window - 1, 0),
            implementation="cudnn",
        )


class Published(nn.Module):
    sizes: Sizes
    rows: str  # "full"; "padded" with token 0; or "packed" with documents that token 0 ends
    window: int | None
    dtype: Any = None
    fused: bool = False
    dot: Any = None

    @nn.compact
    def __call__(self, tokens, labels=None):
        """Returns the logits, or if there are labels the loss, which is computed in chunks."""
        document = jnp.cumsum(tokens == 0, -1)
        allowed = {
            "full": None,
            "padded": (tokens != 0)[:, None, None],
            "packed": (document[:, :, None] == document[:, None])[:, None],
        }[self.rows]
        layer = nn.remat(
            lambda block, x, allowed: (by_example(block(by_example(x), allowed)), None),
            prevent_cse=False,
        )
        stack = nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.sizes.layers,
        )
        embed = nn.Embed(self.sizes.vocab, self.sizes.width, dtype=self.dtype)
        block = Block(self.sizes, self.window, self.dtype, self.fused, self.dot)
        x = nn.RMSNorm(dtype=self.dtype)(stack(block, embed(tokens), allowed)[0])
        if labels is not None:
            is_tied, params = self.sizes.is_tied, self.variables["params"]
            kernel = embed.embedding.T if is_tied else params["Dense_0"]["kernel"]
            return chunked_loss(x, kernel.astype(x.dtype), labels)
        if self.sizes.is_tied:
            return by_example(embed.attend(x))
        return by_example(nn.Dense(self.sizes.vocab, use_bias=False, dtype=self.dtype)(x))
