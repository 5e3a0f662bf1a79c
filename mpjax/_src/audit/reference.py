"""Running a program in true fp32, whatever casts its author wrote; and rounding it at will."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.audit import probes
from mpjax._src.audit import sites as sites_lib
from mpjax._src.audit.interpreter import Interpreter, Log, Scope, State, T, Turn, Turns
from mpjax._src.audit.probes import Mark
from mpjax._src.audit.program import Location
from mpjax._src.audit.sites import Cause, Source
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.fp8.quantization import Quantizer
from mpjax._src.ir import calls, equations, kinds, treatments
from mpjax._src.ir.calls import Body
from mpjax._src.ir.define import as_stored, to
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import FLOAT32, HALF, DType, is_float

_READ_BITS = frozenset({"bitcast_convert_type", "nextafter", "rng_bit_generator"})
_DECISIONS = frozenset({
    *("eq", "ne", "lt", "le", "gt", "ge", "sign", "floor", "ceil", "round"),
    *("argmax", "argmin", "approx_top_k", "top_k", "sort"),
})  # fmt: skip
# The gradients of a ReLU and of a max pool, with the operand that decides where they go.
_ROUTED_BY = {"relu_jacobian": 0, "select_and_scatter_add": 1}
LANES = "mpjax_audit_lanes"


class Float32(Interpreter):
    """`sources` collects all that would round. Given a log, it measures the marked gradients."""

    def __init__(
        self, log: Log | None = None, reference: Mapping[str, Turns] | None = None
    ) -> None:
        super().__init__(log, reference)
        self.sources: dict[Source, int] = {}
        self.decides = False  # whether any step jumps when a float moves a little

    def admit(self, atom: Atom, value: Array) -> Array:
        return lax.convert_element_type(value, FLOAT32) if _is_half(atom) else value

    def rounded(
        self, value: Array, source: Source, dtype: DType | Quantizer, prescale: float = 1.0
    ) -> Array:
        self.sources.setdefault(source, len(self.sources))
        return value

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if eqn.primitive is probes.mark_p:
            return [self._marked(*operands, **eqn.params)]
        self.decides |= _is_decision(eqn)
        if kinds.is_a(eqn, Kind.MATMUL) and _is_plain(eqn):  # or a GPU would use TF32
            eqn = eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})
        if not any(map(_is_half, (*eqn.invars, *eqn.outvars))):
            return super().bind(eqn, operands, scope)
        if not _takes_any_float(eqn):
            given = zip(eqn.invars, operands, strict=True)
            operands = [to(x, equations.dtype(atom)) if _is_half(atom) else x for atom, x in given]
            return super().bind(eqn, operands, scope)
        results = super().bind(_widened(eqn), operands, scope)
        if not _is_half(eqn.outvars[0]) or kinds.moves(eqn) or eqn.primitive is probes.watch_p:
            return results
        region, half = scope.region.at(eqn), equations.dtype(eqn.outvars[0])
        source = sites_lib.source(scope.locate(eqn), region, half, Cause.MODEL)
        return [self.rounded(results[0], source, half), *results[1:]]

    def _marked(self, value: Array, *, mark: Mark, is_cotangent: bool) -> Array:
        if is_cotangent and self._log:
            probes.record_gradient(mark, value)
        if not (mark.rounds_cotangent if is_cotangent else mark.rounds_value):
            return value
        prescale = 1.0 if is_cotangent else mark.prescale
        return self.rounded(value, mark.source, mark.quantizer or mark.source.dtype, prescale)


class Jitter(Float32):
    """Keeps only so many bits of each matmul's result, and wherever the policy would round."""

    def __init__(self, bits: int, reference: Mapping[str, Turns]) -> None:
        super().__init__(None, reference)
        self._mask = np.int32(-1 << (jnp.finfo(FLOAT32).nmant - bits))

    def rounded(
        self, value: Array, source: Source, dtype: DType | Quantizer, prescale: float = 1.0
    ) -> Array:
        return _masked(value, self._mask)

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        results = super().bind(eqn, operands, scope)
        is_matmul = kinds.is_a(eqn, Kind.MATMUL)
        return [_masked(x, self._mask) if is_matmul else x for x in results]


class Simulation(Float32):
    """Rounds at each source whose row of `switches` is not zero."""

    def __init__(
        self, sources: dict[Source, int], switches: Array, reference: Mapping[str, Turns]
    ) -> None:
        super().__init__(None, reference)
        self.sources, self._switches = sources, switches

    def rounded(
        self, value: Array, source: Source, dtype: DType | Quantizer, prescale: float = 1.0
    ) -> Array:
        return _rounded(dtype, prescale, value, self._switches, self.sources[source])


