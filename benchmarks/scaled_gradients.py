"""The error of fp16 gradients under `mpjax.grad`, and under `jax.grad` for losses of any size.

The models are the small ones, with random weights. `--pretrained` adds GPT-2 on real text, and
needs `examples` on PYTHONPATH.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders import Contender
from train_step import random_batch
from workloads import MODELS, workload

import mpjax

_jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def small(name):
    """Returns the parameters, and what gives the loss under a policy."""
    build, x, y = workload(name, small=True)
    x, y = random_batch(0, x, y)
    params, rest, *_ = jax.jit(Contender("fp32", build).init)(x)

    def loss(model, params):
        logits, _ = model.apply({"params": params, **rest}, x, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return params, lambda policy: functools.partial(loss, mpjax.with_policy(build(None), policy))


def gpt2():
    import perplexity
    import text

    module, params, tokenizer = perplexity.load()
    ids = jnp.array([tokenizer(text.load()[:4000]).input_ids[:257]])
    inputs = ids[:, :-1], jnp.ones((1, 256), int), jnp.arange(256)[None]

    def loss(module, params):
        logits = module.apply({"params": params}, *inputs).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    return params, lambda policy: functools.partial(loss, mpjax.with_policy(module, policy))


def row(params, loss_under):
    exact = jax.jit(jax.grad(loss_under("float32")))(params)

    def error(grads):
        return float(optax.tree.norm(optax.tree.sub(grads, exact)) / optax.tree.norm(exact))

    @_jit
    def with_wrapper(params, state):
        return mpjax.grad(loss_under("mixed_float16"), state)(params)

    @_jit
    def plain(params, size):
        gradients = jax.grad(lambda p: size * loss_under("mixed_float16")(p))(params)
        return optax.tree.scale(1 / size, gradients)

    scales = (mpjax.with_loss_scaling(optax.identity(), initial_scale=2.0**n) for n in (15, 12, 9))
    by_wrapper = next(
        filter(np.isfinite, (error(with_wrapper(params, x.init(()))) for x in scales))
    )
    errors = by_wrapper, *(error(plain(params, 2.0**n)) for n in (0, -24, 24))
    return [f"{each:.2e}" for each in errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS)
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()
    names = (
        ["gpt", "llama", "vit", "resnet", "unet", "lstm"] if args.models is None else args.models
    )
    cases = {name: functools.partial(small, name) for name in names}
    print("| Model | mpjax.grad | jax.grad | Loss times 2^-24 | Loss times 2^24 |")
    for name, make in (cases | ({"GPT-2": gpt2} if args.pretrained else {})).items():
        print("|", " | ".join(map(str, (name, *row(*make())))), "|", flush=True)


if __name__ == "__main__":
    main()
