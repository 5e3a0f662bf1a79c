"""Following the tokens through a call, and through its derivative rule.

A rule may be no true derivative, may mix the tokens, or may have an effect. So it is traced and
followed as its function is, and the two make a new function with a rule, for one token.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._dtypes import HALF
from mpjax._engine.jaxprs import calls, equations, inlining, kinds, linearity
from mpjax._engine.jaxprs.attention.masks import Masks
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.loss import following
from mpjax._engine.jaxprs.loss.following import Followed, Follower, Slot, Unfollowed
from mpjax._engine.jaxprs.loss.tokens import Tokens
from mpjax._trees import of_chosen

Function = Callable[..., list[Array]]

MOST_DERIVATIVES = 3  # a rule may call its own function, so the tracing must stop somewhere
_IN_CHECKPOINT = (
    "a checkpoint reads its logits and does not give a result for each token (remove it, since "
    "chunks save nothing anyway)"
)


class _Inside(Follower):
    """For a jaxpr whose inputs are all given."""

    def __init__(self, graph: Graph, eqns: Sequence[JaxprEqn], derivatives: int) -> None:
        super().__init__(Masks(graph, eqns))
        self._graph, self._derivatives = graph, derivatives
        self.shared: dict[Var, Slot] = {}

    def input(self, var: Var, tokens: Tokens) -> Slot:
        if tokens.present or var not in self.shared:
            raise Unfollowed("a function with a custom rule treats its tokens unlike each other")
        return self.shared[var]

    def is_input(self, var: Var, tokens: Tokens) -> bool:
        return False

    def guarded(self, slot: Slot, like: object, tokens: Tokens) -> Slot:
        return slot  # the caller has guarded the inputs

    def follow(self, eqn: JaxprEqn) -> None:
        super().follow(eqn)
        before = [
            self.followed[x].tokens for x in equations.variables(eqn.invars) if x in self.followed
        ]
        if eqn.primitive.name == "slice" and self.followed[eqn.outvars[0]].tokens != before[0]:
            raise Unfollowed("a function with a custom rule drops some of its tokens")

    def call(self, eqn: JaxprEqn) -> None:
        follow_call(self, self._graph, eqn, self._derivatives)


def _is_transparent(eqn: JaxprEqn) -> bool:
    return inlining.is_plain(eqn) or (kinds.is_a(eqn, Kind.REMAT) and not eqn.effects)


def _for_a_token(
    caller: Follower,
    graph: Graph,
    call: JaxprEqn,
    jaxpr: AnyJaxpr,
    inputs: Sequence[Tokens],
    wanted: Sequence[Tokens] | None,
    derivatives: int,
) -> tuple[Function, Sequence[Tokens]]:
    """The function, and the tokens of its results."""
    if jaxpr.effects or any(isinstance(x, jax.core.Tracer) for x in jax_internals.consts_of(jaxpr)):
        raise Unfollowed("a custom rule has an effect, or closes over a traced value")
    binders = [Var(var.aval) for var in jax_internals.body_of(jaxpr).invars]
    expanded = inlining.expand(call.replace(invars=list(binders)), jaxpr)
    eqns, results = inlining.inline(*expanded, _is_transparent)
    inside = _Inside(graph, eqns := equations.live(eqns, results), derivatives)
    slots = [Slot(equations.is_inexact(var)) for var in binders]
    for var, slot, tokens in zip(binders, slots, inputs, strict=True):
        if None not in tokens.dimensions:
            inside.followed[var] = Followed(slot, tokens)
        else:
            inside.shared[var] = slot
    for eqn in eqns:
        if any(map(inside.is_followed, eqn.invars)):
            inside.follow(eqn)
    if wanted is None:
        if not all(map(inside.is_followed, results)):
            raise following.mixing(call)
        wanted = [inside.followed[var].tokens for var in equations.variables(results)]
    outputs = [inside.slot(*each, call) for each in zip(results, wanted, strict=True)]
    caller.nonlinear_rules += inside.nonlinear_rules
    return following.as_function(inside.steps, slots, outputs), wanted


def follow_call(follower: Follower, graph: Graph, eqn: JaxprEqn, derivatives: int) -> None:
    name = eqn.primitive.name
    if name not in ("custom_jvp_call", "custom_vjp_call") and not _is_transparent(eqn):
        raise Unfollowed(f"{kinds.name_of(eqn)} needs its logits whole")
    tokens = _of_operands(follower, eqn)
    slots = [follower.slot(*each, eqn) for each in zip(eqn.invars, tokens, strict=True)]
    body = next(calls.bodies(eqn)).jaxpr
    try:
        fn, outs = _for_a_token(follower, graph, eqn, body, tokens, None, derivatives)
    except Unfollowed as why:
        if not kinds.is_a(eqn, Kind.REMAT):
            raise
        raise Unfollowed(_IN_CHECKPOINT) from why
    if not _is_transparent(eqn):
        fn = _with_rule(follower, graph, eqn, fn, tokens, outs, derivatives)
    results = zip(eqn.outvars, follower.step(fn, slots, *eqn.outvars), outs, strict=True)
    follower.followed |= {var: Followed(slot, each) for var, slot, each in results}


def _of_operands(follower: Follower, eqn: JaxprEqn) -> list[Tokens]:
    """An operand that is not followed is taken to have the tokens if its shape has them.

    That is only a guess. If it is wrong, following the call's jaxpr fails.
    """
    own = {
        x: follower.followed[x].tokens
        for x in equations.variables(eqn.invars)
        if x in follower.followed
    }
    first = next(iter(own.values()))
    if any((first.drops_some or each.drops_some) and each != first for each in own.values()):
        raise Unfollowed(f"{kinds.name_of(eqn)} reads two parts of its tokens")
    shared = first._replace(dimensions=(None,) * len(first.shape))

    def guess(shape: tuple[int, ...]) -> Tokens:
        sizes = tuple(shape[n] for n in first.present if n < len(shape))
        return first if sizes == first.shape else shared

    return [own[x] if follower.is_followed(x) else guess(equations.shape(x)) for x in eqn.invars]  # type: ignore[index]


def _with_rule(
    caller: Follower,
    graph: Graph,
    eqn: JaxprEqn,
    fn: Function,
    inputs: Sequence[Tokens],
    outputs: Sequence[Tokens],
    derivatives: int,
) -> Function:
    moving = [n for n, x in enumerate(eqn.invars) if isinstance(x, Var) and equations.is_inexact(x)]
    is_forward = eqn.primitive.name == "custom_jvp_call"
    if not all(map(equations.is_inexact, eqn.outvars)) or any(
        n < eqn.params["num_consts"] for n in moving
    ):
        raise Unfollowed("a function with a custom rule gives integers, or closes over an array")
    if not is_forward and not all(inputs[n].present for n in moving):
        raise Unfollowed("a custom_vjp gives one gradient for all of its tokens")

    def derivative(*arrays: Array) -> list[Array]:
        primals, linear = arrays[: len(inputs)], list(arrays[len(inputs) :])
        of_moving = of_chosen(lambda *x: jax_internals.apply_equation(eqn, x), primals, moving)
        if is_forward:
            results, tangents = jax.jvp(of_moving, [primals[n] for n in moving], linear)
            return [*results, *tangents]
        results, pullback = jax.vjp(of_moving, *(primals[n] for n in moving))
        return [*results, *pullback(linear)]

    rule: Function = _too_many_derivatives
    if derivatives:
        linear = [eqn.invars[n] for n in moving] if is_forward else eqn.outvars
        sides = [[inputs[n] for n in moving], list(outputs)][:: 1 if is_forward else -1]
        try:
            with jax_internals.as_when_traced(eqn):
                types = [x.aval for x in (*eqn.invars, *linear)]
                traced = jax_internals.trace_on_types(derivative, types, graph.original)
        except Exception as error:  # the rule is the model's own code, and may not be meant to run
            raise Unfollowed(f"a custom rule raises {type(error).__name__}") from error
        given, wanted = [*inputs, *sides[0]], [*outputs, *sides[1]]
        if not is_forward and not _is_linear(eqn, traced):
            caller.nonlinear_rules.append(eqn)
        rule, _ = _for_a_token(caller, graph, eqn, traced, given, wanted, derivatives - 1)
    return (_with_jvp if is_forward else _with_vjp)(fn, rule, moving, eqn.outvars)


def _is_linear(call: JaxprEqn, derivative: AnyJaxpr) -> bool:
    """Whether a backward rule may run before the size of its cotangents is known."""
    steps = (step for eqn in jax_internals.body_of(derivative).eqns for step in calls.steps(eqn))
    if derivative.effects or any(equations.dtype(x) in HALF for e in steps for x in e.outvars):
        return False
    return all(linearity.of_results(derivative, len(call.invars))[len(call.outvars) :])


def _with_jvp(fn: Function, rule: Function, moving: list[int], outs: Sequence[Var]) -> Function:
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        found = rule(*primals, *(tangents[n] for n in moving))
        return found[: len(outs)], found[len(outs) :]

    ruled = jax.custom_jvp(fn)
    ruled.defjvp(jvp)
    return ruled


def _with_vjp(fn: Function, rule: Function, moving: list[int], outs: Sequence[Var]) -> Function:
    def forward(*primals: Array) -> tuple[list[Array], Sequence[Array]]:
        # The results of the model's own forward rule, which its cotangents cannot change.
        return rule(*primals, *map(jax.numpy.zeros_like, fn(*primals)))[: len(outs)], primals

    def backward(primals: Sequence[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        gradients = dict(zip(moving, rule(*primals, *cotangents)[len(outs) :], strict=True))
        return tuple(map(gradients.get, range(len(primals))))

    ruled = jax.custom_vjp(fn)
    ruled.defvjp(forward, backward)
    return ruled


def _too_many_derivatives(*_: Array) -> NoReturn:
    raise NotImplementedError(
        f"Under loss=fused, a loss with a custom rule has at most {MOST_DERIVATIVES} derivatives. "
        "Leave the option out for this call."
    )
