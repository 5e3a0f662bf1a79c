"""Running a call with its matmuls in half precision."""

import collections
import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TypeVar

import jax

from mpjax._compat import jax_internals
from mpjax._dtypes import is_float
from mpjax._engine import devices, eager, pipeline, walk
from mpjax._engine.editor import Note
from mpjax._engine.jaxprs import equations, kinds, quantized_layers, regions, tracing, treatments
from mpjax._engine.jaxprs.graph import Place
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.loss import plans
from mpjax._engine.passes import loss
from mpjax._engine.primitives import formats

T = TypeVar("T")

_cache: walk.Cache = weakref.WeakKeyDictionary()
_told_of: set[tuple[devices.Device, str]] = set()
_CONVERTING = "attention", "loss", "matmuls", "quantize"
_FLOAT32 = "If fp32 is meant, say so with full_precision or the policy 'float32'."
_ROUNDED_TWICE = (
    "mpjax found stacked bf16 layers that this loss calls twice. Each call rounds its own part of "
    "their gradient, which loses digits if the parts cancel. Call the model once on both batches, "
    "or sum the parts in fp32 with loss_fn = mpjax.autocast(loss_fn, policy)."
)
_UNFUSED = "The call runs as it does without attention=fused."


def run(
    call: Callable[[], T],
    *,
    context: walk.Context = contextlib.nullcontext,
    widened_by_grad: Mapping[int, set[object]] = MappingProxyType({}),
) -> T:
    """Returns `call()`, with every region that it marks converted.

    Args:
      call: runs the model. Any array it makes and does not return is lost.
      context: entered around `call`, and again around derivative rules that JAX traces later.
      widened_by_grad: by their ids, the arrays that were bf16 and whose gradients will be again.
        Each has a set, to which a call adds itself if it rounds its own part of that gradient.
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
    consts = zip(
        jax_internals.body_of(traced.jaxpr).constvars,
        jax_internals.consts_of(traced.jaxpr),
        strict=True,
    )
    widened = frozenset(var for var, value in consts if id(value) in widened_by_grad)
    place = Place(region, is_eager=is_eager, widened_by_grad=widened)
    jaxpr, notes = walk.Walk(pipeline.PASSES, resume, _cache)(traced.jaxpr, place)
    messages = [*_shortfalls(notes), *_format_shortfalls(notes)]
    taken = (int(key) for n in notes if n.name == "stacks" and not n.reason for key in n.details)
    for calls in (widened_by_grad[key] for key in taken):
        calls.add(call)
        messages += [_ROUNDED_TWICE] if len(calls) == 2 and _ROUNDED_TWICE not in messages else []
    origins = (region.of(eqn).origin for eqn in jax_internals.body_of(traced.jaxpr).eqns)
    if (of_loss := list(_loss_shortfalls(notes))) and regions.Origin.INITIALIZER not in origins:
        messages += of_loss  # a model that is being initialised has no loss yet
    if jax_internals.is_under_jet() and any(n.name in _CONVERTING for n in notes):
        jaxpr = traced.jaxpr
        messages = ["mpjax found jet running, and so leaves all matmuls in fp32. " + _FLOAT32]
    for message in messages:
        warnings.warn(message, stacklevel=jax_internals.user_stacklevel())
    if place.is_eager or eager.checks_values():
        return traced.result(eager.evaluate(jaxpr))
    inputs = jax_internals.consts_of(jaxpr)
    if jax_internals.derivative_order():
        inputs = [
            _with_varying_tangent(x) if is_float(x) and jax_internals.varying_axes(x) else x
            for x in inputs
        ]
    return traced.result(jax_internals.evaluate(jaxpr, consts=inputs))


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


def _shortfalls(notes: Sequence[Note]) -> Iterator[str]:
    """A warning for each way in which a half policy has stayed in fp32 where nobody asked it to."""
    outcomes = collections.Counter(note.reason for note in notes if note.name == "matmuls")
    hidden: dict[str | None, None] = {}
    for note in notes:
        if note.name == "bodies" and kinds.is_a(note.eqn, Kind.KERNEL):
            outcomes[note.reason] += 1
        elif note.name == "bodies":
            hidden[note.reason] = None
    attentions = [note.reason for note in notes if note.name == "attention"]
    outcomes.update(None for note in notes if note.name in _CONVERTING and note.reason is None)
    policies = {note.region.policy for note in notes if note.name == "matmuls"}
    if attentions and None not in attentions:
        reasons = " or ".join(map(str, dict.fromkeys(attentions)))
        yield f"mpjax found attention and could fuse none of it, because {reasons}. {_UNFUSED}"
    elif not attentions and any(policy.fused_attention for policy in policies):
        yield f"mpjax found no attention to fuse: no softmax stands between two matmuls. {_UNFUSED}"
    for reason in hidden:
        yield f"mpjax found a matmul that it cannot convert, because {reason}. {_FLOAT32}"
    if outcomes and not (outcomes[None] or outcomes[treatments.ALREADY_HALF]):
        reasons = " or ".join(map(str, outcomes))
        repair = "Remove `precision=` from the model and unset jax_default_matmul_precision. "
        yield (
            f"mpjax found {outcomes.total()} matmul(s) under a half policy and could convert "
            f"none, because {reasons}. {repair if 'precision=' in reasons else ''}{_FLOAT32}"
        )


def _loss_shortfalls(notes: Sequence[Note]) -> Iterator[str]:
    large = [note for note in notes if note.name == "loss" and note.reason != loss.FEW_LOGITS]
    reasons = list(dict.fromkeys(note.reason for note in large))
    if not reasons or None in reasons:
        return
    because = " or ".join(map(str, reasons))
    message = f"mpjax found an output layer and could not fuse its loss, because {because}."
    if plans.OUTSIDE in reasons:
        policy = dataclasses.replace(large[0].region.policy, fused_loss=True)
        message += (
            " loss=fused needs the layer and its loss in one function that does not return the "
            f"logits. Add this line: loss_fn = mpjax.autocast(loss_fn, '{policy}')"
        )
    yield message


def _format_shortfalls(notes: Sequence[Note]) -> Iterator[str]:
    considered = [note for note in notes if note.name == "quantize"]
    if not considered or not (format := formats.of(policy := considered[0].region.policy)):
        return
    preset = f"'mixed_{policy.format}'"
    wide = [note for note in considered if note.reason in (None, quantized_layers.NO_UNITS)]
    if not wide:
        reasons = "; ".join(dict.fromkeys(str(note.reason) for note in considered))
        yield (
            f"mpjax runs no matmul of this call in {format} ({reasons}). So {preset} does here "
            "what 'mixed_bfloat16' does. mpjax.audit has the reason for each layer."
        )
    for device in {devices.of(equations.aval(note.eqn.invars[1])) for note in wide}:
        if not format.has_units(device) and (device, preset) not in _told_of:
            _told_of.add((device, preset))
            how = "is emulated, slowly" if device.platform == "cpu" else "runs as 'mixed_bfloat16'"
            yield f"This device ({device.kind}) has no {format} units, so {preset} {how}."
