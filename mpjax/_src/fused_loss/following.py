"""Rewrites a loss over all tokens as a function of one token, so that it can run in chunks.

A value is "followed" if it is the logits, or if the per-token function computes it from the logits.
An equation that reads a followed value is added to the function if it treats each token
independently, and its results are then followed too.

Such an equation may have other large operands, such as a `one_hot` of the labels. The equations
that compute those operands are copied into the function too, back to arrays that are small for each
token, such as the labels. These small arrays become inputs of the function.

A custom derivative rule may differ from the true derivative, mix tokens, or have an effect. So the
rule is traced and converted just as its function is. The converted function and rule then form a
new `custom_jvp` or `custom_vjp`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.fused_loss import logsumexp
from mpjax._src.fused_loss.tokens import Slice, Tokens, chunk_dtype, on_one_token, parallel_axes
from mpjax._src.ir import calls, equations, kinds, linearity, normal_form
from mpjax._src.ir.constants import Constants
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.view import Op, match
from mpjax._src.rewrite.editor import Declined
from mpjax._src.util.dtypes import FLOAT32, HALF
from mpjax._src.util.trees import partial_at

Function: TypeAlias = Callable[..., list[Array]]

_MAX_STEPS_BACK = 32
_SHIFTED_EXP = Op("exp", Op("sub", "x", "shift"))

MAX_DERIVATIVES = 3  # a rule may call its own function, so the tracing must stop somewhere
_IN_CHECKPOINT = (
    "a jax.checkpoint takes its logits and does not return a result for each token (remove it: the "
    "fused loss does not save the logits anyway)"
)


def mixing(eqn: JaxprEqn) -> Declined:
    """The error for an equation that combines several tokens too early."""
    return Declined(f"{kinds.name_of(eqn)} mixes tokens before the sum over the vocabulary")


class Slot:
    """A variable of the per-token function: one token's part of an array, with the same rank."""

    def __init__(self, has_derivative: bool) -> None:
        self.has_derivative = has_derivative


class TokenStep(NamedTuple):
    """An equation of the per-token function."""

    fn: Function
    operands: Sequence[Slot]
    results: Sequence[Slot]


class Followed(NamedTuple):
    """A followed value: its per-token variable, and where the full array has its tokens."""

    slot: Slot
    tokens: Tokens


