"""Loading PyTorch checkpoints from Hugging Face into Flax models, without PyTorch."""

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def tensors(name):
    return load_file(hf_hub_download(name, "model.safetensors"))


def params_like(shapes, tensors):
    """The parameters of a `transformers` Flax model, from the tensors of its PyTorch twin."""
    params = {}
    for path, expected in flatten_dict(shapes).items():
        *module, leaf = path
        tensor = tensors[".".join([*module, "bias" if leaf == "bias" else "weight"])]
        params[path] = jnp.asarray(tensor.T if leaf == "kernel" else tensor)
        assert params[path].shape == expected.shape, path
    return unflatten_dict(params)


def accept_numpy_names_in_clip():
    """FlaxT5 calls `jnp.clip(a_max=...)`, which JAX no longer takes."""
    clip = jnp.clip
    jnp.clip = lambda x, min=None, max=None, a_min=None, a_max=None: clip(
        x, min if a_min is None else a_min, max if a_max is None else a_max
    )
