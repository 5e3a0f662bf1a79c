"""The warnings of a call, for each way in which it has got less than its policy asks for."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from mpjax._compat import jax_internals
from mpjax._engine import devices
from mpjax._engine.editor import Note
from mpjax._engine.jaxprs import equations, kinds, quantized_layers, treatments
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.loss import plans
from mpjax._engine.passes import loss
from mpjax._engine.primitives import float8

CONVERTING = "attention", "loss", "matmuls", "quantize"
_FLOAT32 = "If fp32 is meant, say so with full_precision or the policy 'float32'."
JET = f"mpjax found jet running, and so leaves all matmuls in fp32. {_FLOAT32}"
_UNFUSED = "The call runs as it does without attention=fused."
_told_of: set[devices.Device] = set()


def of(notes: Sequence[Note], *, is_part: bool) -> Iterator[str]:
    """A part of a model, such as its head, need hold nothing that an option applies to."""
    yield from _of_attention(notes, is_part)
    yield from _of_matmuls(notes)
    yield from _of_float8(notes, is_part)


def _of_attention(notes: Sequence[Note], is_part: bool) -> Iterator[str]:
    attentions = [note.reason for note in notes if note.name == "attention"]
    policies = {note.region.policy for note in notes if note.name == "matmuls"}
    if attentions and None not in attentions:
        reasons = " or ".join(map(str, dict.fromkeys(attentions)))
        yield f"mpjax found attention and could fuse none of it, because {reasons}. {_UNFUSED}"
    elif not (attentions or is_part) and any(policy.fused_attention for policy in policies):
        yield f"mpjax found no attention to fuse: no softmax stands between two matmuls. {_UNFUSED}"


def _of_matmuls(notes: Sequence[Note]) -> Iterator[str]:
    outcomes = collections.Counter(note.reason for note in notes if note.name == "matmuls")
    closed = [note for note in notes if note.name == "bodies"]
    kernels = [note for note in closed if kinds.is_a(note.eqn, Kind.KERNEL)]
    outcomes.update(note.reason for note in kernels)
    outcomes.update(None for note in notes if note.name in CONVERTING and note.reason is None)
    for reason in dict.fromkeys(x.reason for x in closed if not kinds.is_a(x.eqn, Kind.KERNEL)):
        yield f"mpjax found a matmul that it cannot convert, because {reason}. {_FLOAT32}"
    places = dict.fromkeys(_place(note) for note in kernels if _gets_float32(note))
    cast = (
        f"A kernel computes in the dtypes that it is given, so cast its operands to "
        f"{kernels[0].region.compute} where it is called ({', '.join(places)}). "
        if places
        else ""
    )
    if outcomes and not (outcomes[None] or outcomes[treatments.ALREADY_HALF]):
        reasons = " or ".join(map(str, outcomes))
        repair = "Remove `precision=` from the model and unset jax_default_matmul_precision. "
        yield (
            f"mpjax found {outcomes.total()} matmul(s) under a half policy and could convert "
            f"none, because {reasons}. {repair if 'precision=' in reasons else ''}{cast}{_FLOAT32}"
        )
    elif cast:
        yield f"mpjax found a Pallas or other kernel whose matmuls run in fp32. {cast}{_FLOAT32}"


def _gets_float32(note: Note) -> bool:
    """A kernel that has two narrow operands to multiply has chosen fp32 itself."""
    dtypes = [equations.dtype(x) for x in note.eqn.invars if not equations.is_vector(x)]
    return sum(dtype != np.bool_ and dtype.itemsize < 4 for dtype in dtypes) < 2


def _place(note: Note) -> str:
    lines = (f"{file}:{line}" for file, line in jax_internals.source_lines(note.eqn))
    return next(lines, kinds.name_of(note.eqn))


def of_loss(notes: Sequence[Note]) -> Iterator[str]:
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


def _of_float8(notes: Sequence[Note], is_part: bool) -> Iterator[str]:
    considered = [note for note in notes if note.name == "quantize"]
    wide = [note for note in considered if note.reason in (None, quantized_layers.NO_UNITS)]
    if considered and not (wide or is_part):
        reasons = "; ".join(dict.fromkeys(str(note.reason) for note in considered))
        yield (
            f"mpjax runs no matmul of this call in fp8 ({reasons}). So 'mixed_float8' does here "
            "what 'mixed_bfloat16' does. mpjax.audit has the reason for each layer."
        )
    for device in {devices.of(equations.aval(note.eqn.invars[1])) for note in wide}:
        if not float8.has_units(device) and device not in _told_of:
            _told_of.add(device)
            how = "is emulated, slowly" if device.platform == "cpu" else "runs as 'mixed_bfloat16'"
            yield f"This device ({device.kind}) has no fp8 units, so 'mixed_float8' {how}."