class Follower:
    """Builds a per-token function, equation by equation.

    This base class converts the body of a nested call, whose inputs are all known in advance. The
    subclass `matching.ChunkedPart` converts the equations after an output layer, and adds inputs to
    the function as it finds them.
    """

    def __init__(self, graph: Graph, body: Sequence[JaxprEqn], derivatives: int) -> None:
        self.graph, self.constants = graph, Constants(graph, body)
        self.derivatives = derivatives  # how many more orders of custom rules to trace
        self.steps: list[TokenStep] = []
        self.followed: dict[Atom, Followed] = {}
        self.shared: dict[Var, Slot] = {}  # the inputs that are the same for all tokens
        # The `custom_vjp` calls whose backward rule is nonlinear, computes in half precision or has
        # an effect. Such a rule needs the real cotangent, so it rules out computing gradients in
        # the forward loop and scaling them afterwards.
        self.nonlinear_rules: list[JaxprEqn] = []
        self._operand_slots: dict[tuple[Var, Tokens], Slot] = {}

    def input(self, var: Var, tokens: Tokens) -> Slot:
        """Returns the input slot for an array that the function cannot compute itself."""
        if tokens.present or var not in self.shared:
            raise Declined("a custom_jvp or custom_vjp treats some tokens differently")
        return self.shared[var]

    def is_input(self, var: Var, tokens: Tokens) -> bool:
        """Whether to take an array as an input, rather than compute it inside the function."""
        return False

    def step(self, fn: Function, operands: Sequence[Slot], *like: Atom) -> list[Slot]:
        """Appends a step and returns its result slots, one for each original value in `like`."""
        results = [Slot(equations.is_inexact(x)) for x in like]
        self.steps.append(TokenStep(fn, operands, results))
        return results

    def follow(self, eqn: JaxprEqn) -> None:
        """Adds an equation that reads a followed value to the function, or raises `Declined`."""
        if kinds.is_a(eqn, Kind.CALL):
            self.followed.update(zip(eqn.outvars, _follow_call(self, eqn), strict=True))
            return
        side, first = next(x for x in enumerate(eqn.invars) if self.is_followed(x[1]))
        given = self.followed[first].tokens
        tokens = self._result_tokens(eqn, side, given)
        if slots := self._in_one_pass(eqn, given):
            self.followed[eqn.outvars[0]] = Followed(slots[0], tokens)
            return
        operands = [given] if len(eqn.invars) == 1 else self._operand_tokens(eqn, tokens)
        slots = self._run(eqn, tokens, operands, _MAX_STEPS_BACK)
        if eqn.primitive.name == "slice":
            slots = [self.guarded(slots[0], eqn.outvars[0], tokens)]
        for var, slot in zip(eqn.outvars, slots, strict=True):
            self.followed[var] = Followed(slot, tokens)

    def _in_one_pass(self, eqn: JaxprEqn, tokens: Tokens) -> list[Slot]:
        """Appends a step for either reduction of a softmax. Returns `[]` for any other equation."""
        name, (x, *_), axes = eqn.primitive.name, eqn.invars, eqn.params.get("axes", ())
        if chunk_dtype(equations.dtype(x)) != FLOAT32:
            return []
        fn: Function
        if name == "reduce_max":
            fn, atoms = logsumexp.maximum, [x]
        elif name == "reduce_sum" and (found := match(self.constants, x, _SHIFTED_EXP)):
            fn, atoms = logsumexp.sum_of_exp, [found["x"], found["shift"]]
            shape = [1 if n in axes else size for n, size in enumerate(equations.shape(x))]
            if [*map(equations.shape, atoms)] != [equations.shape(x), tuple(shape)]:
                return []
        else:
            return []
        if not all(
            self.is_followed(each) and self.followed[each].tokens == tokens for each in atoms
        ):
            return []
        operands = [self.followed[each].slot for each in atoms]
        return self.step(functools.partial(fn, axes), operands, *eqn.outvars)

    def is_followed(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.followed

    def guarded(self, slot: Slot, like: Atom, tokens: Tokens) -> Slot:
        """Returns a slot whose gradient is stopped for the tokens that a slice has dropped.

        `ChunkedPart` overrides this method. Here it returns `slot` unchanged, because the body of a
        call may not drop tokens, and the caller has already guarded the call's operands.
        """
        return slot

    def slot(
        self, atom: Atom, tokens: Tokens, reader: JaxprEqn, depth: int = _MAX_STEPS_BACK
    ) -> Slot:
        """Returns the slot for an operand of `reader`, which must be laid out as `tokens` says."""
        if isinstance(atom, Literal):
            if tokens.present:
                raise Declined("a constant inside a jitted function differs between its tokens")
            dtype = chunk_dtype(equations.dtype(atom))
            return self.step(lambda: [jnp.asarray(atom.val).astype(dtype)], [], atom)[0]
        if atom in self.followed:
            if not self.followed[atom].tokens.is_like(tokens):
                raise mixing(reader)
            return self.followed[atom].slot
        if (atom, tokens) not in self._operand_slots:
            slot = self._made(atom, tokens, depth)
            slot = slot or self.guarded(self.input(atom, tokens), atom, tokens)
            self._operand_slots[atom, tokens] = slot
        return self._operand_slots[atom, tokens]

    def _made(self, var: Var, tokens: Tokens, depth: int) -> Slot | None:
        """Copies the equations behind `var` into the function. Returns its slot, or `None`."""
        eqn = self.constants.producer(var)
        is_plain = kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
        if eqn is None or not (is_plain and depth) or self.is_input(var, tokens):
            return None
        try:
            slots = self._run(eqn, tokens, self._operand_tokens(eqn, tokens), depth - 1)
        except Declined:
            return None
        return slots[eqn.outvars.index(var)]

    def _run(self, eqn: JaxprEqn, tokens: Tokens, operands: list[Tokens], depth: int) -> list[Slot]:
        """Appends the step that runs an equation on one token, and returns its result slots."""
        shape = tokens.token_shape(equations.shape(eqn.outvars[0]))
        if kinds.is_a(eqn, Kind.MATMUL) and set(shape) - {1}:
            raise Declined("another layer reads its logits")
        slots = [self.slot(*each, eqn, depth) for each in zip(eqn.invars, operands, strict=True)]
        fn = functools.partial(on_one_token, eqn, operands[0].present if operands else (), shape)
        results = self.step(fn, slots, *eqn.outvars)
        for result in results:
            result.has_derivative &= eqn.primitive.name != "stop_gradient"
        return results

    def _result_tokens(self, eqn: JaxprEqn, side: int, tokens: Tokens) -> Tokens:
        """Where an equation's results have their tokens, given those of the operand at `side`."""
        if eqn.primitive.name == "reshape":
            return _reshaped(eqn, tokens, eqn.invars[0], eqn.outvars[0])
        places = parallel_axes(eqn, self.constants).operands[side]
        if not places.keys() >= set(tokens.present):
            raise mixing(eqn)
        if move := _slice(eqn, tokens):
            tokens = tokens.before(move.inverse(), [*map(len, move.ranges)], tokens.present)
            if not tokens.present or 0 in tokens.shape:
                raise Declined("it uses the logits of one token at most")
        return tokens._replace(dimensions=tuple(places[n] for n in tokens.present))

    def _operand_tokens(self, eqn: JaxprEqn, tokens: Tokens) -> list[Tokens]:
        """Where each operand of an equation has its tokens, given where the results have them."""
        if eqn.primitive.name == "reshape":
            return [_reshaped(eqn, tokens, eqn.outvars[0], eqn.invars[0])]
        found = parallel_axes(eqn, self.constants)
        if not found.results >= set(tokens.present):
            raise mixing(eqn)
        if move := _slice(eqn, tokens):
            return [tokens.before(move, move.old, tokens.present)]
        inverses = ({place: n for n, place in places.items()} for places in found.operands)
        return [tokens._replace(dimensions=tuple(map(x.get, tokens.dimensions))) for x in inverses]  # type: ignore[arg-type]


def _reshaped(eqn: JaxprEqn, tokens: Tokens, source: Atom, target: Atom) -> Tokens:
    """Maps `tokens` from `source` to `target`, which are the two sides of a reshape."""
    old, new = equations.shape(source), equations.shape(target)
    if not tokens.present:
        return tokens
    is_plain = eqn.params["dimensions"] is None and None not in tokens.dimensions and 0 not in old
    if not is_plain or (found := tokens.reshaped(old, new)) is None:
        raise mixing(eqn)
    return found


def _slice(eqn: JaxprEqn, tokens: Tokens) -> Slice | None:
    """The `Slice` that an equation applies to the tokens, or `None` if it drops no token."""
    if eqn.primitive.name != "slice":
        return None
    shape, params = equations.shape(eqn.invars[0]), eqn.params
    limits = params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape)
    ranges = tuple(range(*(each[n] for each in limits)) for n in tokens.present)
    old = tuple(shape[n] for n in tokens.present)
    if tuple(map(len, ranges)) == old:
        return None
    if None in tokens.dimensions:
        raise mixing(eqn)
    return Slice(old, ranges)


