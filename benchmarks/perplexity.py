"""The perplexity of pretrained GPT-2 in fp32, bf16 and fp8. Run it with `examples` on PYTHONPATH.

GPT-2 is too narrow to gain from fp8, so here every layer counts as wide.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
import text
import transformers

import mpjax
from mpjax._src.fp8 import quantization

NAME, WINDOWS, LENGTH = "openai-community/gpt2", 16, 512


def loss(params, model, window):
    x, y = window[None, :-1], window[None, 1:]
    logits = model.apply({"params": params}, x, jnp.ones_like(x), jnp.arange(LENGTH)[None]).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def load():
    config = transformers.AutoConfig.from_pretrained(NAME)
    gpt2 = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)
    tensors = {f"transformer.{name}": each for name, each in pretrained.tensors(NAME).items()}
    params = pretrained.params_like(gpt2.params_shape_tree, tensors)
    return gpt2.module, params, transformers.AutoTokenizer.from_pretrained(NAME)


def main():
    quantization.MIN_WIDTH = 0
    module, params, tokenizer = load()
    tokens = tokenizer(text.load(), verbose=False).input_ids
    windows = np.reshape(tokens[: WINDOWS * (LENGTH + 1)], (WINDOWS, -1))
    for policy in ("float32", "mixed_bfloat16", "mixed_float8"):
        model = mpjax.with_policy(module, policy)
        run = jax.jit(
            lambda params, window, model=model: loss(params, model, window),
            compiler_options={"xla_allow_excess_precision": False},
        )
        perplexity = np.exp(np.mean([run(params, window) for window in windows]))
        share = mpjax.audit(loss, jax.eval_shape(lambda: params), model, windows[0]).float8_share
        print(f"{policy}: perplexity {perplexity:.2f}, with {share:.1%} of the FLOPs in fp8")


if __name__ == "__main__":
    main()
