"""Helpers for reading and building equations, and for working with the dimensions of matmuls.

An `Atom` is an operand of an equation: a variable or a literal. A matmul is a `dot_general`, a
`ragged_dot` or a convolution.
"""

import collections
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from mpjax._src.compat.jax_dtypes import format_of, is_stored
from mpjax._src.compat.jax_internals import UNNAMED, Atom, source_lines
from mpjax._src.ir import kinds
from mpjax._src.ir.define import cast_p
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import FLOAT32, HALF, DType

Readers: TypeAlias = dict[Atom, list[JaxprEqn | None]]

_SYMBOLIC_SIZE = 128  # stands in for a dimension of unknown size when sizes are compared


def aval(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def rank(atom: Atom) -> int:
    return len(shape(atom))


def count(dimensions: Iterable[object]) -> int:
    """The product of some dimensions, with a typical size in place of each symbolic one."""
    return math.prod(
        int(n) if isinstance(n, int | np.integer) else _SYMBOLIC_SIZE for n in dimensions
    )


def size(atom: Atom) -> int:
    return count(shape(atom))


def dtype(atom: Atom) -> Any:
    """The dtype of a value, with a stored dtype as its plain one. `None` for a JAX effect token."""
    return format_of(getattr(atom.aval, "dtype", None))


def is_array(atom: Atom) -> bool:
    """Whether a value is an array. A Ref is not, though it has a dtype too."""
    return isinstance(atom.aval, ShapedArray)


def is_float32(atom: Atom) -> bool:
    return is_array(atom) and dtype(atom) == FLOAT32


def is_inexact(atom: Atom) -> bool:
    return dtype(atom) is not None and jnp.issubdtype(dtype(atom), jnp.inexact)


def is_vector(atom: Atom) -> bool:
    """Whether at most one axis is longer than 1, as with a bias."""
    return sum(n != 1 for n in shape(atom)) <= 1


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    """The atoms that are not literals."""
    return (atom for atom in atoms if not isinstance(atom, Literal))


def retyped(atom: Atom, new_dtype: DType) -> Var:
    """A new variable with the shape and sharding of `atom`, and the dtype `new_dtype`."""
    return Var(aval(atom).update(dtype=new_dtype, weak_type=False))


def new_eqn(
    eqn: JaxprEqn, primitive: Primitive, inputs: Sequence[Atom], *outputs: Var, **params: object
) -> JaxprEqn:
    """A new pure equation, with the source line and the policy of `eqn`."""
    return eqn.replace(
        primitive=primitive,
        invars=list(inputs),
        outvars=list(outputs),
        params=params,
        effects=frozenset(),
    )


def source_line(eqn: JaxprEqn) -> str:
    """The user's `file:line` for an equation, or else its name."""
    return next((f"{file}:{line}" for file, line in source_lines(eqn)), kinds.name_of(eqn))


def without_scopes(eqn: JaxprEqn) -> JaxprEqn:
    """The equation without its named scopes, for use where a caller or a body already has them."""
    names = source_info_util.new_name_stack()
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def conversion(eqn: JaxprEqn, source: Atom, target: Var) -> JaxprEqn:
    """A cast from `source` to the dtype of `target`, with the source line and policy of `eqn`."""
    if is_stored(aval(source).dtype) or is_stored(aval(target).dtype):
        return new_eqn(eqn, cast_p, [source], target, dtype=aval(target).dtype)
    return new_eqn(
        eqn,
        primitives.convert_element_type_p,
        [source],
        target,
        new_dtype=dtype(target),
        weak_type=aval(target).weak_type,
        sharding=None,
    )


def is_conversion(eqn: JaxprEqn) -> bool:
    """Whether an equation is a cast that changes nothing but the dtype."""
    is_stock = eqn.primitive is primitives.convert_element_type_p
    return eqn.primitive is cast_p or (is_stock and eqn.params["sharding"] is None)


def is_upcast(eqn: JaxprEqn) -> bool:
    """Whether an equation casts a half value to fp32."""
    return is_conversion(eqn) and dtype(eqn.invars[0]) in HALF and is_float32(eqn.outvars[0])


def producers(eqns: Iterable[JaxprEqn]) -> dict[Atom, JaxprEqn]:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def readers(eqns: Iterable[JaxprEqn], outputs: Iterable[Atom]) -> Readers:
    """The equations that read each variable; `None` stands for the caller of the jaxpr."""
    found: Readers = collections.defaultdict(list)
    for eqn in eqns:
        for var in dict.fromkeys(variables(eqn.invars)):
            found[var].append(eqn)
    for var in variables(outputs):
        found[var].append(None)
    return found


def substitute(atoms: Iterable[Atom], renamed: Mapping[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def substituted(eqn: JaxprEqn, renamed: Mapping[Var, Atom]) -> JaxprEqn:
    """The equation with some of its operands replaced."""
    if not any(var in renamed for var in variables(eqn.invars)):
        return eqn
    return eqn.replace(invars=substitute(eqn.invars, renamed))


def read_by(eqns: Iterable[JaxprEqn]) -> set[Var]:
    return {var for eqn in eqns for var in variables(eqn.invars)}


def inputs_of(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """The variables that these equations read but do not compute."""
    made = producers(eqns)
    read = (var for eqn in eqns for var in variables(eqn.invars) if var not in made)
    return list(dict.fromkeys(read))


def upstream(
    eqns: Sequence[JaxprEqn], outputs: Iterable[Atom], takes: Callable[..., object]
) -> list[JaxprEqn]:
    """Goes backwards, and returns the equations for which `takes(eqn, read)` holds, in order.

    `read` lists the results of `eqn` that are among `outputs`, or that a taken equation reads.
    """
    needed, taken = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if takes(eqn, [var for var in eqn.outvars if var in needed]):
            needed.update(variables(eqn.invars))
            taken.append(eqn)
    return taken[::-1]


def ancestors(eqns: Sequence[JaxprEqn], atoms: Iterable[Atom]) -> list[JaxprEqn]:
    """The equations that these values are computed by, in order."""
    return upstream(eqns, atoms, lambda _, read: read)


def live(
    eqns: Sequence[JaxprEqn], outputs: Iterable[Atom], spare: Container[Var] = ()
) -> list[JaxprEqn]:
    """Removes dead equations, if they are pure and either plain or compute a `spare` variable.

    Plain equations are layout changes, elementwise operations and reductions.
    """

    def may_go(eqn: JaxprEqn) -> bool:
        is_plain = kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
        return (is_plain or any(var in spare for var in eqn.outvars)) and not eqn.effects

    return upstream(eqns, outputs, lambda eqn, read: read or not may_go(eqn))


def jaxpr_of(inputs: Sequence[Var], outputs: Sequence[Atom], eqns: Sequence[JaxprEqn]) -> Jaxpr:
    """A jaxpr without constants or effects."""
    return Jaxpr((), inputs, outputs, eqns, debug_info=UNNAMED)


def checkpoint(
    eqns: Sequence[JaxprEqn], readers: Readers, policy: Callable[..., bool] | None = None
) -> JaxprEqn:
    """Wraps pure equations in one `jax.checkpoint`, which returns the values read outside it."""
    inside, inputs, last = set(eqns), inputs_of(eqns), eqns[-1]
    outputs = [var for eqn in eqns for var in eqn.outvars if not inside.issuperset(readers[var])]
    jaxpr = jaxpr_of(inputs, outputs, eqns)
    params = {"jaxpr": jaxpr, "prevent_cse": False, "differentiated": False, "policy": policy}
    return new_eqn(without_scopes(last), primitives.remat_p, inputs, *outputs, **params)


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.conv_general_dilated_p


def dot_dimensions(eqn: JaxprEqn) -> lax.DotDimensionNumbers:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def is_batched(eqn: JaxprEqn) -> bool:
    return not is_convolution(eqn) and bool(dot_dimensions(eqn)[1][0])


def contraction_length(eqn: JaxprEqn) -> int:
    """How many products are summed for each element of a matmul's result."""
    if is_convolution(eqn):
        axes = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        (_, axes), _ = dot_dimensions(eqn)
    return count(shape(eqn.invars[1])[axis] for axis in axes)


def flops(eqn: JaxprEqn) -> int:
    return 2 * size(eqn.outvars[0]) * contraction_length(eqn)


def changes_mesh(eqn: JaxprEqn) -> bool:
    """Whether an equation is a `reshard` between two meshes, as at both ends of `auto_axes`.

    No rewrite may span one, since all of its equations are traced with a single mesh.
    """
    meshes = (aval(atom).sharding.mesh for atom in (*eqn.invars, *eqn.outvars))
    return eqn.primitive.name == "reshard" and len(set(meshes)) > 1


def only_sums(eqn: JaxprEqn, side: int) -> bool:
    """Whether a matmul only sums the operand at `side`, as `losses @ weights` sums `losses`.

    That is so if the other operand adds no axis to the result.
    """
    if eqn.primitive.name != "dot_general":
        return False
    summed, batch = dot_dimensions(eqn)
    return rank(eqn.invars[1 - side]) == len(summed[0]) + len(batch[0])


def free_axes(dimensions: lax.DotDimensionNumbers, side: int, rank: int) -> list[int]:
    """The axes of a dot's operand that are neither contracted nor batched. `side` 0 is the left."""
    summed, batch = dimensions
    return [n for n in range(rank) if n not in (*summed[side], *batch[side])]


def result_axes(dimensions: lax.DotDimensionNumbers, *ranks: int) -> list[dict[int, int]]:
    """For each operand of a dot, a map from its uncontracted axes to the axes of the result."""
    (lhs, rhs), batch = [free_axes(dimensions, *each) for each in enumerate(ranks)], dimensions[1]
    orders = [*batch[0], *lhs], [*batch[1], *[None] * len(lhs), *rhs]
    return [{n: place for place, n in enumerate(order) if n is not None} for order in orders]