def needed_for(
    steps: Sequence[TokenStep], results: Sequence[Slot], *, for_derivatives: bool = False
) -> set[Slot]:
    """The slots that `results` depend on. With `for_derivatives`, only through derivatives."""
    needed = {slot for slot in results if slot.has_derivative or not for_derivatives}
    for step in reversed(steps):
        if not needed.isdisjoint(step.results):
            needed.update(x for x in step.operands if x.has_derivative or not for_derivatives)
    return needed


def as_function(
    steps: Sequence[TokenStep], inputs: Sequence[Slot], results: Sequence[Slot]
) -> Function:
    """The steps as a Python function from the inputs to the results."""
    needed = needed_for(steps, results)
    kept = [step for step in steps if not needed.isdisjoint(step.results)]

    def per_token(*arrays: Array) -> list[Array]:
        values = dict(zip(inputs, arrays, strict=True))
        with jax.numpy_rank_promotion("allow"):
            for fn, operands, made in kept:
                values.update(zip(made, fn(*(values[x] for x in operands)), strict=True))
        return [values[slot] for slot in results]

    return per_token


def _is_transparent(eqn: JaxprEqn) -> bool:
    """Whether a call is a `jit` or a checkpoint, and so can be inlined into the function."""
    return normal_form.is_plain(eqn) or (kinds.is_a(eqn, Kind.REMAT) and not eqn.effects)


