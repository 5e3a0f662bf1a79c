"""The engine's work grows as the program does. It is counted in Python calls, not by a clock."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.engine import W, X

import mpjax
from mpjax._src import pipeline
from mpjax._src.ir import evaluation, regions
from mpjax._src.ir.graph import Place
from mpjax._src.rewrite import editor


def rolled_buffer(count, w, x):
    buffer = jnp.tanh(x @ w)
    for _ in range(count):
        row = jnp.tanh(buffer[:1] @ w)
        buffer = lax.dynamic_update_slice(jnp.roll(buffer, 1, 0), row, (0, 0))
    return jnp.tanh(buffer) @ w


def delay_line(count, w, x, wrap=lambda step: step):
    def step(line, _):
        return [jnp.tanh(line[-1] @ w + x), *line[:-1]], None

    return lax.scan(wrap(step), [jnp.zeros_like(x)] * 4 * count, length=3)[0][-1]


def checkpointed_delay_line(count, w, x):
    return delay_line(count, w, x, jax.checkpoint)


def long_chain_of_moves(count, w, x):
    hidden = total = x @ w
    for _ in range(4 * count):
        hidden = hidden[::-1]
        total = total * hidden
    return total @ w


def weights_that_are_read_later(count, w, x):
    for _ in range(count):
        weights = jax.nn.softmax((x @ w) @ x.T)
        x = weights @ x + weights[:, :1]
    return x


def shared_half_weight(count, w, x):
    w, x = w.astype(jnp.bfloat16), x.astype(jnp.bfloat16)
    for _ in range(2 * count):
        x = jnp.tanh(x @ w + w[0])
    return x


def calls_made(fn, count):
    converted = mpjax.autocast(fn, "mixed_bfloat16,attention=fused,activations=half")
    with regions.deferring():
        jaxpr = evaluation.trace(lambda: converted(count, W, X[:16])).jaxpr
    profile = cProfile.Profile()
    profile.runcall(editor.Rewriter(pipeline.PASSES, regions.deferring), jaxpr, Place())
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (rolled_buffer, 4),
        (delay_line, 4),
        (checkpointed_delay_line, 4),
        (long_chain_of_moves, 8),
        pytest.param(weights_that_are_read_later, 32, marks=pytest.mark.slow),
        (shared_half_weight, 4),
    ],
)
def test_four_times_the_program_is_four_times_the_work(fn, count):
    calls_made(fn, 1)  # fills the caches
    assert calls_made(fn, 4 * count) / calls_made(fn, count) < 4.4


def test_nested_loops_are_not_exponential():
    def nested(depth, w, x):
        if not depth:
            return jnp.tanh(x @ w)
        return lax.scan(lambda h, _: (nested(depth - 1, w, h + x), None), 0 * x, length=2)[0]

    calls_made(nested, 1)
    # Each loop's body is analysed once more for each loop around it.
    assert calls_made(nested, 6) / calls_made(nested, 3) < 4.4
