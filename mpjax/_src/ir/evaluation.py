"""Going between Python and jaxprs: tracing a call, and running equations with a hook."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.util.dtypes import PyTree
from mpjax._src.util.trees import map_leaves

Apply: TypeAlias = Callable[[JaxprEqn, list[Any]], Sequence[object]]


class Environment(dict[Var, Any]):
    """The values of variables: arrays, Refs, tokens, or an interpreter's stand-ins for them."""

    def __init__(self, variables: Iterable[Var], values: Iterable[object]) -> None:
        self.write(variables, values)

    def write(self, variables: Iterable[Var], values: Iterable[object]) -> None:
        self.update(zip(variables, values, strict=True))

    def read(self, atoms: Iterable[Atom]) -> list[Any]:
        return [self.literal(atom) if isinstance(atom, Literal) else self[atom] for atom in atoms]

    def literal(self, atom: Literal) -> object:
        """The value of a literal. An interpreter may override it."""
        return atom.val

    def run(self, eqns: Iterable[JaxprEqn], apply: Apply = jax_internals.apply_equation) -> None:
        """Runs equations in order. `apply(eqn, operands)` gives the results of each."""
        for eqn in eqns:
            self.write(eqn.outvars, apply(eqn, self.read(eqn.invars)))


def evaluate(
    jaxpr: AnyJaxpr, args: Sequence[object], apply: Apply, consts: Sequence[object] | None = None
) -> list[Any]:
    """Like `jax.core.eval_jaxpr`, but `apply` runs each equation. Frees values after last use."""
    body = jax_internals.body_of(jaxpr)
    consts = jax_internals.consts_of(jaxpr) if consts is None else consts
    values = Environment((*body.constvars, *body.invars), (*consts, *args))
    last_use: dict[Var, JaxprEqn | None] = {var: eqn for eqn in body.eqns for var in _touched(eqn)}
    last_use.update((atom, None) for atom in body.outvars if isinstance(atom, Var))
    for eqn in body.eqns:
        values.run([eqn], apply)
        for var in _touched(eqn):
            if last_use[var] is eqn:
                del values[var]
    return values.read(body.outvars)


def scan(eqn: JaxprEqn, body: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
    """Runs a scan equation with another body, which takes and returns flat lists as its jaxpr does.

    Further operands are scanned over too, and further results are stacked. Both may be pytrees.
    """
    fixed, carried = jax_internals.scan_operand_counts(eqn)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = list(body(*operands[:fixed], *carry, *xs))
        return outputs[:carried], outputs[carried:]

    start, xs = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
    # `lax.scan` does not accept a symbolic length, so it is passed only if nothing is scanned over.
    length = None if jax.tree.leaves(xs) else eqn.params["length"]
    carry, ys = lax.scan(step, start, xs, length, eqn.params["reverse"], eqn.params["unroll"])
    return [*carry, *ys]


def _touched(eqn: JaxprEqn) -> set[Var]:
    return {atom for atom in (*eqn.invars, *eqn.outvars) if isinstance(atom, Var)}


@dataclasses.dataclass(frozen=True)
class Traced:
    """A call that has been traced. Its result holds tracers, which are the outputs of the jaxpr."""

    jaxpr: AnyJaxpr
    abstract_result: PyTree
    outputs: Sequence[jax.Array]

    def result(self, values: Sequence[jax.Array]) -> PyTree:
        """What the call returned, with `values` for the outputs of the jaxpr."""
        # A constant output evaluates to a NumPy value, which `+=` would change in place.
        arrays = [value if isinstance(value, jax.Array) else jnp.asarray(value) for value in values]
        by_id = {id(old): new for old, new in zip(self.outputs, arrays, strict=True)}
        return map_leaves(lambda leaf: by_id.get(id(leaf), leaf), self.abstract_result)


def trace(call: Callable[[], PyTree]) -> Traced:
    """Traces a call to a jaxpr. The leaves of its result that are not tracers stay as they are.

    The arrays that `call` closes over, tracers included, become constants of the jaxpr.
    """
    returned: list[PyTree] = []
    outputs: dict[int, jax.Array] = {}

    def note_output(leaf: PyTree) -> PyTree:
        if jax_internals.belongs_to(leaf, jax_internals.current_trace()):
            outputs[id(leaf)] = leaf
        return leaf

    def mpjax_region() -> list[jax.Array]:
        with jax.check_tracer_leaks(checks_leaks):
            returned.append(map_leaves(note_output, call()))
        return list(outputs.values())

    # The result outlives this one trace on purpose, until `Traced.result` replaces its tracers.
    checks_leaks = jax.check_tracer_leaks.value
    with jax.check_tracer_leaks(False):
        jaxpr = jax.make_jaxpr(mpjax_region)()
    return Traced(jaxpr, returned[0], list(outputs.values()))
