"""Small tools for reading and building equations."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from mpjax._compat import jax_internals

_SYMBOLIC_SIZE = 128  # stands in for a dimension of unknown size when sizes are compared


def size(atom: Any) -> int:
    shape = getattr(atom.aval, "shape", ())
    return math.prod(n if isinstance(n, int) else _SYMBOLIC_SIZE for n in shape)


def dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)


def variables(atoms: Iterable[Any]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def retyped(atom: Any, new_dtype: Any) -> Var:
    """A new variable of the same shape and sharding."""
    return Var(atom.aval.update(dtype=new_dtype, weak_type=False))


def beside(
    eqn: JaxprEqn, primitive: Primitive, inputs: Sequence[Any], output: Var, /, **params: Any
) -> JaxprEqn:
    """A pure equation with the source line and region of `eqn`."""
    return eqn.replace(
        primitive=primitive,
        invars=list(inputs),
        outvars=[output],
        params=params,
        effects=frozenset(),
    )


def conversion(eqn: JaxprEqn, source: Any, target: Var) -> JaxprEqn:
    aval: Any = target.aval
    return beside(
        eqn,
        primitives.convert_element_type_p,
        [source],
        target,
        new_dtype=aval.dtype,
        weak_type=aval.weak_type,
        sharding=None,
    )


def is_conversion(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.convert_element_type_p and eqn.params["sharding"] is None


def producers(eqns: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def readers(eqns: Iterable[JaxprEqn], outputs: Iterable[Any]) -> dict[Var, list[Any]]:
    """The equations that read each variable; `None` stands for the caller of the jaxpr."""
    found: dict[Var, list[Any]] = collections.defaultdict(list)
    for eqn in eqns:
        for var in dict.fromkeys(variables(eqn.invars)):
            found[var].append(eqn)
    for var in variables(outputs):
        found[var].append(None)
    return found


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if jax_internals.is_jaxpr(item):
                yield jax_internals.body_of(item)