class SimulationWithoutFlips(Simulation):
    """To be mapped over the axis `LANES`. Every lane takes the decisions of the first."""

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if not _is_decision(eqn):
            return super().bind(eqn, operands, scope)
        if (router := _ROUTED_BY.get(eqn.primitive.name)) is not None:
            held = [_of_first_lane(x) if n == router else x for n, x in enumerate(operands)]
            return super().bind(eqn, held, scope)
        results = super().bind(eqn, operands, scope)
        # The values that are sorted do not jump, as their indices do.
        is_sorted = eqn.primitive.name in ("approx_top_k", "top_k", "sort")
        return [x if is_sorted and is_float(x) else _of_first_lane(x) for x in results]


class Linearization(Simulation):
    """A simulation to differentiate, with little memory, with respect to its switches.

    If a source moves its elements by `d`, and their cotangents are `g`, then its row of the
    gradient is the sum of `g * d` and the sum of its squares.
    """

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        # An error goes on where a gradient stops.
        is_barrier = eqn.primitive.name == "stop_gradient"
        return operands if is_barrier else super().bind(eqn, operands, scope)

    def repeated(self, body: Callable[..., T]) -> Callable[..., T]:
        return jax.checkpoint(body, prevent_cse=False)

    def loop(
        self, goes_on: Callable[[State], Array], turn: Turn, state: State, at: Location
    ) -> State:
        """Reverse mode needs a length, and the reference has found it. Two levels save memory."""
        side = int((self._reference or {})[at.line].most ** 0.5) + 1

        def several(step: Turn) -> Turn:
            body = self.repeated(lambda state, _: (step(state), None))
            return lambda state: lax.scan(body, state, length=side)[0]

        return several(several(lambda now: lax.cond(goes_on(now), turn, lambda x: x, now)))(state)


def _is_decision(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return (name in _DECISIONS or name in _ROUTED_BY) and equations.is_inexact(eqn.invars[0])


def _of_first_lane(value: Array) -> Array:
    return lax.all_gather(value, LANES)[0]


@jax.jit
def _masked(value: Array, mask: Array) -> Array:
    if value.dtype != FLOAT32:
        return value
    return lax.bitcast_convert_type(lax.bitcast_convert_type(value, jnp.int32) & mask, FLOAT32)


def _is_half(atom: Atom) -> bool:
    return equations.is_array(atom) and equations.dtype(atom) in HALF


def _is_plain(matmul: JaxprEqn) -> bool:
    is_real = all(equations.dtype(atom) in (*HALF, FLOAT32) for atom in matmul.invars[:2])
    precisions = treatments.precisions(matmul)
    return is_real and all(each in treatments.PLAIN_PRECISIONS for each in precisions)


def _takes_any_float(eqn: JaxprEqn) -> bool:
    """False for kernels, callbacks and Refs, which run in the dtypes that they were traced in."""
    name = eqn.primitive.name
    if kinds.kind_of(eqn) or eqn.primitive is probes.watch_p:
        return not kinds.is_a(eqn, Kind.CALL | Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE)
    return name not in _READ_BITS and (name == "psum_invariant" or hasattr(lax, f"{name}_p"))


def _widened(eqn: JaxprEqn) -> JaxprEqn:
    def widen(body: Body) -> AnyJaxpr:
        scalars = jax_internals.body_of(body.jaxpr)
        avals = [(equations.retyped(x, FLOAT32) if _is_half(x) else x).aval for x in scalars.invars]
        wide = jax_internals.trace_on_types(
            lambda *args: Float32().evaluate(body.jaxpr, args, Scope()), avals
        )
        return jax_internals.with_body(body.jaxpr, jax_internals.body_of(wide))

    eqn = calls.map_bodies(eqn, widen)
    names = {"dtype", "new_dtype", "preferred_element_type"} & eqn.params.keys()
    halves = [name for name in names if eqn.params[name] and eqn.params[name] in HALF]
    return eqn.replace(params={**eqn.params, **dict.fromkeys(halves, FLOAT32)})


def _round(dtype: DType | Quantizer, prescale: float, value: Array) -> Array:
    if isinstance(dtype, Quantizer):
        return dtype.rounded(value)
    return as_stored(to(value * prescale, dtype)) / prescale


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rounded(
    dtype: DType | Quantizer, prescale: float, value: Array, switches: Array, index: int
) -> Array:
    @jax.custom_vjp
    def switched(value: Array, switch: Array) -> Array:
        return jnp.where(switch[0] > 0, _round(dtype, prescale, value), value)

    def backward(value: Array, cotangent: Array) -> tuple[Array, Array]:
        # A kink or a mask may give one element a derivative that would spoil all the others.
        cotangent = jnp.where(jnp.isfinite(cotangent), cotangent, 0)
        effects = cotangent * (_round(dtype, prescale, value) - value)
        effects = jnp.where(jnp.isnan(effects), 0, effects)
        return cotangent, jnp.stack([effects.sum(), jnp.square(effects).sum()])

    switched.defvjp(lambda value, switch: (switched(value, switch), value), backward)
    return switched(*jax_internals.varying_alike(value, switches[index]))
