"""cuDNN's attention in plain JAX, with its limits. Where it promises nothing, this gives NaN."""

import jax.numpy as jnp

MOST_EXAMPLES = 2**16 - 1


def _logits(options, query, key, value, bias, lengths):
    (examples, queries, heads, _), keys = query.shape, key.shape[1]
    assert examples <= MOST_EXAMPLES and queries % 2 == keys % 2 == 0
    assert keys % 128 != 64
    assert query.dtype == key.dtype == value.dtype
    assert options.is_causal or options.window is None
    query, key, value = (
        jnp.repeat(x.astype(float), heads // x.shape[2], 2) for x in (query, key, value)
    )
    logits = options.scale * jnp.einsum("bqhd,bkhd->bhqk", query, key)
    if bias is not None:
        assert bias.shape[0] in (1, examples) and bias.shape[1] in (1, heads)
        assert bias.shape[2:] == (queries, keys)
        logits += bias
    behind, kept = jnp.arange(queries)[:, None] - jnp.arange(keys), True
    if options.is_causal:
        assert queries == keys
        kept = (behind >= 0) & (behind < (options.window or keys))
    if lengths is not None:
        kept &= jnp.arange(keys) < lengths[:, 1, None, None, None]
    return jnp.where(kept, logits, -jnp.inf), kept, query, key, value


def forward(options, training, *inputs):
    logits, *_, value = _logits(options, *inputs)
    top = logits.max(-1, keepdims=True)
    total = jnp.exp(logits - top).sum(-1, keepdims=True)
    logsumexp = jnp.where(top < -2e4, jnp.nan, top + jnp.log(total))  # of a row with no key
    result = jnp.einsum("bhqk,bkhd->bqhd", jnp.exp(logits - logsumexp), value)
    return [result.astype(inputs[0].dtype), logsumexp[..., 0]][: 1 + training]


def backward(options, bias_grad, *arrays):
    inputs, (logsumexp, result, cotangent) = arrays[:5], (x.astype(float) for x in arrays[5:])
    logits, kept, query, key, value = _logits(options, *inputs)
    weights = jnp.exp(logits - logsumexp[..., None])
    mean = jnp.einsum("bqhd,bqhd->bhq", result, cotangent)[..., None]
    of_logits = weights * (jnp.einsum("bqhd,bkhd->bhqk", cotangent, value) - mean)
    gradients = [
        options.scale * jnp.einsum("bhqk,bkhd->bqhd", of_logits, key),
        options.scale * jnp.einsum("bhqk,bqhd->bkhd", of_logits, query),
        jnp.einsum("bhqk,bqhd->bkhd", weights, cotangent),
    ]
    gradients = [
        each.reshape(*x.shape[:3], -1, x.shape[3]).sum(3)
        for each, x in zip(gradients, inputs, strict=False)
    ]
    if (lengths := inputs[4]) is not None:
        is_key = jnp.arange(key.shape[1]) < lengths[:, 1, None]
        gradients[1:] = [jnp.where(is_key[..., None, None], x, jnp.nan) for x in gradients[1:]]
    if bias_grad:
        assert inputs[3].shape[1] == query.shape[2]
        of_bias = jnp.where(kept, of_logits, jnp.nan)
        gradients.append(of_bias if len(inputs[3]) > 1 else of_bias.sum(0, keepdims=True))
    return [each.astype(inputs[0].dtype) for each in gradients]
