"""Interpreters that run a program in true fp32, whatever casts its author wrote.

`Float32` never rounds, and so gives the reference. Its subclasses simulate rounding, at the marks
that `probes` has put in and after the model's own half operations.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from mpjax._src.audit.interpreter import Carry, Interpreter, Scope
from mpjax._src.audit.probes import Mark, mark_p, watch_p
from mpjax._src.audit.program import Run
from mpjax._src.audit.sites import Cause, Location, Magnitudes, Source, source_at, summarise
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.fp8.quantization import Quantizer
from mpjax._src.ir import calls, equations, kinds, rounding
from mpjax._src.ir.define import as_stored, to
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import FLOAT32, HALF, DType, is_float
from mpjax._src.util.trees import Function

# What JAX raises if a step, such as a callback, cannot be mapped or differentiated.
CANNOT_TRANSFORM = NotImplementedError, TypeError, ValueError, AssertionError

_PAIR_AXIS = "mpjax_audit_pair"
_READ_BITS = frozenset({"bitcast_convert_type", "nextafter", "rng_bit_generator"})
# Decisions: operations whose result jumps, or "flips", when a float operand moves a little.
_DECISIONS = frozenset({
    *("eq", "ne", "lt", "le", "gt", "ge", "sign", "floor", "ceil", "round"),
    *("argmax", "argmin", "approx_top_k", "top_k", "sort"),
})  # fmt: skip
# The gradient operations of a ReLU and of a max pool, each with the index of the operand that
# decides where the cotangent goes.
_ROUTED_BY = {"relu_jacobian": 0, "select_and_scatter_add": 1}


@dataclasses.dataclass(eq=False, kw_only=True)
class Float32(Interpreter):
    """Computes all half values in fp32. Given a log, it also measures the marked gradients."""

    # The index of each source of rounding, in the order in which the run meets them.
    sources: dict[Source, int] = dataclasses.field(default_factory=dict)
    has_decisions: bool = False  # whether it has met an operation that can flip

    def round(self, value: Array, mark: Mark) -> Array:
        """The hook for each value that the real program would round."""
        self.sources.setdefault(mark.source, len(self.sources))
        return value

    def coerce(self, atom: Atom, value: Array) -> Array:
        return lax.convert_element_type(value, FLOAT32) if _is_half(atom) else value

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if eqn.primitive is mark_p:
            return [self._at_mark(*operands, **eqn.params)]
        self.has_decisions |= _is_decision(eqn)
        if kinds.is_a(eqn, Kind.MATMUL) and _has_plain_precision(eqn):  # or a GPU would use TF32
            eqn = eqn.replace(params={**eqn.params, "precision": (lax.Precision.HIGHEST,) * 2})
        if not any(map(_is_half, (*eqn.invars, *eqn.outvars))):
            return super().bind(eqn, operands, scope)
        if not _takes_any_float(eqn):
            given = zip(eqn.invars, operands, strict=True)
            operands = [to(x, equations.dtype(atom)) if _is_half(atom) else x for atom, x in given]
            return super().bind(eqn, operands, scope)
        results = super().bind(_in_float32(eqn), operands, scope)
        if not _is_half(eqn.outvars[0]) or kinds.moves(eqn) or eqn.primitive is watch_p:
            return results
        region, half = scope.region.at(eqn), equations.dtype(eqn.outvars[0])
        mark = Mark(source_at(scope.locate(eqn), region, half, Cause.MODEL))
        return [self.round(results[0], mark), *results[1:]]

    def _at_mark(self, value: Array, *, mark: Mark, is_cotangent: bool) -> Array:
        if not is_cotangent:
            return self.round(value, mark) if mark.rounds_value else value
        if self.log and mark.gradients is not None:
            record = functools.partial(Magnitudes.add, mark.gradients)
            jax.debug.callback(record, summarise(value, mark.source.dtype))
        unscaled = dataclasses.replace(mark, prescale=1.0)
        return self.round(value, unscaled) if mark.rounds_cotangent else value


@dataclasses.dataclass(eq=False, kw_only=True)
class Jitter(Float32):
    """Drops fp32's last bits after each matmul and at each mark, to show what is sensitive."""

    bits: int  # of the mantissa, that are kept

    def round(self, value: Array, mark: Mark) -> Array:
        return _truncate(value, self.bits)

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        results = super().bind(eqn, operands, scope)
        return [_truncate(x, self.bits) if kinds.is_a(eqn, Kind.MATMUL) else x for x in results]


@dataclasses.dataclass(eq=False, kw_only=True)
class Simulation(Float32):
    """Rounds as the real program does, but only at chosen sources."""

    # A row of two numbers for each of `sources`. A source rounds if its first number is positive.
    switches: Array

    def round(self, value: Array, mark: Mark) -> Array:
        dtype, index = mark.quantizer or mark.source.dtype, self.sources[mark.source]
        return _round_if_on(dtype, mark.prescale, value, self.switches, index)


class SimulationWithoutFlips(Simulation):
    """A simulation in which every comparison and choice comes out as it does in fp32."""

    def __call__(self, run: Run) -> list[Array]:
        """Runs an unrounded and a rounded copy under `vmap`, and returns the rounded results.

        The rounded copy takes each decision from the unrounded one.
        """

        def simulate(switches: Array) -> list[Array]:
            return Simulation.__call__(dataclasses.replace(self, switches=switches), run)

        pair = jnp.stack([0 * self.switches, self.switches])
        return [both[1] for both in jax.vmap(simulate, axis_name=_PAIR_AXIS)(pair)]

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        if not _is_decision(eqn):
            return super().bind(eqn, operands, scope)
        if (router := _ROUTED_BY.get(eqn.primitive.name)) is not None:
            held = [_unrounded(x) if n == router else x for n, x in enumerate(operands)]
            return super().bind(eqn, held, scope)
        results = super().bind(eqn, operands, scope)
        # Sorted values are continuous in the operand, so only their indices are taken from fp32.
        is_sorted = eqn.primitive.name in ("approx_top_k", "top_k", "sort")
        return [x if is_sorted and is_float(x) else _unrounded(x) for x in results]


