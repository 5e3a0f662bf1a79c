"""Which fp32 values may be rounded to half. The passes ask here, and the editor holds them to it.

There are four kinds: a half matmul's result, a value that every reader would round anyway, one that
was half before, and an activation that is safe to store.
"""

import weakref

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._dtypes import BFLOAT16, HALF, DType
from mpjax._engine.jaxprs import equations, kinds, softmaxes, storage, uses
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.graph import Graph, Port
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.regions import Origin, Region
from mpjax._engine.jaxprs.treatments import ALREADY_HALF

_REARRANGING = "copy", "reshape", "sharding_constraint", "slice", "squeeze", "transpose"
_cache: weakref.WeakKeyDictionary[Graph, dict[Atom, DType | None]] = weakref.WeakKeyDictionary()


def may_round_result(graph: Graph, eqn: JaxprEqn, index: int, half: DType) -> bool:
    out = eqn.outvars[index]
    if (treatment := graph.treatment(eqn)) is not None:
        return treatment.half == half or treatment.reason == ALREADY_HALF
    if half_of_all_readers(graph, out) == half:
        return True
    if softmaxes.ending_in(graph, eqn) and half_of_weights(graph, out) == half:
        return True
    if not storage.is_activation(out, graph.role(out)):
        return False
    region, obstacle = storing(graph, eqn, out)
    return obstacle is None and region.compute == half


def may_cross_in(graph: Graph, call: JaxprEqn, port: Port, half: DType) -> bool:
    """For an operand or a result of a call, whose readers are inside it too."""
    made, region = graph.producer(port.atom), graph.region(call)
    if not port.is_carried and half_behind(graph, port.atom) == half:
        return True
    if made and equations.is_widening(made) and not port.is_carried:
        return equations.dtype(made.invars[0]) == half or _is_safe(port, region, half)
    return _is_safe(port, region, half)


def half_behind(graph: Graph, atom: Atom) -> DType | None:
    """The dtype of the array that it is a widened copy of, if no other cotangent goes there too."""
    atom = first_copy(graph, atom)
    if not equations.is_float32(atom) or len(graph.readers(atom)) != 1:
        return None
    if (eqn := graph.producer(atom)) and equations.is_widening(eqn):
        return equations.dtype(eqn.invars[0])
    return BFLOAT16 if isinstance(atom, Var) and atom in graph.place.widened_by_grad else None


def first_copy(graph: Graph, atom: Atom) -> Atom:
    """What it is a rearrangement of, back to a value that has other readers."""
    while len(graph.readers(atom)) == 1 and (eqn := graph.producer(atom)):
        if eqn.primitive.name not in _REARRANGING:
            break
        atom = eqn.invars[0]
    return atom


def _is_safe(port: Port, region: Region, half: DType) -> bool:
    return uses.half_that_all_read(port.use) == half or (
        storage.is_activation(port.atom, port.role)
        and storage.obstacle(port.role, port.use, region) is None
        and region.compute == half
    )


def storing(graph: Graph, eqn: JaxprEqn, out: Var) -> tuple[Region, str | None]:
    """The region that would store an activation, and any reason that it must stay fp32."""
    region, use = graph.region(eqn), graph.use(out)
    if region.origin is Origin.BATCHNORM:  # its result belongs to the module around it
        around = [graph.region(reader) for reader in graph.readers(out) if reader] or [region]
        region = next((each for each in around if each.is_half), around[0])
    is_free = bool(use & uses.READ_AS.get(region.compute, Use.NONE)) and is_relu_or_pool(eqn)
    return region, storage.obstacle(graph.role(out), use, region, is_rounded_anyway=is_free)


def is_relu_or_pool(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "max":
        return isinstance(zero := eqn.invars[1], Literal) and not np.any(zero.val)
    return eqn.primitive.name in ("relu", "reduce_window_max")


def half_of_all_readers(graph: Graph, value: Atom) -> DType | None:
    """The dtype to which they all round it, perhaps after steps with which rounding commutes."""
    if graph not in _cache:
        found = _cache[graph] = {}
        for var in (var for eqn in reversed(graph.eqns) for var in eqn.outvars):
            halves = {_half_of_reader(graph, reader, found) for reader in graph.readers(var)}
            half = halves.pop() if len(halves) == 1 else None
            found[var] = half or uses.half_that_all_read(graph.use(var))
    return _cache[graph].get(value)


def _half_of_reader(
    graph: Graph, eqn: JaxprEqn | None, found: dict[Atom, DType | None]
) -> DType | None:
    if eqn is None or len(eqn.outvars) != 1:
        return None
    if equations.is_conversion(eqn):
        return dtype if (dtype := equations.dtype(eqn.outvars[0])) in HALF else None
    commutes = is_relu_or_pool(eqn) or kinds.is_a(eqn, Kind.LAYOUT)
    return found[eqn.outvars[0]] if commutes and graph.region(eqn).is_half else None


def half_of_weights(graph: Graph, weights: Var) -> DType | None:
    """For a softmax's result, which is at most 1. So dropout may stand before its readers."""
    while (half := uses.half_that_all_read(graph.use(weights))) is None:
        readers = graph.readers(weights)
        if len(readers) != 1 or readers[0] is None or not _is_dropout(graph, readers[0], weights):
            return None
        weights = readers[0].outvars[0]
    return half


def _is_dropout(graph: Graph, eqn: JaxprEqn, weights: Var) -> bool:
    others = [atom for atom in eqn.invars if atom is not weights]
    return (
        (kinds.is_a(eqn, Kind.PRODUCT) or eqn.primitive.name == "select_n")
        and len(others) == len(eqn.invars) - 1
        and not any(Role.LAYERS in graph.role(atom) for atom in others)
        and (eqn.primitive.name != "div" or graph.constant(eqn.invars[1]) is not None)
    )
