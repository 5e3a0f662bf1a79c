"""Updating half state, such as a KV cache, in half, so that XLA can do it in place.

    c   = convert c16
    d   = dynamic_update_slice c k i        d16 = dynamic_update_slice c16 (convert k) i
    d16 = convert[store] d             ->   d   = convert d16

A policy upcasts half state so that the model can write fp32 values into it, and stores it in half
again afterwards. Without this pass, the state would be copied whole between the two casts, and any
loop around it would stack or carry it in fp32. If the model also reads the updated state in fp32,
the original fp32 update is kept as well, so that those readers get exact values.

XLA can cancel the casts around a `dynamic_update_slice` by itself, but not those around a scatter.
"""

from jax.extend.core import JaxprEqn

from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import analysis, calls, equations, kinds, rounding
from mpjax._src.ir.graph import HELD_IN, STORED_IN, Graph, Port, Role, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.passes import boundaries
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import DType


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if kinds.is_a(eqn, Kind.REMAT) or eqn.primitive.name in ("cond", "jit", "scan", "while"):
            operands, results = _at_boundary(graph, eqn)
            if operands or results:
                boundaries.narrow(edit.replace(eqn), operands, results)
        elif equations.is_conversion(eqn):
            _cancel(graph, edit, eqn)
        elif kinds.moves(eqn) and eqn.outvars:
            _move_in_half(graph, edit, eqn)


def _state_dtype(atom: Atom, role: Role, use: Use) -> DType | None:
    """The half dtype of the state that an fp32 value comes from and returns to, or `None`.

    Only moves of elements, such as slices and updates, may lie on either path.
    """
    held = [half for half, flag in HELD_IN.items() if flag in role]
    stored = [half for half, flag in STORED_IN.items() if flag in use]
    return held[0] if len(held) == 1 and held == stored and equations.is_float32(atom) else None


def _move_in_half(graph: Graph, edit: Editor, eqn: JaxprEqn) -> None:
    """Applies a slice, update or other move to the half copies of its operands."""
    half, *others = {_state_dtype(out, graph.role(out), graph.use(out)) for out in eqn.outvars}
    if others or half is None or eqn.params.get("fill_value") is not None:
        return
    new = edit.replace(eqn)
    operands = [new.copy(x, half) if equations.is_inexact(x) else x for x in eqn.invars]
    results = [new.like(out, half) for out in eqn.outvars]
    new.add(eqn.replace(invars=operands, outvars=results))
    is_read_in_float32 = any(rounding.half_of_all_readers(graph, x) != half for x in eqn.outvars)
    if is_read_in_float32:
        new.add(eqn)
    for result, out in zip(results, eqn.outvars, strict=True):
        (new.offer if is_read_in_float32 else new.convert)(result, out)


def _cancel(graph: Graph, edit: Editor, eqn: JaxprEqn) -> None:
    """Replaces a cast of state back to half with the half copy that already exists."""
    (value,), (out,) = eqn.invars, eqn.outvars
    half = _state_dtype(value, graph.role(value), graph.use(value))
    if half is not None and half == equations.dtype(out):
        new = edit.replace(eqn)
        new.convert(new.copy(value, half), out)


def _at_boundary(graph: Graph, eqn: JaxprEqn) -> tuple[boundaries.Halves, boundaries.Halves]:
    """The operands and the results of a call that are state, and can be passed in half."""
    halves = {n: source for n, x in enumerate(eqn.invars) if (source := graph.upcast_from(x))}
    carries, first = dict(calls.carries(eqn)), boundaries.count_constants(eqn)
    # Upcasts of scanned operands move into the loop, parameters included. Otherwise the scan would
    # make an fp32 copy of each before its first iteration.
    scanned = range(first + len(carries), len(eqn.invars)) if eqn.primitive.name == "scan" else ()
    operands = {n: equations.aval(halves[n]).dtype for n in scanned if n in halves}
    if not any(flag in graph.use(out) for out in eqn.outvars for flag in STORED_IN.values()):
        return operands, {}
    inputs, outputs = analysis.ports(graph, eqn)
    results = {n: half for n, port in enumerate(outputs) if (half := _only_stored_in(port))}
    operands |= {n: results[result] for n, result in carries.items() if result in results}
    for n, port in enumerate(inputs):
        is_state = _state_dtype(*port[:3]) and n >= first and not port.is_carried
        if is_state and (half := _only_stored_in(port)):
            operands[n] = half
    return operands, results


def _only_stored_in(port: Port) -> DType | None:
    """The half dtype of the state that a value goes into, if all its readers round it to that."""
    half = port.use.shared_half
    is_stored = half and STORED_IN[half] in port.use and equations.is_float32(port.atom)
    return half if is_stored else None
