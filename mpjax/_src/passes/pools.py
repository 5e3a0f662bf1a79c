"""Writing a small max pool as selections among slices, so that the `remat` pass can recompute it.

    y = reduce_window_max[window=2] x   ->   a = slice x[0::2]
                                             b = slice x[1::2]
                                             y = select_n (gt b a) a b

That pass never recomputes `reduce_window_max`, so autodiff would save the pool's fp32 operand.
Pooling a half copy would change the gradient: rounding makes ties, which send a gradient to another
element, and overlapping windows would sum cotangents in half.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
from jax import Array, lax

from mpjax._src.ir import equations, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util import devices

_LARGEST_WINDOW = 9


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if eqn.primitive is not lax.reduce_window_max_p or not graph.region(eqn).is_half:
            continue
        (x,), (out,), params = eqn.invars, eqn.outvars, eqn.params
        if not rounding.is_activation(x, graph.role(x)):
            continue
        sizes = *params["window_dimensions"], *equations.shape(out)
        is_dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
        if is_dilated or not all(isinstance(n, int | np.integer) and n for n in sizes):
            edit.note(eqn, "its window is dilated, or its size is zero or symbolic")
        elif math.prod(params["window_dimensions"]) > _LARGEST_WINDOW:
            edit.note(eqn, f"its window has more than {_LARGEST_WINDOW} elements")
        elif devices.device_for(equations.aval(x)).platform == "tpu":
            edit.note(eqn, "a TPU has its own operations for pools")
        else:
            pool = functools.partial(_pool, equations.shape(out), **params)
            edit.replace(eqn).call(pool, [x], [out])


def _pool(shape: tuple[int, ...], x: Array, **window: Any) -> Array:
    """A max pool whose result has `shape`. As in JAX, the first maximum wins, and NaN beats all."""
    strides = window["window_strides"]
    x = lax.pad(x, np.float32(-np.inf), [(low, high, 0) for low, high in window["padding"]])
    spans = (np.array(shape) - 1) * strides + 1
    starts = itertools.product(*map(range, window["window_dimensions"]))
    best, *others = (lax.slice(x, start, (spans + start).tolist(), strides) for start in starts)
    for each in others:
        best = lax.select((each > best) | (each != each), each, best)
    return best
