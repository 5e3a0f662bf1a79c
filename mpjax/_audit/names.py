"""Naming results, parameters and their parts as the user would."""

import contextlib
import inspect

import jax

from mpjax import _frameworks
from mpjax._audit import lines
from mpjax._audit.parts import Part
from mpjax._audit.program import Program, Subject
from mpjax._compat import jax_internals
from mpjax._engine.jaxprs.regions import Region


def of(part: Part, subject: Subject, *, is_gradient: bool) -> str:
    index = ", ".join(":" if isinstance(n, slice) else str(n) for n in part.at)
    if is_gradient:
        weight = subject.marked.weights[part.place]
        name = f"the gradient of {_path(weight, subject) or _by_reader(weight, subject.marked)}"
        return f"slice [{index}] of {name}" if index else name
    path = subject.marked.paths[part.place]
    name = f"the result {path}" if path else "the result"
    return f"row [{index}] of {name}" if index else name


def _path(weight: jax.Array, subject: Subject) -> str | None:
    for label, argument in subject.arguments():
        for variable in _frameworks.variables(argument):
            if variable.value is weight:
                path = [*map(str, variable.path)]
                # A place in a list is no name by itself.
                is_unnamed = label and (not path or path[0].isdigit())
                return "/".join([label, *path] if is_unnamed else path)
    # A closure may hold anything, and not all of it can be flattened.
    for function in filter(inspect.isfunction, (x for _, x in subject.arguments())):
        with contextlib.suppress(TypeError, ValueError):
            seen = inspect.getclosurevars(inspect.unwrap(function))
            for variable in _frameworks.variables({**seen.globals, **seen.nonlocals}):
                if variable.value is weight:
                    return "/".join(map(str, variable.path))
    return None


def _by_reader(weight: jax.Array, program: Program) -> str:
    """For one that no path leads to."""
    body, consts = jax_internals.body_of(program.jaxpr), jax_internals.consts_of(program.jaxpr)
    own = {id(var) for var, const in zip(body.constvars, consts, strict=True) if const is weight}
    readers = (eqn for eqn in body.eqns if not own.isdisjoint(map(id, eqn.invars)))
    places = (f" that {lines.locate(eqn, Region().of(eqn)).name} reads" for eqn in readers)
    return f"the array of shape {weight.shape}{next(places, '')}"
