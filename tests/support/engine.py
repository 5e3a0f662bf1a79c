"""Small programs for the engine's passes, and ways to watch or switch off one of them."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from mpjax._src import pipeline
from mpjax._src.fused_loss import rewrite as fused_loss_rewrite
from mpjax._src.ir import evaluation, regions
from mpjax._src.ir.graph import Place
from mpjax._src.rewrite import editor
from support.helpers import (
    dense,
    normal,
)

BF16, FP16 = "mixed_bfloat16", "mixed_float16"
ALL_HALF = "mixed_bfloat16,activations=half"
KEY = jax.random.key(0)
W, X = dense(0, 16, 16), normal(1, 512, 16)
KERNEL, IMAGES = normal(2, 8, 8, 3, 3, std=0.1), normal(3, 4, 8, 16, 16)


@contextlib.contextmanager
def without(name):
    kept = tuple(each for each in pipeline.PASSES if each.name != name)
    assert len(kept) == len(pipeline.PASSES) - 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "PASSES", kept)
        yield


def outcomes(name, fn, *args):
    """For each place that a pass considered: `None` if it fired, or else its reason."""
    with regions.deferring():
        jaxpr = evaluation.trace(lambda: fn(*args)).jaxpr
    notes = editor.Rewriter(pipeline.PASSES, regions.deferring)(jaxpr, Place()).notes
    return [note.reason for note in notes if note.name == name]


def gradients(fn, *args):
    def loss(*args):
        out = fn(*args)
        return jnp.sum(out * normal(9, *out.shape)), out

    return jax.jit(jax.grad(loss, tuple(range(len(args))), has_aux=True))(*args)


def conv(x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME")


def norm(x, axis=-1):
    return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 1e-6)


def mlp(w, x):
    return jax.nn.gelu(x @ w + w[0]) @ w


def relu_layers(w, x):
    return jax.nn.relu(jax.nn.relu(x @ w + w[0]) @ w + w[1]) @ w


def pooled(kernel, x):
    hidden = jax.nn.relu(conv(x, kernel))
    return conv(
        lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"), kernel
    )


def attention(softmax):
    return lambda w, x: softmax(jnp.inner(x @ w, x) / 4) @ x


def conv_stream(kernel, x, step=lambda branch: branch):
    stream = conv(x, kernel)
    for _ in range(4):
        stream = stream + step(conv(norm(stream, 1), kernel))
    return conv(norm(stream, 1), kernel)


def block(w, x):
    return x + norm(x) @ w


def dense_stream(w, x):
    return norm(block(w, block(w, block(w, block(w, x @ w))))) @ w


def scanned_stream(w, x):
    layer = jax.checkpoint(lambda x, w: (block(w, x), None))
    return norm(lax.scan(layer, x @ w, jnp.stack([w] * 6))[0]) @ w


def checkpointed_stream(w, x):
    layer = jax.checkpoint(block)
    return layer(w, layer(w, layer(w, layer(w, x @ w)))) @ w


CAUSAL = jnp.tri(512, dtype=bool)
KEPT = jax.random.bernoulli(KEY, 0.9, (512, 512))


def fuse_small_losses(monkeypatch, least_logits):
    """Lets `loss=fused` take layers that are too small to gain from it."""
    monkeypatch.setattr(fused_loss_rewrite, "MIN_LOGITS", least_logits)
    monkeypatch.setattr(fused_loss_rewrite, "_no_gain", lambda *_: None)
