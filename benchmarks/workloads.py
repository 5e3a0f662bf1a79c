"""Each benchmark model with the shapes of its inputs: at full size, and then for a CPU."""

import functools

import jax
import jax.numpy as jnp
import nnx_models
from flax import nnx
from models import GPT, GRU, LSTM, Decoder, DeepLlama, Llama, ResNet, UNet, ViT
from published import LLAMA_1B, LLAMA_8B, NEMO_12B, QWEN, SMALL, Published


def on_tokens(model, size, *shape):
    tokens = jax.ShapeDtypeStruct(shape, jnp.int32)
    return functools.partial(model, *size), tokens, tokens


def on_images(model, size, batch, pixels):
    images = jax.ShapeDtypeStruct((batch, pixels, pixels, 3), jnp.float32)
    return functools.partial(model, *size), images, jax.ShapeDtypeStruct((batch,), jnp.int32)


def published(sizes, rows, *shape, window=None):
    small = on_tokens(Published, (SMALL, rows, window and 128), 4, 512)
    return on_tokens(Published, (sizes, rows, window), *shape), small


def nnx_llama(*arguments):
    return nnx_models.Llama(*arguments, nnx.Rngs(0))


MODELS = {
    "gpt": (on_tokens(GPT, (4, 768, 8192), 16, 512), on_tokens(GPT, (2, 512, 2048), 4, 128)),
    "llama": (on_tokens(Llama, (4, 2048, 8192), 2, 2048), on_tokens(Llama, (2, 512, 2048), 2, 256)),
    "wide": (on_tokens(Llama, (2, 4096, 8192), 8, 2048), on_tokens(Llama, (1, 1024, 2048), 2, 128)),
    "deep": (
        on_tokens(DeepLlama, (32, 1024, 8192), 32, 1024),
        on_tokens(DeepLlama, (4, 512, 2048), 2, 128),
    ),
    "nnx": (
        on_tokens(nnx_llama, (4, 768, 8192), 16, 512),
        on_tokens(nnx_llama, (2, 512, 2048), 4, 128),
    ),
    "qwen": published(QWEN, "full", 4, 4096),
    "llama1b": published(LLAMA_1B, "full", 4, 4096),
    "llama8b": published(LLAMA_8B, "full", 2, 4096),
    "nemo12b": published(NEMO_12B, "full", 1, 4096),
    "padded": published(LLAMA_1B, "padded", 4, 4096),
    "packed": published(LLAMA_1B, "packed", 4, 4096),
    "windowed": published(LLAMA_1B, "full", 1, 16384, window=1024),
    "vit": (on_images(ViT, (4, 768), 64, 256), on_images(ViT, (2, 384), 8, 128)),
    "resnet": (
        on_images(ResNet, ((2, 2, 2, 1), 64), 64, 224),
        on_images(ResNet, ((1, 1, 1), 32), 8, 64),
    ),
    "unet": (on_images(UNet, (), 32, 64), on_images(UNet, (), 2, 32)),
    "decoder": (on_images(Decoder, (), 32, 32), on_images(Decoder, (), 2, 8)),
    "lstm": (on_tokens(LSTM, (), 256, 70), on_tokens(LSTM, (), 16, 12)),
    "gru": (on_tokens(GRU, (), 512, 50), on_tokens(GRU, (), 16, 12)),
}
_WITHOUT_ATTENTION = {"resnet", "unet", "decoder", "lstm", "gru"}
# These are too long for attention that is not fused.
_PUBLISHED = {"qwen", "llama1b", "llama8b", "nemo12b", "padded", "packed", "windowed"}
_WITH_WIDE_LAYERS = {"llama", "wide", "llama8b"}  # those on which fp8 is measured


def applies(contender, model, has_cudnn):
    """Whether the contender runs there, and differs from the one without its option."""
    if model not in _PUBLISHED and any(x in contender for x in ("chunked", "master", "lean")):
        return False
    unsuited = _WITHOUT_ATTENTION if "fused" in contender else _PUBLISHED
    if model in unsuited and "fast" not in contender:
        return False
    if contender.startswith("hand") and "fused" in contender and (model == "nnx" or not has_cudnn):
        return False
    if contender == "hand-fp8-fused" and model in _PUBLISHED:
        return False  # their scan does not carry Flax's fp8 state
    return "fp8" not in contender or model in _WITH_WIDE_LAYERS


def workload(name, small):
    """Returns `build(dtype)`, and the shapes of the inputs and labels."""
    return MODELS[name][small]
