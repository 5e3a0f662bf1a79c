"""Following the axes of an array through transposes, reshapes and broadcasts.

An `Axis` is a logical axis, such as "heads", and keeps its identity wherever it is moved. A
`Layout` lists, for each dimension of an array, the axes that were merged into it. A dimension of
size 1 has none. When a reshape splits an axis, every layout that holds it sees the parts.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.ir import equations

# Primitives that change neither the value nor the position of any element.
IDENTITIES = frozenset({"copy", "name", "pvary", "sharding_constraint"})


@dataclasses.dataclass(eq=False)
class Axis:
    size: int
    parts: tuple["Axis", ...] = ()


Layout: TypeAlias = tuple[tuple[Axis, ...], ...]


def fresh(shape: Iterable[int]) -> Layout:
    """A layout with a new axis for each dimension."""
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def flatten(dimensions: Iterable[Iterable[Axis]]) -> list[Axis]:
    """The axes in these dimensions, in order, each replaced by its parts if it has been split."""
    return [
        leaf for axes in dimensions for axis in axes for leaf in flatten([axis.parts]) or [axis]
    ]


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def broadcast_from(layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout of an elementwise equation's operand of this shape, from the result's layout."""
    return tuple(() if n == 1 else axes for axes, n in zip(layout, shape, strict=False))


def after(eqn: JaxprEqn, layout: Layout) -> Layout | None:
    """The layout of an equation's result, or `None` unless it only rearranges its operand."""
    if eqn.primitive.name == "transpose":
        return tuple(layout[n] for n in eqn.params["permutation"])
    old, new = equations.shape(eqn.invars[0]), equations.shape(eqn.outvars[0])
    keeps_all = _keeps_order(eqn) and math.prod(old) == math.prod(new)
    return _reshaped(layout, new) if keeps_all else None


def before(eqn: JaxprEqn, layout: Layout) -> Layout | None:
    """The layout of an equation's operand, or `None` unless it is only rearranged or repeated."""
    name, shape = eqn.primitive.name, equations.shape(eqn.invars[0]) if eqn.invars else ()
    if name == "transpose":
        order = list(eqn.params["permutation"])
        return tuple(layout[order.index(n)] for n in range(len(shape)))
    if name == "broadcast_in_dim" and len(eqn.invars) == 1:
        return broadcast_from(tuple(layout[n] for n in eqn.params["broadcast_dimensions"]), shape)
    if name == "tile" and len(shape) == len(layout):
        pairs = zip(layout, eqn.params["reps"], shape, strict=True)
        split = [_reshaped((axes,), (repeats, n)) for axes, repeats, n in pairs]
        return None if None in split else tuple(each[1] for each in split if each)
    return _reshaped(layout, shape) if _keeps_order(eqn) else None


def _keeps_order(eqn: JaxprEqn) -> bool:
    """Whether an equation leaves the elements in their row-major order, as a reshape does."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        dimensions = list(eqn.params["broadcast_dimensions"])
        return len(eqn.invars) == 1 and dimensions == sorted(dimensions)
    if name == "reshape":
        return len(eqn.invars) == 1 and eqn.params["dimensions"] is None
    if name == "slice":
        return equations.shape(eqn.invars[0]) == equations.shape(eqn.outvars[0])
    return name == "squeeze" or name in IDENTITIES


def _reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout after a reshape, with axes split as needed. `None` if the sizes do not divide."""
    left, dimensions = flatten(layout), []
    for wanted in shape:
        axes = []
        while wanted > 1:
            axis = left.pop(0)
            if wanted % axis.size and axis.size % wanted:
                return None
            if axis.size > wanted:
                axis.parts = Axis(wanted), Axis(axis.size // wanted)
                axis, *rest = axis.parts
                left[:0] = rest
            axes.append(axis)
            wanted //= axis.size
        dimensions.append(tuple(axes))
    return tuple(dimensions)


def narrowed(x: Array, layout: Layout, kept: Iterable[Axis]) -> tuple[Array, Layout]:
    """Slices `x` to index 0 along every axis not in `kept`. Returns the slice and its layout."""
    present, wanted = flatten(layout), flatten([kept])
    if set(present) <= set(wanted):
        return x, layout
    sizes = [axis.size if axis in wanted else 1 for axis in present]
    x = lax.slice(x.reshape([axis.size for axis in present]), [0] * len(sizes), sizes)
    return x, tuple((axis,) if axis in wanted else () for axis in present)


def rearranged(x: Array, old: Layout, new: Layout, *, repeat: bool = True) -> Array:
    """Transposes, reshapes and broadcasts `x` from one layout to another.

    If `repeat` is false, a dimension that has none of the axes of `x` gets size 1, and is not
    broadcast.
    """
    present, dimensions = flatten(old), [flatten([axes]) for axes in new]
    dimensions = [axes if repeat or set(axes) & set(present) else [] for axes in dimensions]
    wanted = flatten(dimensions)
    x = x.reshape([axis.size for axis in present])
    x = x.transpose([present.index(axis) for axis in wanted if axis in present])
    x = x.reshape([axis.size if axis in present else 1 for axis in wanted])
    return jnp.broadcast_to(x, [axis.size for axis in wanted]).reshape(list(map(size, dimensions)))
