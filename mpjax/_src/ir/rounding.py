"""Which fp32 values may be rounded to half. The passes ask here, and the editor holds them to it.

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

_REARRANGING = "copy", "reshape", "sharding_constraint", "slice", "squeeze", "transpose"
_cache: weakref.WeakKeyDictionary[Graph, dict[Atom, DType | None]] = weakref.WeakKeyDictionary()


def is_activation(atom: Atom, role: Role) -> bool:
    """Whether a value is an fp32 activation: large, from a layer, and new in each iteration."""
    return (
        isinstance(atom, Var)
        and equations.is_float32(atom)
        and not equations.is_vector(atom)
        and Role.INPUT in role
        and bool(role & (Role.ROUNDED | Role.EMBEDDED))
    )


def why_not_half(role: Role, use: Use, region: Region) -> str | None:
    """Why an activation must stay fp32, or `None` if `activations=half` stores it in half."""
    if region.is_minimal:
        return MINIMAL
    if not region.is_half or Role.WIDE in role or Use.BY_FLOAT32_REGION in use:
        return "an fp32 rule or island makes or reads it"
    if not region.policy.half_activations:
        return "its policy does not have activations=half"
    if Use.MATMUL not in use:
        return "it reaches no matmul"
    if Role.MAY_OVERFLOW in role or Use.LOGITS in use:
        return "it may hold a mask, or an input as it came"
    if Use.RUNNING_SUM in use:
        return "its cotangent is a sum over the iterations of a loop"
    if use & (Use.PHASE | Use.INDEX):
        return "it is an angle, or becomes an index"
    return None


def may_round_result(graph: Graph, eqn: JaxprEqn, index: int, half: DType) -> bool:
    """Whether a rewrite may round the result at this index of an equation."""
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
    """Whether an operand or a result of a call may be passed in half."""
    region, source = graph.region(call), graph.upcast_from(port.atom)
    was_half = half_behind(graph, port.atom) or (source and equations.dtype(source))
    if was_half and format_of(was_half) == half and not port.is_carried:
        return True
    if port.use.shared_half == half:
        return True
    is_stored = why_not_half(port.role, port.use, region) is None and region.compute == half
    return is_stored and is_activation(port.atom, port.role)


def half_behind(graph: Graph, atom: Atom) -> DType | None:
    """The dtype of the half array that a value was upcast from, if it has only one reader.

    Then no other cotangent is added to this one, and it may be rounded as soon as it is made.
    """
    atom = first_copy(graph, atom)
    if not equations.is_float32(atom) or len(graph.readers(atom)) != 1:
        return None
    if source := graph.upcast_from(atom):
        return equations.aval(source).dtype
    return BFLOAT16 if isinstance(atom, Var) and atom in graph.place.widened_by_grad else None


def first_copy(graph: Graph, atom: Atom) -> Atom:
    """The array that a value is a slice, reshape or transpose of, if nothing else reads that."""
    while len(graph.readers(atom)) == 1 and (eqn := graph.made_by(atom, *_REARRANGING)):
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
    """The half dtype to which all readers round a value, if there is one.

    They may do so after steps with which rounding commutes, such as a ReLU.
    """
    if graph not in _cache:
        found = _cache[graph] = {}
        for var in (var for eqn in reversed(graph.eqns) for var in eqn.outvars):
            halves = {_reader_half(graph, reader, found) for reader in graph.readers(var)}
            half = halves.pop() if len(halves) == 1 else None
            found[var] = half or graph.use(var).shared_half
    return _cache[graph].get(value)


def _reader_half(
    graph: Graph, eqn: JaxprEqn | None, found: dict[Atom, DType | None]
) -> DType | None:
    """The half dtype to which one reader rounds its operand, if it does."""
    if eqn is None or len(eqn.outvars) != 1:
        return None
    if equations.is_conversion(eqn):
        return dtype if (dtype := equations.dtype(eqn.outvars[0])) in HALF else None
    commutes = eqn.primitive.name == "relu" or kinds.is_a(eqn, Kind.LAYOUT)
    return found[eqn.outvars[0]] if commutes and graph.region(eqn).is_half else None
