"""Checks that read the lowered program, and so do not rely on mpjax's own reports."""

import collections
import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

HALF_POLICIES = ["mixed_bfloat16", "mixed_float16"]
SHORT = {"mixed_bfloat16": "bf16", "mixed_float16": "f16", "float32": "f32"}
TOLERANCE = {"mixed_bfloat16": 5e-2, "mixed_float16": 1e-2}

_MATMUL = re.compile(
    r"(dot_general|convolution|ragged_dot)\b.*: "
    r"\(tensor<([^>]*>?)>, tensor<([^>]*>?)>[^)]*\) -> tensor<([^>]*>?)>"
)
Matmul = collections.namedtuple("Matmul", "op lhs rhs result")


def require_devices(count):
    if jax.device_count() < count:
        pytest.skip(f"it needs {count} devices")


def make_mesh(shape, *args, **kwargs):
    require_devices(math.prod(shape))
    return jax.make_mesh(shape, *args, **kwargs)


def lowered_matmuls(fn, *args, platform=None):
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=platform and (platform,))
    return [
        Matmul(op, *(re.sub(r"^([\d?]+x)*", "", t) for t in types))
        for op, *types in _MATMUL.findall(lowered.as_text())
    ]


def operand_dtypes(fn, *args):
    """The operand dtype of each matmul, in the order of the lowered program."""
    found = lowered_matmuls(fn, *args)
    assert all(m.lhs == m.rhs for m in found), found
    return [m.lhs for m in found]


def dtypes_used(fn, *args):
    return set(operand_dtypes(fn, *args))


def relative_error(actual, expected):
    actual, expected = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    distance = np.linalg.norm(actual - expected)
    if np.isnan(distance):  # which the `max` of several errors would skip
        return np.inf
    return distance / np.linalg.norm(expected)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(jnp.asarray(a).dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def leaf_dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree)}


def normal(seed, *shape, std=1.0):
    return jnp.asarray(std * np.random.RandomState(seed).randn(*shape), jnp.float32)


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listen(event, _duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def dense(seed, inputs, outputs):
    return normal(seed, inputs, outputs, std=inputs**-0.5)


def matmul_lines(fn, *args, platform="cpu"):
    text = jax.jit(lambda *a: fn(*a)).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


def residuals(fn, *args):
    """What the forward pass keeps for the backward pass, beyond the arguments themselves."""

    def kept(*args):
        given = set(map(id, jax.tree.leaves(args)))
        return [x for x in jax.tree.leaves(jax.vjp(fn, *args)[1]) if id(x) not in given]

    return jax.eval_shape(kept, *args)


def saved_bytes(fn, *args):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in residuals(fn, *args))
