"""Upcasting a stack of half weights inside its loop, one layer at a time.

    w32 = convert w16
    y   = scan[body] x w32   ->   y = scan[convert; body] x w16

Neither the stack nor its gradient then exists in fp32. Each element of the gradient is rounded in
the iteration that computes it, with the same result as rounding the whole gradient afterwards.

This has two limits. If the loss calls the model more than once, each call rounds its own part of
the gradient. `warnings_for` finds two separate calls, but not a call in a loop. And the whole stack
is upcast after all if anything else in the same trace reads it, such as a penalty or a second call
in a loss that is traced whole, or if a `jit` stands between `mpjax.grad` and the policy.
"""

from collections.abc import Iterable, Mapping, Sequence

from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.passes import boundaries
from mpjax._src.rewrite.editor import Editor, Note

_ROUNDED_TWICE = (
    "mpjax found stacked bf16 layers that this loss calls twice. Each call rounds its gradient "
    "before the two are added, which loses digits if they cancel. Call the model once on both "
    "batches, or add them in fp32 with loss_fn = mpjax.autocast(loss_fn, policy)."
)


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if eqn.primitive.name == "scan":
            first = sum(jax_internals.scan_operand_counts(eqn))
        elif kinds.is_a(eqn, kinds.Kind.REMAT):
            first = 0  # with the upcast outside, the fp32 weight would be saved as a residual
        else:
            continue
        halves = {
            n: half
            for n, atom in enumerate(eqn.invars)
            if n >= first and (half := rounding.half_behind(graph, atom))
        }
        if halves and graph.region(eqn).origin is not None:
            new = edit.replace(eqn, details=_taken_from_grad(graph, eqn, halves))
            boundaries.narrow(new, halves, {})


def _taken_from_grad(graph: Graph, eqn: JaxprEqn, places: Iterable[int]) -> tuple[str, ...]:
    """The ids of the weights whose gradients this call rounds, in place of `mpjax.grad`."""
    firsts = equations.variables(rounding.before_rearranging(graph, eqn.invars[n]) for n in places)
    return tuple(str(id(graph.consts[x])) for x in firsts if x in graph.place.upcast_by_grad)


def warnings_for(
    notes: Sequence[Note], rounded_by: Mapping[int, set[object]], call: object
) -> list[str]:
    """Returns a warning if two calls in one loss each round their part of a weight's gradient.

    `rounded_by` maps the id of each weight to the calls that have done so. This function adds
    `call`.
    """
    fired = (note for note in notes if note.name == "stacks" and not note.reason)
    callers = [rounded_by[int(key)] for note in fired for key in note.details]
    for each in callers:
        each.add(call)
    return [_ROUNDED_TWICE] if any(len(each) == 2 for each in callers) else []
