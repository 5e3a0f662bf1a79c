"""Models from `transformers`, which hard-code `dtype=float32`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from support.helpers import HALF_POLICIES, SHORT, TOLERANCE, dtypes_used, relative_error

import mpjax

IDS = jnp.asarray(np.random.RandomState(0).randint(0, 100, (4, 16)))
ONES, POSITIONS = jnp.ones_like(IDS), jnp.broadcast_to(jnp.arange(16), IDS.shape)
MODELS = {
    "bert": (
        transformers.FlaxBertForMaskedLM,
        transformers.BertConfig(100, 32, 2, 2, 64, initializer_range=0.1),
        (IDS, ONES, 0 * ONES, POSITIONS, None),
    ),
    "gpt2": (
        transformers.FlaxGPT2LMHeadModel,
        transformers.GPT2Config(100, 16, 32, 2, 2, initializer_range=0.1),
        (IDS, ONES, POSITIONS),
    ),
    "t5": (
        transformers.FlaxT5ForConditionalGeneration,
        transformers.T5Config(100, 32, 16, 64, 2, num_heads=2),
        (IDS, ONES, IDS, ONES),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_matmul_is_half_and_no_less_accurate_than_the_dtype_switch(name, monkeypatch):
    clip = jnp.clip  # FlaxT5 passes `a_max`, which JAX no longer takes
    monkeypatch.setattr(
        jnp,
        "clip",
        lambda *args, a_max=None, **kw: (
            clip(*args, **kw) if a_max is None else clip(*args, max=a_max)
        ),
    )
    cls, config, inputs = MODELS[name]
    module = cls(config, _do_init=False).module
    variables = jax.jit(module.init)(jax.random.key(0), *inputs)

    def logits(module, variables):
        return module.apply(variables, *inputs).logits

    def run(module):
        return jax.jit(functools.partial(logits, module))(variables)

    expected = run(module)
    if jax.default_backend() != "tpu":  # which takes no sequences this short
        fused = mpjax.with_policy(module, "mixed_bfloat16,attention=fused")
        reasons = [reason for _, reason in mpjax.audit(logits, fused, variables).attention]
        assert reasons == [None] * (6 if name == "t5" else 2)
        assert relative_error(run(fused), expected) < TOLERANCE["mixed_bfloat16"]
    for policy in HALF_POLICIES:
        converted = mpjax.with_policy(module, policy)
        by_hand = module.clone(dtype=mpjax.get_policy(policy).compute_dtype)
        step = jax.grad(lambda v, m=converted: jnp.square(logits(m, v)).sum())
        assert dtypes_used(step, variables) == {SHORT[policy]}
        assert relative_error(run(converted), expected) <= relative_error(run(by_hand), expected)
