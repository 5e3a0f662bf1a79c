"""Converting one call: trace it, run the passes, warn of fallbacks, and evaluate the result."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TypeVar

import jax

from mpjax._src import fp16
from mpjax._src.attention import mask_tests, masks_in_calls
from mpjax._src.attention import rewrite as attention_rewrite
from mpjax._src.compat import jax_internals
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.fused_loss import rewrite as fused_loss_rewrite
from mpjax._src.ir import evaluation, regions, tables
from mpjax._src.ir.graph import Place
from mpjax._src.passes import (
    bodies,
    boundaries,
    caches,
    cotangents,
    loop_weights,
    matmuls,
    pools,
    precision,
    remat,
    repeats,
    selections,
    softmax,
    stacks,
    streams,
    sums,
)
from mpjax._src.rewrite import eager, editor
from mpjax._src.rewrite.editor import Pass
from mpjax._src.util.dtypes import is_float

# The passes, in the order in which they run. Each one's module docstring has a small example.
PASSES = (
    Pass("precision", precision.run, is_essential=True),
    Pass("masks_in_calls", masks_in_calls.run),
    Pass("attention", attention_rewrite.run),
    Pass("loss", fused_loss_rewrite.run),
    Pass("caches", caches.run, in_rules=False),
    Pass("sums", sums.run, when_eager=False),
    Pass("stacks", stacks.run),
    Pass("repeats", repeats.run, when_eager=False),
    Pass("boundaries", boundaries.run),
    Pass("streams", streams.run),
    Pass("selections", selections.run, in_rules=False),
    Pass("pools", pools.run, in_rules=False, when_eager=False),
    Pass("softmax", softmax.run, in_rules=False),
    Pass("cotangents", cotangents.run, in_rules=False, when_eager=False),
    Pass("bodies", bodies.run, is_essential=True),  # runs all of these on each nested jaxpr
    Pass("mask_tests", mask_tests.run, in_rules=False, when_eager=False),
    Pass("quantize", fp8_rewrite.run, is_essential=True),
    Pass("matmuls", matmuls.run, is_essential=True),
    Pass("loop_weights", loop_weights.run, in_rules=False, when_eager=False),
    Pass("remat", remat.run, in_rules=False, when_eager=False),
)

T = TypeVar("T")

_cache: editor.Cache = weakref.WeakKeyDictionary()


def run(
    call: Callable[[], T],
    *,
    context: editor.Context = contextlib.nullcontext,
    upcast_by_grad: Mapping[int, set[object] | None] = MappingProxyType({}),
    is_part: bool = False,
) -> T:
    """Returns `call()`, with the equations under each policy converted as that policy asks.

    Args:
      call: runs the model. Any array it makes and does not return is lost.
      context: entered around `call`, and again around derivative rules that JAX traces later.
      upcast_by_grad: has the id of each array that `mpjax.grad` upcast from half. If it will
        round the array's gradient to bf16, the id maps to a set, to which `call` is added if it
        rounds its own part of that gradient.
      is_part: whether the policy also covers other calls. If so, there is no warning for an option
        that finds nothing to apply to in this call.
    """

    @contextlib.contextmanager
    def resume() -> Iterator[None]:
        with regions.deferring(), context():
            yield

    region = regions.outermost()
    if jax_internals.derivative_order() > 1:
        region = region._replace(why_not_quantized=regions.SECOND_DERIVATIVE)
    is_eager = jax_internals.is_eager()
    with resume():
        traced = evaluation.trace(call)
    model = jax_internals.body_of(traced.jaxpr)
    consts = zip(model.constvars, jax_internals.consts_of(traced.jaxpr), strict=True)
    rounded_by = {key: calls for key, calls in upcast_by_grad.items() if calls is not None}
    wide = frozenset(var for var, value in consts if id(value) in rounded_by)
    repetitions = jax_internals.repetitions()
    place = Place(region, repetitions=repetitions, is_eager=is_eager, upcast_by_grad=wide)
    jaxpr, notes = editor.Rewriter(PASSES, resume, _cache)(traced.jaxpr, place)
    messages = [
        *attention_rewrite.attention_warnings(notes, is_part),
        *matmuls.matmul_warnings(notes),
        *fp8_rewrite.fp8_warnings(notes, is_part),
        *stacks.warnings_for(notes, rounded_by, call),
        *tables.warnings_for(traced.jaxpr, upcast_by_grad),
    ]
    if all(region.at(eqn).origin is not regions.Origin.INITIALIZER for eqn in model.eqns):
        messages += fused_loss_rewrite.loss_warnings(notes)  # `init` has no loss yet
    if jax_internals.is_under_jet() and any(n.name in matmuls.CONVERTING for n in notes):
        jaxpr, messages = traced.jaxpr, [matmuls.JET]
    for message in messages:
        jax_internals.warn(message)
    if place.is_eager or eager.checks_values():
        return traced.result(eager.evaluate(jaxpr))
    inputs = jax_internals.consts_of(jaxpr)
    if jax_internals.derivative_order():
        inputs = [
            _with_varying_tangent(x) if is_float(x) and jax_internals.varying_axes(x) else x
            for x in inputs
        ]

    def evaluate(*consts: object) -> list[jax.Array]:
        return jax_internals.evaluate(jaxpr, consts=consts)

    return traced.result(fp16.protected(evaluate, inputs, model, region))


@jax.custom_jvp
def _with_varying_tangent(value: jax.Array) -> jax.Array:
    """An identity whose tangent varies over the same `shard_map` axes as its value.

    A `jit` accepts a tangent that does not vary, but its equations do not once they are inlined.
    """
    return value


_with_varying_tangent.defjvp(
    lambda primals, tangents: (
        _with_varying_tangent(*primals),
        jax_internals.varying_alike(*primals, *tangents)[1],
    )
)
