"""Making fp32 matmuls really fp32. At the default precision a TPU runs them in bf16.

    y = dot_general[precision=None] x w   ->   y = dot_general[precision=HIGHEST] x w

Matmuls under `full_precision` get `HIGHEST`. Those of an fp32 module inside a half policy get at
least `HIGH`.
"""

import jax.numpy as jnp
from jax import lax

from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.rewrite.editor import Editor


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if not kinds.is_a(eqn, kinds.Kind.MATMUL):
            continue
        region, asked = graph.region(eqn), rounding.precisions(eqn)
        is_wide = any(equations.dtype(x) in (jnp.float32, jnp.complex64) for x in eqn.invars[:2])
        if region.is_half or region.least_precision is None or not is_wide:
            continue
        if not all(each in (*rounding.PLAIN_PRECISIONS, lax.Precision.HIGHEST) for each in asked):
            edit.note(eqn, "its precision= names an algorithm")
            continue
        least = lax.Precision.HIGHEST if lax.Precision.HIGHEST in asked else region.least_precision
        edit.replace(eqn).add(eqn.replace(params={**eqn.params, "precision": (least, least)}))