def _per_token(
    caller: Follower, call: JaxprEqn, jaxpr: AnyJaxpr, inputs: list[Tokens], *wanted: Tokens
) -> tuple[Function, list[Tokens]]:
    """Returns a call's jaxpr as a function of one token, and the `Tokens` of its results.

    `wanted` is given only for the jaxpr of a derivative rule, whose results must have those
    `Tokens`.
    """
    if jaxpr.effects or any(isinstance(x, jax.core.Tracer) for x in jax_internals.consts_of(jaxpr)):
        raise Declined("a custom derivative has a side effect, or closes over a tracer")
    binders = [Var(var.aval) for var in jax_internals.body_of(jaxpr).invars]
    expanded = normal_form.expand(call.replace(invars=list(binders)), jaxpr)
    eqns, results = normal_form.inline(*expanded, _is_transparent)
    eqns = equations.live(eqns, results)
    inside = Follower(caller.graph, eqns, caller.derivatives - bool(wanted))
    slots = [Slot(equations.is_inexact(var)) for var in binders]
    for var, slot, tokens in zip(binders, slots, inputs, strict=True):
        if None not in tokens.dimensions:
            inside.followed[var] = Followed(slot, tokens)
        else:
            inside.shared[var] = slot
    for eqn in eqns:
        if any(map(inside.is_followed, eqn.invars)):
            inside.follow(eqn)
            ends = (inside.followed[x].tokens for x in (*eqn.invars, *eqn.outvars))
            if eqn.primitive.name == "slice" and len(set(ends)) > 1:
                raise Declined("a custom_jvp or custom_vjp drops some tokens")
    if not wanted:
        if not all(map(inside.is_followed, results)):
            raise mixing(call)
        wanted = tuple(inside.followed[var].tokens for var in results)
    outputs = [inside.slot(*each, call) for each in zip(results, wanted, strict=True)]
    caller.nonlinear_rules += inside.nonlinear_rules
    return as_function(inside.steps, slots, outputs), list(wanted)


def _follow_call(follower: Follower, eqn: JaxprEqn) -> list[Followed]:
    """Adds a call to the function, with its custom derivative rule if it has one."""
    name = eqn.primitive.name
    if name not in ("custom_jvp_call", "custom_vjp_call") and not _is_transparent(eqn):
        raise Declined(f"{kinds.name_of(eqn)} needs all the logits at once")
    tokens = _guess_operand_tokens(follower, eqn)
    slots = [follower.slot(*each, eqn) for each in zip(eqn.invars, tokens, strict=True)]
    try:
        fn, outs = _per_token(follower, eqn, next(calls.bodies(eqn)).jaxpr, tokens)
    except Declined as why:
        if not kinds.is_a(eqn, Kind.REMAT):
            raise
        raise Declined(_IN_CHECKPOINT) from why
    if not _is_transparent(eqn):
        fn = _with_rule(follower, eqn, fn, tokens, outs)
    return list(map(Followed, follower.step(fn, slots, *eqn.outvars), outs))


def _guess_operand_tokens(follower: Follower, call: JaxprEqn) -> list[Tokens]:
    """Guesses where each operand of a call has its tokens.

    An operand that is not followed is assumed to have them in the same dimensions as the first
    followed operand, if the sizes match. If the guess is wrong, converting the call's jaxpr raises
    `Declined`.
    """
    own = [follower.followed[x].tokens for x in call.invars if follower.is_followed(x)]
    if any(each.drops_some for each in own) and len(set(own)) > 1:
        raise Declined(f"{kinds.name_of(call)} reads two different slices of its tokens")
    first = own[0]

    def guess(atom: Atom) -> Tokens:
        if follower.is_followed(atom):
            return follower.followed[atom].tokens
        shape = equations.shape(atom)
        has_them = tuple(shape[n] for n in first.present if n < len(shape)) == first.shape
        return first if has_them else first._replace(dimensions=(None,) * len(first.shape))

    return list(map(guess, call.invars))


