"""Running a converted jaxpr outside any transformation, without compiling it again at each call.

Each function that the model had jitted is compiled as one program, even though the normal form
inlined it, and so is each loop and branch. Their jaxprs are new objects at each call, so compiled
programs are cached by the structure of the jaxpr.
"""

import dataclasses
import functools
import hashlib
import itertools
import traceback
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import equations, normal_form
from mpjax._src.ir.evaluation import Environment

_CONTROL_FLOW = frozenset({"scan", "while", "cond"})


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A jaxpr that compares and hashes by its structure."""

    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(keyed: _Keyed) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(jax_internals.evaluate, keyed.jaxpr))


def evaluate(jaxpr: AnyJaxpr) -> list[jax.Array]:
    """Runs a jaxpr that has no arguments. Under `jax.debug_nans`, it names the line at fault."""
    body = jax_internals.body_of(jaxpr)
    values = Environment(body.constvars, jax_internals.consts_of(jaxpr))
    readers = equations.readers(body.eqns, body.outvars)

    for name, group in itertools.groupby(body.eqns, _compiled_with):
        for eqns in [list(group)] if name else ([eqn] for eqn in group):
            inside = set(eqns)
            made = (var for eqn in eqns for var in eqn.outvars)
            outputs = [var for var in made if not inside.issuperset(readers[var])]
            if name and (program := _as_one_program(eqns, outputs)):
                run, operands = program
                values.write(outputs, run(*values.read(operands)))
            else:
                values.run(eqns, _apply)
            for var in equations.inputs_of(eqns):
                if readers[var][-1] in inside:
                    del values[var]
    return values.read(body.outvars)


def checks_values() -> bool:
    """Whether JAX has been told to raise at the first NaN or inf."""
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


def _compiled_with(eqn: JaxprEqn) -> Hashable:
    """A key that neighbouring equations share if they compile together. `None` to run op by op."""
    if eqn.effects or checks_values():
        return None
    return normal_form.outermost_call(eqn) or (eqn if eqn.primitive.name in _CONTROL_FLOW else None)


def _apply(eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    try:
        return jax_internals.apply_equation(eqn, operands)
    except FloatingPointError as error:
        # The traceback lacks the model's frames, since the model was traced before it ran.
        frames = [(*line, "the model", None) for line in jax_internals.source_lines(eqn)]
        error.add_note("It was computed here:\n" + "".join(traceback.format_list(frames[2::-1])))
        raise


def _as_one_program(
    eqns: list[JaxprEqn], outputs: list[Var]
) -> tuple[Callable[..., list[jax.Array]], list[Atom]] | None:
    """Returns a jitted function for some equations and its operands, or `None` if unhashable.

    Literals are among the operands, as they may change from call to call.
    """
    binders = equations.inputs_of(eqns)
    operands: list[Atom] = list(binders)

    def bound(atom: Atom) -> Atom:
        if not isinstance(atom, Literal):
            return atom
        operands.append(atom)
        binders.append(Var(atom.aval))
        return binders[-1]

    closed = [eqn.replace(invars=list(map(bound, eqn.invars))) for eqn in eqns]
    jaxpr = equations.jaxpr_of(binders, outputs, closed)
    try:
        return _compiled(_Keyed(_key(jaxpr), jaxpr)), operands
    except TypeError:  # a parameter that cannot be hashed
        return None


def _equation_key(eqn: JaxprEqn) -> Hashable:
    # Derivative rules are left out of the key, since nothing differentiates an eager call.
    names = (name for name in eqn.params if name not in jax_internals.DERIVATIVE_RULES)
    return eqn.primitive, eqn.ctx, tuple((name, _key(eqn.params[name])) for name in names)


def _constant_key(value: object) -> Hashable:
    """Identifies a constant. A NumPy array is hashed too, as it may be changed in place."""
    if isinstance(value, jax.Array) or not hasattr(value, "__array__"):
        return id(value), None
    return id(value), hashlib.blake2b(np.asarray(value).tobytes()).digest()


def _key(value: object) -> Hashable:
    """A key that is equal for two jaxprs, or parameters of equations, that compute the same."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if not jax_internals.is_jaxpr(value):
        return value
    body = jax_internals.body_of(value)
    numbers: dict[Var, int] = {}

    def identity(atom: Atom) -> Hashable:
        if isinstance(atom, Var):
            return numbers.setdefault(atom, len(numbers))
        is_number = not equations.shape(atom) and not isinstance(atom.val, jax.Array)
        return np.asarray(atom.val).tobytes() if is_number else _constant_key(atom.val)

    def atoms(*items: Atom) -> Hashable:
        return tuple((atom.aval, identity(atom)) for atom in items)

    return (
        tuple(map(_constant_key, jax_internals.consts_of(value))),
        atoms(*body.constvars, *body.invars),
        tuple((_equation_key(eqn), atoms(*eqn.invars, *eqn.outvars)) for eqn in body.eqns),
        atoms(*body.outvars),
    )
