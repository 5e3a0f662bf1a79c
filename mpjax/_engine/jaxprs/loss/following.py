"""Turning equations on all the tokens into a function of one.

An equation that reads a followed value is followed in turn, if it treats each token by itself. Its
other operands are traced back for as long as they are large, as a `one_hot` is. The arrays that are
then left become inputs of the function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.attention.masks import Masks
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.loss import parallel
from mpjax._engine.jaxprs.loss.tokens import Slice, Tokens

_MOST_STEPS_BACK = 32


class Unfollowed(Exception):
    """Its text says why an equation cannot run on one token at a time."""


def mixing(eqn: JaxprEqn) -> Unfollowed:
    return Unfollowed(f"{kinds.name_of(eqn)} mixes its tokens before the vocabulary is summed away")


class Slot:
    """One token's part of a value, in the value's own rank."""

    def __init__(self, has_derivative: bool) -> None:
        self.has_derivative = has_derivative


class TokenStep(NamedTuple):
    fn: Callable[..., Sequence[Array]]
    operands: Sequence[Slot]
    results: Sequence[Slot]


class Followed(NamedTuple):
    slot: Slot
    tokens: Tokens


class Follower:
    """Subclasses say what becomes of the arrays that no equation here can make."""

    def __init__(self, known: Masks) -> None:
        self.known, self.steps = known, list[TokenStep]()
        self.followed: dict[Var, Followed] = {}
        self.nonlinear_rules: list[JaxprEqn] = []  # whose gradients a factor does not just scale
        self._traced_back: dict[tuple[Var, Tokens], Slot] = {}

    def input(self, var: Var, tokens: Tokens) -> Slot:
        raise NotImplementedError

    def is_input(self, var: Var, tokens: Tokens) -> bool:
        """Whether to take it as it is, though its equation could be run for each token."""
        raise NotImplementedError

    def is_kept(self, tokens: Tokens) -> Slot:
        """Whether a token is among these."""
        raise NotImplementedError

    def call(self, eqn: JaxprEqn) -> None:
        """As `follow`, for an equation with a jaxpr."""
        raise NotImplementedError

    def step(
        self, fn: Callable[..., Sequence[Array]], operands: Sequence[Slot], *like: Atom
    ) -> list[Slot]:
        self.steps.append(
            TokenStep(fn, operands, results := [Slot(equations.is_inexact(x)) for x in like])
        )
        return results

    def follow(self, eqn: JaxprEqn) -> None:
        """For one that reads a followed value. It raises `Unfollowed`, or follows its results."""
        if kinds.is_a(eqn, Kind.CALL):
            return self.call(eqn)
        side, first = next(x for x in enumerate(eqn.invars) if self.is_followed(x[1]))
        given = self.followed[first].tokens  # type: ignore[index]
        tokens = self._of_result(eqn, side, given)
        operands = [given] if len(eqn.invars) == 1 else self._of_operands(eqn, tokens)
        slots = self._run(eqn, tokens, operands, _MOST_STEPS_BACK)
        if tokens.drops_some and eqn.primitive.name == "slice":
            slots = [self.guarded(slots[0], eqn.outvars[0], tokens)]
        self.followed |= {
            x: Followed(slot, tokens) for x, slot in zip(eqn.outvars, slots, strict=True)
        }
        return None

    def is_followed(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.followed

    def guarded(self, slot: Slot, like: Atom, tokens: Tokens) -> Slot:
        """A token that a slice has dropped is computed all the same, and must give no NaN back."""
        if not (tokens.drops_some and slot.has_derivative):
            return slot
        return self.step(_if_kept, [self.is_kept(tokens), slot], like)[0]

    def slot(
        self, atom: Atom, tokens: Tokens, reader: JaxprEqn, depth: int = _MOST_STEPS_BACK
    ) -> Slot:
        """For an operand that is to have these tokens."""
        if isinstance(atom, Literal):
            if tokens.present:
                raise Unfollowed("a constant inside a jitted function differs between its tokens")
            dtype = parallel.widened(equations.dtype(atom))
            return self.step(lambda: [jnp.asarray(atom.val).astype(dtype)], [], atom)[0]
        if atom in self.followed:
            if not self.followed[atom].tokens.is_like(tokens):
                raise mixing(reader)
            return self.followed[atom].slot
        if (atom, tokens) not in self._traced_back:
            slot = self._made(atom, tokens, depth) or self.guarded(
                self.input(atom, tokens), atom, tokens
            )
            self._traced_back[atom, tokens] = slot
        return self._traced_back[atom, tokens]

    def _made(self, var: Var, tokens: Tokens, depth: int) -> Slot | None:
        eqn = self.known.producer(var)
        is_plain = kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
        if eqn is None or not (is_plain and depth) or self.is_input(var, tokens):
            return None
        try:
            slots = self._run(eqn, tokens, self._of_operands(eqn, tokens), depth - 1)
        except Unfollowed:
            return None
        return slots[eqn.outvars.index(var)]

    def _run(self, eqn: JaxprEqn, tokens: Tokens, operands: list[Tokens], depth: int) -> list[Slot]:
        shape = tokens.of_one(equations.shape(eqn.outvars[0]))
        if kinds.is_a(eqn, Kind.MATMUL) and set(shape) - {1}:
            raise Unfollowed("another layer reads its logits")
        slots = [self.slot(*each, eqn, depth) for each in zip(eqn.invars, operands, strict=True)]
        fn = functools.partial(
            parallel.on_one_token, eqn, operands[0].present if operands else (), shape
        )
        results = self.step(fn, slots, *eqn.outvars)
        for result in results:
            result.has_derivative &= eqn.primitive.name != "stop_gradient"
        return results

    def _parallel(self, eqn: JaxprEqn) -> parallel.Parallel:
        if (found := parallel.of(eqn, self.known)) is None:
            raise Unfollowed(f"{kinds.name_of(eqn)} needs its logits whole")
        return found

    def _of_result(self, eqn: JaxprEqn, side: int, tokens: Tokens) -> Tokens:
        old, new = (
            equations.shape(eqn.invars[side]),
            equations.shape((*eqn.outvars, eqn.invars[0])[0]),
        )
        if eqn.primitive.name == "reshape":
            return _reshaped(eqn, tokens, old, new)
        places = self._parallel(eqn).operands[side]
        if not places.keys() >= set(tokens.present):
            raise mixing(eqn)
        if move := _slice(eqn, tokens):
            tokens = tokens.before(move.undone(), [*map(len, move.ranges)], tokens.present)
            if not tokens.present or 0 in tokens.shape:
                raise Unfollowed("it uses the logits of one token at most")
        return tokens._replace(dimensions=tuple(places[n] for n in tokens.present))

    def _of_operands(self, eqn: JaxprEqn, tokens: Tokens) -> list[Tokens]:
        if eqn.primitive.name == "reshape":
            return [_reshaped(eqn, tokens, *map(equations.shape, (*eqn.outvars, eqn.invars[0])))]
        found = self._parallel(eqn)
        if not found.results >= set(tokens.present):
            raise mixing(eqn)
        if move := _slice(eqn, tokens):
            return [tokens.before(move, move.old, tokens.present)]
        inverses = ({place: n for n, place in places.items()} for places in found.operands)
        return [tokens._replace(dimensions=tuple(map(x.get, tokens.dimensions))) for x in inverses]  # type: ignore[arg-type]


def _reshaped(eqn: JaxprEqn, tokens: Tokens, old: Sequence[int], new: Sequence[int]) -> Tokens:
    if not tokens.present:
        return tokens
    is_plain = eqn.params["dimensions"] is None and None not in tokens.dimensions and 0 not in old
    if not is_plain or (found := tokens.reshaped(old, new)) is None:
        raise mixing(eqn)
    return found


def _slice(eqn: JaxprEqn, tokens: Tokens) -> Slice | None:
    """What a slice does to the tokens, if anything."""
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


def _if_kept(is_kept: Array, x: Array) -> list[Array]:
    return [jnp.where(is_kept, x, lax.stop_gradient(x))]


def needed_for(
    steps: Sequence[TokenStep], results: Sequence[Slot], *, for_derivatives: bool = False
) -> set[Slot]:
    needed = {slot for slot in results if slot.has_derivative or not for_derivatives}
    for step in reversed(steps):
        if not needed.isdisjoint(step.results):
            needed.update(x for x in step.operands if x.has_derivative or not for_derivatives)
    return needed


def as_function(
    steps: Sequence[TokenStep], inputs: Sequence[Slot], results: Sequence[Slot]
) -> Callable[..., list[Array]]:
    needed = needed_for(steps, results)
    kept = [step for step in steps if not needed.isdisjoint(step.results)]

    def for_a_token(*arrays: Array) -> list[Array]:
        values = dict(zip(inputs, arrays, strict=True))
        with jax.numpy_rank_promotion("allow"):
            for fn, operands, made in kept:
                values.update(zip(made, fn(*(values[x] for x in operands)), strict=True))
        return [values[slot] for slot in results]

    return for_a_token
