"""What each of the engine's passes does in a program, or declines to do."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from mpjax._audit import lines
from mpjax._engine.editor import Note
from mpjax._engine.jaxprs.regions import Region


class PassOutcome(NamedTuple):
    name: str  # of the pass
    reason: str | None  # why it declined, or `None` if it fired
    places: tuple[str, ...]  # module paths, or source lines


class _NameAndReason(NamedTuple):
    name: str  # the module's path, or the source line
    reason: str | None  # why it is not fused


class AttentionOutcome(_NameAndReason):
    """It unpacks as its name and reason. Reports that were pickled earlier have only those."""

    form: str | None = None  # of the mask that the kernel gets, such as "causal + key padding"
    devices: tuple[str, ...] = ()  # on a CPU, the kinds that would fuse it


def of_passes(notes: Sequence[Note]) -> list[PassOutcome]:
    places: dict[tuple[str, str | None], dict[str, None]] = {}
    for note in notes:
        places.setdefault((note.name, note.reason), {})[_name(note)] = None
    return [PassOutcome(*outcome, tuple(names)) for outcome, names in places.items()]


def of_attention(notes: Sequence[Note]) -> list[AttentionOutcome]:
    found = ((_name(n), n.reason, n.details) for n in notes if n.name == "attention")
    return [_attention(*each) for each in dict.fromkeys(found)]


def _attention(name: str, reason: str | None, details: tuple[str, ...]) -> AttentionOutcome:
    outcome = AttentionOutcome(name, reason)
    if reason is None:
        outcome.form, outcome.devices = details[0], details[1:]
    return outcome


def fused_scores(notes: Sequence[Note]) -> set[Hashable]:
    """The keys of the matmuls whose results a kernel or a chunk never rounds."""
    fused = (note for note in notes if note.name in ("attention", "loss") and note.reason is None)
    return {key_of(note.eqn, note.region) for note in fused}


def key_of(eqn: JaxprEqn, region: Region) -> Hashable:
    """The same for a matmul in each walk over the program, which may copy its equation."""
    numbers = eqn.params.get("dimension_numbers")
    return id(eqn.source_info.traceback), region, eqn.outvars[0].aval, numbers


def _name(note: Note) -> str:
    return note.region.path or lines.locate(note.eqn, note.region).name
