"""The passes, in order. Each sees a jaxpr with its calls inlined and its spellings normal.

Running a call with its matmuls in half precision.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TypeVar

import jax

from mpjax._src.attention import masks_in_calls
from mpjax._src.attention import rewrite as attention_rewrite
from mpjax._src.attention.rewrite import attention_warnings
from mpjax._src.compat import jax_internals
from mpjax._src.fp8 import rewrite as fp8_rewrite
from mpjax._src.fp8.rewrite import fp8_warnings
from mpjax._src.fp16 import loss_scale
from mpjax._src.fused_loss import rewrite as fused_loss_rewrite
from mpjax._src.ir import evaluation, regions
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
from mpjax._src.passes.matmuls import matmul_warnings
from mpjax._src.rewrite import eager, editor
from mpjax._src.rewrite.editor import Note, Pass
from mpjax._src.util.dtypes import is_float

# In order. The docstring of each module shows its rewrite on a small jaxpr.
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
    Pass("quantize", fp8_rewrite.run, is_essential=True),
    Pass("matmuls", matmuls.run, is_essential=True),
    Pass("loop_weights", loop_weights.run, in_rules=False, when_eager=False),
    Pass("remat", remat.run, in_rules=False, when_eager=False),
)

T = TypeVar("T")

_cache: editor.Cache = weakref.WeakKeyDictionary()
_ROUNDED_TWICE = (
    "mpjax found stacked bf16 layers that this loss calls twice. Each call rounds its own part of "
    "their gradient, which loses digits if the parts cancel. Call the model once on both batches, "
    "or sum the parts in fp32 with loss_fn = mpjax.autocast(loss_fn, policy)."
)


def run(
    call: Callable[[], T],
    *,
    context: editor.Context = contextlib.nullcontext,
    widened_by_grad: Mapping[int, set[object]] = MappingProxyType({}),
    is_part: bool = False,
) -> T:
    """Returns `call()`, with every region that it marks converted.

    Args:
      call: runs the model. Any array it makes and does not return is lost.
      context: entered around `call`, and again around derivative rules that JAX traces later.
      widened_by_grad: by their ids, the arrays that were bf16 and whose gradients will be again.
        Each has a set, to which a call adds itself if it rounds its own part of that gradient.
      is_part: whether the policy also covers other calls, in which its options may have an effect.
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
    widened = frozenset(var for var, value in consts if id(value) in widened_by_grad)
    place = Place(region, is_eager=is_eager, widened_by_grad=widened)
    jaxpr, notes = editor.Rewriter(PASSES, resume, _cache)(traced.jaxpr, place)
    messages = list(_fallback_warnings(notes, is_part=is_part))
    taken = (int(key) for n in notes if n.name == "stacks" and not n.reason for key in n.details)
    for others in (widened_by_grad[key] for key in taken):
        others.add(call)
        messages += [_ROUNDED_TWICE] if len(others) == 2 and _ROUNDED_TWICE not in messages else []
    origins = (region.at(eqn).origin for eqn in model.eqns)
    if (
        of_loss := list(fused_loss_rewrite.loss_warnings(notes))
    ) and regions.Origin.INITIALIZER not in origins:
        messages += of_loss  # a model that is being initialised has no loss yet
    if jax_internals.is_under_jet() and any(n.name in matmuls.CONVERTING for n in notes):
        jaxpr = traced.jaxpr
        messages = [matmuls.JET]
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

    return traced.result(loss_scale.protected(evaluate, inputs, model, region))


@jax.custom_jvp
def _with_varying_tangent(value: jax.Array) -> jax.Array:
    """Under `shard_map`, a `jit` takes a tangent that does not vary. Once inlined, it would not."""
    return value


_with_varying_tangent.defjvp(
    lambda primals, tangents: (
        _with_varying_tangent(*primals),
        jax_internals.varying_alike(*primals, *tangents)[1],
    )
)


def _fallback_warnings(notes: Sequence[Note], *, is_part: bool) -> Iterator[str]:
    """A part of a model, such as its head, need hold nothing that an option applies to."""
    yield from attention_warnings(notes, is_part)
    yield from matmul_warnings(notes)
    yield from fp8_warnings(notes, is_part)