def _with_rule(
    caller: Follower, eqn: JaxprEqn, fn: Function, inputs: list[Tokens], outputs: list[Tokens]
) -> Function:
    """Returns the per-token function `fn` with the call's custom rule, converted to one token."""
    active = [n for n, x in enumerate(eqn.invars) if isinstance(x, Var) and equations.is_inexact(x)]
    is_jvp = eqn.primitive.name == "custom_jvp_call"
    has_closure = any(n < eqn.params["num_consts"] for n in active)
    if has_closure or not all(map(equations.is_inexact, eqn.outvars)):
        raise Declined("a custom_jvp or custom_vjp returns integers, or closes over an array")
    if not is_jvp and not all(inputs[n].present for n in active):
        raise Declined("a custom_vjp gives one gradient for all of its tokens")

    def derivative(*arrays: Array) -> list[Array]:
        primals, linear = arrays[: len(inputs)], list(arrays[len(inputs) :])
        in_active = partial_at(lambda *x: jax_internals.apply_equation(eqn, x), primals, active)
        if is_jvp:
            results, tangents = jax.jvp(in_active, [primals[n] for n in active], linear)
            return [*results, *tangents]
        results, pullback = jax.vjp(in_active, *(primals[n] for n in active))
        return [*results, *pullback(linear)]

    rule: Function = _too_many_derivatives
    if caller.derivatives:
        linear = [eqn.invars[n] for n in active] if is_jvp else eqn.outvars
        sides = [[inputs[n] for n in active], list(outputs)][:: 1 if is_jvp else -1]
        try:
            types = [x.aval for x in (*eqn.invars, *linear)]
            traced = jax_internals.trace_like(eqn, derivative, types)
        except Exception as error:  # the rule is the model's own code, and may not be meant to run
            raise Declined(f"a custom derivative rule raises {type(error).__name__}") from error
        given, wanted = [*inputs, *sides[0]], [*outputs, *sides[1]]
        if not is_jvp and not _is_linear(eqn, traced):
            caller.nonlinear_rules.append(eqn)
        rule, _ = _per_token(caller, eqn, traced, given, *wanted)
    return (_with_jvp if is_jvp else _with_vjp)(fn, rule, active, eqn.outvars)


def _is_linear(call: JaxprEqn, derivative: AnyJaxpr) -> bool:
    """Whether a backward rule is linear in its cotangents, and has no effects or half values.

    Only such a rule may run before the loss's cotangent, which includes any loss scale, is known.
    """
    steps = (step for eqn in jax_internals.body_of(derivative).eqns for step in calls.steps(eqn))
    if derivative.effects or any(equations.dtype(x) in HALF for e in steps for x in e.outvars):
        return False
    return all(linearity.linear_outputs(derivative, len(call.invars))[len(call.outvars) :])


def _with_jvp(fn: Function, rule: Function, active: list[int], outs: Sequence[Var]) -> Function:
    """`fn` as a `custom_jvp`. `rule` maps primals and tangents to results and their tangents."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        found = rule(*primals, *(tangents[n] for n in active))
        return found[: len(outs)], found[len(outs) :]

    ruled = jax.custom_jvp(fn)
    ruled.defjvp(jvp)
    return ruled


def _with_vjp(fn: Function, rule: Function, active: list[int], outs: Sequence[Var]) -> Function:
    """`fn` as a `custom_vjp`. `rule` maps primals and cotangents to results and gradients."""

    def forward(*primals: Array) -> tuple[list[Array], Sequence[Array]]:
        # Takes the results from the model's own forward rule. They do not depend on the cotangents,
        # so zeros are passed for those.
        return rule(*primals, *map(jax.numpy.zeros_like, fn(*primals)))[: len(outs)], primals

    def backward(primals: Sequence[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        gradients = dict(zip(active, rule(*primals, *cotangents)[len(outs) :], strict=True))
        return tuple(map(gradients.get, range(len(primals))))

    ruled = jax.custom_vjp(fn)
    ruled.defvjp(forward, backward)
    return ruled


def _too_many_derivatives(*_: Array) -> NoReturn:
    raise NotImplementedError(
        "With loss=fused, a loss with a custom derivative rule can be differentiated at most "
        f"{MAX_DERIVATIVES} times. Add loss=off to the policy for this call."
    )
