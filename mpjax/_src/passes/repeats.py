"""Writing a gather that repeats each element, as nearest-neighbour resizing does, as a broadcast.

    y = gather x [0, 0, 1, 1, 2, 2]   ->   y = reshape (broadcast_in_dim x)

The transpose of a gather scatters into an fp32 array. The transpose of a broadcast is a sum, which
XLA fuses.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.evaluation import Environment
from mpjax._src.ir.graph import Graph, Role
from mpjax._src.rewrite.editor import Editor


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if eqn.primitive.name == "gather" and (found := _axis_and_count(graph, eqn)):
            x, indices = eqn.invars
            new = edit.replace(eqn, ignores=[indices])
            new.call(
                functools.partial(jnp.repeat, axis=found[0], repeats=found[1]), [x], eqn.outvars
            )


def _axis_and_count(graph: Graph, eqn: JaxprEqn) -> tuple[int, int] | None:
    """For a gather that is a `jnp.repeat` of an activation: its axis and its count."""
    (x, indices), numbers = eqn.invars, eqn.params["dimension_numbers"]
    shape, axes = equations.shape(x), numbers.start_index_map
    others = tuple(n for n in range(len(shape)) if n not in axes)
    is_along_one_axis = (
        rounding.is_activation(x, graph.role(x))
        and graph.role(indices) is Role.NONE
        and not jax_internals.has_typed_sharding(x.aval)
        and equations.shape(indices)[1:] == (1,)
        and (numbers.collapsed_slice_dims, numbers.offset_dims) == (axes, others)
        and all(eqn.params["slice_sizes"][n] == shape[n] for n in others)
    )
    steps = equations.ancestors(graph.eqns, [indices]) if is_along_one_axis else []
    is_plain = all(kinds.is_a(step, kinds.Kind.ELEMENTWISE | kinds.Kind.LAYOUT) for step in steps)
    is_static = not any(map(jax.export.is_symbolic_dim, (*shape, *equations.shape(indices))))
    if not (steps and is_plain and is_static) or equations.inputs_of(steps):
        return None
    with jax.ensure_compile_time_eval():
        (values := Environment([], [])).run(steps)
    found, length = np.ravel(values[indices]), shape[axes[0]]  # type: ignore[index]
    count = len(found) // max(length, 1)
    return (axes[0], count) if np.array_equal(found, np.arange(length).repeat(count)) else None
