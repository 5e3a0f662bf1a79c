"""Cutting a program into checkpoints, so that differentiating it op by op takes little memory.

Op by op nothing fuses, and every intermediate would be a residual. With n equations in about
sqrt(n) checkpoints, only the values between them are, and those of one checkpoint at a time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.equations import Readers
from mpjax._engine.jaxprs.kinds import Kind


def checkpointed(jaxpr: AnyJaxpr) -> AnyJaxpr:
    body = jax_internals.body_of(jaxpr)
    readers = equations.readers(body.eqns, body.outvars)
    eqns = [
        equations.checkpoint(segment, readers, body) if len(segment) > 1 else segment[0]
        for segment in _segments(_hoisted(body.eqns, readers), 2 * math.isqrt(len(body.eqns)))
    ]
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns))


def _hoisted(eqns: Sequence[JaxprEqn], readers: Readers) -> list[JaxprEqn]:
    """A step that uses a value up comes right after that value, or all gradients would wait."""
    chains: dict[Var, list[JaxprEqn]] = {}
    ordered: list[list[JaxprEqn]] = []
    for eqn in eqns:
        made = [var for var in equations.variables(eqn.invars) if var in chains]
        uses_up = len(made) == 1 and readers[made[0]] == [eqn] and not eqn.effects
        if uses_up and sum(map(equations.size, eqn.outvars)) <= equations.size(made[0]):
            chain = chains[made[0]]
        else:
            ordered.append(chain := [])
        chain.append(eqn)
        chains.update(dict.fromkeys(eqn.outvars, chain))
    return [eqn for chain in ordered for eqn in chain]


def _segments(eqns: Sequence[JaxprEqn], length: int) -> Iterator[list[JaxprEqn]]:
    for is_alone, group in itertools.groupby(eqns, _stays_alone):
        while segment := list(itertools.islice(group, 1 if is_alone else length)):
            yield segment


def _stays_alone(eqn: JaxprEqn) -> bool:
    return bool(eqn.effects) or kinds.is_a(eqn, Kind.REMAT) or jax_internals.is_hijax(eqn)
