"""Running a call with its matmuls in half precision."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TypeVar

import jax

from mpjax._compat import jax_internals
from mpjax._dtypes import is_float
from mpjax._engine import eager, gradient_scaling, pipeline, shortfalls, walk
from mpjax._engine.jaxprs import quantized_layers, regions, tracing
from mpjax._engine.jaxprs.graph import Place

T = TypeVar("T")

_cache: walk.Cache = weakref.WeakKeyDictionary()
_ROUNDED_TWICE = (
    "mpjax found stacked bf16 layers that this loss calls twice. Each call rounds its own part of "
    "their gradient, which loses digits if the parts cancel. Call the model once on both batches, "
    "or sum the parts in fp32 with loss_fn = mpjax.autocast(loss_fn, policy)."
)


def run(
    call: Callable[[], T],
    *,
    context: walk.Context = contextlib.nullcontext,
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
        region = region._replace(why_not_quantized=quantized_layers.SECOND_DERIVATIVE)
    is_eager = jax_internals.is_eager()
    with resume():
        traced = tracing.trace(call)
    model = jax_internals.body_of(traced.jaxpr)
    consts = zip(model.constvars, jax_internals.consts_of(traced.jaxpr), strict=True)
    widened = frozenset(var for var, value in consts if id(value) in widened_by_grad)
    place = Place(region, is_eager=is_eager, widened_by_grad=widened)
    jaxpr, notes = walk.Walk(pipeline.PASSES, resume, _cache)(traced.jaxpr, place)
    messages = list(shortfalls.of(notes, is_part=is_part))
    taken = (int(key) for n in notes if n.name == "stacks" and not n.reason for key in n.details)
    for others in (widened_by_grad[key] for key in taken):
        others.add(call)
        messages += [_ROUNDED_TWICE] if len(others) == 2 and _ROUNDED_TWICE not in messages else []
    origins = (region.of(eqn).origin for eqn in model.eqns)
    if (of_loss := list(shortfalls.of_loss(notes))) and regions.Origin.INITIALIZER not in origins:
        messages += of_loss  # a model that is being initialised has no loss yet
    if jax_internals.is_under_jet() and any(n.name in shortfalls.CONVERTING for n in notes):
        jaxpr = traced.jaxpr
        messages = [shortfalls.JET]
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

    return traced.result(gradient_scaling.protected(evaluate, inputs, model, region))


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