class Linearization(Simulation):
    """A simulation to differentiate, with little memory, with respect to its switches.

    If rounding at a source moves the elements by `d`, and their cotangents are `g`, then the
    source's row of the gradient holds `sum(g * d)` and `sum((g * d) ** 2)`.
    """

    def bind(self, eqn: JaxprEqn, operands: list[Array], scope: Scope) -> list[Array]:
        # Rounding errors pass through `stop_gradient`, so this derivative must too.
        is_barrier = eqn.primitive.name == "stop_gradient"
        return operands if is_barrier else super().bind(eqn, operands, scope)

    def wrap_body(self, body: Function) -> Function:
        return jax.checkpoint(body, prevent_cse=False)

    def while_loop(self, goes_on: Function, step: Function, start: Carry, at: Location) -> Carry:
        """Runs the loop as two nested scans that cover as many iterations as fp32 took.

        Reverse-mode differentiation needs a fixed length.
        """
        assert self.float32_log
        length = int(self.float32_log.loops[at.line].most ** 0.5) + 1

        def repeated(fn: Function) -> Function:
            body = self.wrap_body(lambda carry, _: (fn(carry), None))
            return lambda carry: lax.scan(body, carry, length=length)[0]

        return repeated(repeated(lambda now: lax.cond(goes_on(now), step, lambda x: x, now)))(start)


def _is_decision(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return (name in _DECISIONS or name in _ROUTED_BY) and equations.is_inexact(eqn.invars[0])


def _is_half(atom: Atom) -> bool:
    return equations.is_array(atom) and equations.dtype(atom) in HALF


def _has_plain_precision(matmul: JaxprEqn) -> bool:
    """Whether a matmul is of half or fp32 operands, and asks for no special algorithm."""
    is_real = all(equations.dtype(atom) in (*HALF, FLOAT32) for atom in matmul.invars[:2])
    return is_real and all(x in rounding.PLAIN_PRECISIONS for x in rounding.precisions(matmul))


def _takes_any_float(eqn: JaxprEqn) -> bool:
    """Whether an equation accepts fp32 in place of half. Kernels, callbacks and Refs do not."""
    name = eqn.primitive.name
    if kinds.kind_of(eqn) or eqn.primitive is watch_p:
        return not kinds.is_a(eqn, Kind.CALL | Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE)
    return name not in _READ_BITS and (name == "psum_invariant" or hasattr(lax, f"{name}_p"))


def _in_float32(eqn: JaxprEqn) -> JaxprEqn:
    """Replaces each half dtype with fp32 in an equation's parameters and its reduction jaxpr."""

    def upcast(body: calls.Body) -> AnyJaxpr:
        scalars = jax_internals.body_of(body.jaxpr)
        avals = [(equations.retyped(x, FLOAT32) if _is_half(x) else x).aval for x in scalars.invars]
        wide = jax_internals.trace_on_types(
            lambda *args: Float32().evaluate(body.jaxpr, args, Scope()), avals
        )
        return jax_internals.with_body(body.jaxpr, jax_internals.body_of(wide))

    eqn = calls.map_bodies(eqn, upcast)
    names = {"dtype", "new_dtype", "preferred_element_type"} & eqn.params.keys()
    halves = [name for name in names if eqn.params[name] and eqn.params[name] in HALF]
    return eqn.replace(params={**eqn.params, **dict.fromkeys(halves, FLOAT32)})


def _unrounded(value: Array) -> Array:
    """Returns a value as it is in the unrounded run, the first along `_PAIR_AXIS`."""
    return lax.all_gather(value, _PAIR_AXIS)[0]


@jax.jit
def _truncate(value: Array, bits: int) -> Array:
    mask = jnp.int32(-1) << (jnp.finfo(FLOAT32).nmant - bits)
    return (value.view(jnp.int32) & mask).view(FLOAT32) if value.dtype == FLOAT32 else value


@functools.partial(jax.jit, static_argnums=(0, 1))
def _round_if_on(
    dtype: DType | Quantizer, prescale: float, value: Array, switches: Array, index: int
) -> Array:
    """Rounds a value if its switch is on. `Linearization` describes the switch's gradient."""

    def rounded(value: Array) -> Array:
        if isinstance(dtype, Quantizer):
            return dtype.rounded(value)
        return as_stored(to(value * prescale, dtype)) / prescale

    @jax.custom_vjp
    def switched(value: Array, switch: Array) -> Array:
        return jnp.where(switch[0] > 0, rounded(value), value)

    def backward(value: Array, cotangent: Array) -> tuple[Array, Array]:
        # A kink or a mask may give one element a derivative that would spoil all the others.
        cotangent = jnp.where(jnp.isfinite(cotangent), cotangent, 0)
        effects = cotangent * (rounded(value) - value)
        effects = jnp.where(jnp.isnan(effects), 0, effects)
        return cotangent, jnp.stack([effects.sum(), jnp.square(effects).sum()])

    switched.defvjp(lambda value, switch: (switched(value, switch), value), backward)
    return switched(*jax_internals.varying_alike(value, switches[index]))
