"""Tracing a call to a jaxpr, leaving everything that is not an array as it is."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import PyTree
from mpjax._trees import map_leaves


@dataclasses.dataclass(frozen=True)
class Traced:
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
    """The arrays that `call` closes over, tracers included, become constants of the jaxpr."""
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
