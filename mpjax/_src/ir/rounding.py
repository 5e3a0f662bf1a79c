"""Which activations `activations=half` stores in half for all their readers.

Which fp32 values may be rounded to half. The passes ask here, and the editor holds them to it.

There are four kinds: a half matmul's result, a value that every reader would round anyway, one that
was half before, and an activation under `activations=half`.
"""

import weakref

from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat.jax_dtypes import format_of
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import equations, kinds
from mpjax._src.ir.graph import Graph, Port, Role, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import MINIMAL, Origin, Region
from mpjax._src.ir.treatments import ALREADY_HALF
from mpjax._src.util.dtypes import BFLOAT16, HALF, DType


def is_activation(atom: Atom, role: Role) -> bool:
    """Whether it is large, fp32, from a half matmul or an embedding, and new in each turn."""
    return (
        isinstance(atom, Var)
        and equations.is_float32(atom)
        and not equations.is_vector(atom)
        and Role.INPUT in role
        and bool(role & (Role.ROUNDED | Role.EMBEDDED))
    )


def why_not_half(role: Role, use: Use, region: Region) -> str | None:
    """Why an activation must stay fp32."""
    if region.is_minimal:
        return MINIMAL
    if not region.is_half or Role.WIDE in role or Use.BY_FLOAT32_REGION in use:
        return "an fp32 rule or island makes or reads it"
    if not region.policy.half_activations:
        return "its policy does not have activations=half"
    if Use.MATMUL not in use:
        return "it reaches no matmul"
    if Role.UNFIT in role or Use.LOGITS in use:
        return "it may hold a mask, or an input as it came"
    if Use.RUNNING_SUM in use:
        return "its cotangent is a sum over the turns of a loop"
    if use & (Use.PHASE | Use.INDEX):
        return "it is an angle, or becomes an index"
    return None


_REARRANGING = "copy", "reshape", "sharding_constraint", "slice", "squeeze", "transpose"
_cache: weakref.WeakKeyDictionary[Graph, dict[Atom, DType | None]] = weakref.WeakKeyDictionary()


def may_round_result(graph: Graph, eqn: JaxprEqn, index: int, half: DType) -> bool:
    out = eqn.outvars[index]
    if (treatment := graph.treatment(eqn)) is not None:
        return treatment.half == half or treatment.reason == ALREADY_HALF
    if half_of_all_readers(graph, out) == half:
        return True
    if not is_activation(out, graph.role(out)):
        return False
    region, obstacle = storing(graph, eqn, out)
    return obstacle is None and region.compute == half


def may_cross_in(graph: Graph, call: JaxprEqn, port: Port, half: DType) -> bool:
    """For an operand or a result of a call, whose readers are inside it too."""
    made, region = graph.producer(port.atom), graph.region(call)
    was_half = half_behind(graph, port.atom) or (
        made and equations.is_widening(made) and equations.dtype(made.invars[0])
    )
    if was_half and format_of(was_half) == half and not port.is_carried:
        return True
    if port.use.shared_half == half:
        return True
    is_stored = why_not_half(port.role, port.use, region) is None and region.compute == half
    return is_stored and is_activation(port.atom, port.role)


def half_behind(graph: Graph, atom: Atom) -> DType | None:
    """The dtype of the array that it is a widened copy of, if no other cotangent goes there too."""
    atom = first_copy(graph, atom)
    if not equations.is_float32(atom) or len(graph.readers(atom)) != 1:
        return None
    if (eqn := graph.producer(atom)) and equations.is_widening(eqn):
        return equations.aval(eqn.invars[0]).dtype
    return BFLOAT16 if isinstance(atom, Var) and atom in graph.place.widened_by_grad else None


def first_copy(graph: Graph, atom: Atom) -> Atom:
    """What it is a rearrangement of, back to a value that has other readers."""
    while len(graph.readers(atom)) == 1 and (eqn := graph.producer(atom)):
        if eqn.primitive.name not in _REARRANGING:
            break
        atom = eqn.invars[0]
    return atom


def storing(graph: Graph, eqn: JaxprEqn, out: Var) -> tuple[Region, str | None]:
    """The region that would store an activation, and any reason that it must stay fp32."""
    region, use = graph.region(eqn), graph.use(out)
    if region.origin is Origin.BATCHNORM:  # its result belongs to the module around it
        around = [graph.region(reader) for reader in graph.readers(out) if reader] or [region]
        region = next((each for each in around if each.is_half), around[0])
    return region, why_not_half(graph.role(out), use, region)


def half_of_all_readers(graph: Graph, value: Atom) -> DType | None:
    """The dtype to which they all round it, perhaps after steps with which rounding commutes."""
    if graph not in _cache:
        found = _cache[graph] = {}
        for var in (var for eqn in reversed(graph.eqns) for var in eqn.outvars):
            halves = {_half_of_reader(graph, reader, found) for reader in graph.readers(var)}
            half = halves.pop() if len(halves) == 1 else None
            found[var] = half or graph.use(var).shared_half
    return _cache[graph].get(value)


def _half_of_reader(
    graph: Graph, eqn: JaxprEqn | None, found: dict[Atom, DType | None]
) -> DType | None:
    if eqn is None or len(eqn.outvars) != 1:
        return None
    if equations.is_conversion(eqn):
        return dtype if (dtype := equations.dtype(eqn.outvars[0])) in HALF else None
    commutes = eqn.primitive.name == "relu" or kinds.is_a(eqn, Kind.LAYOUT)
    return found[eqn.outvars[0]] if commutes and graph.region(eqn).is_half else None
