"""Finding output layers, and the part of the program after them that can run in chunks."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.fused_loss import following
from mpjax._src.fused_loss.following import Followed, Follower, Slot
from mpjax._src.fused_loss.tokens import REDUCTIONS, Tokens, all_tokens
from mpjax._src.ir import equations, kinds, linearity
from mpjax._src.ir.graph import Graph, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.rewrite.editor import BETWEEN_MESHES, Declined
from mpjax._src.util.dtypes import HALF

OUTSIDE = "its logits are returned, or its loss is outside the policy"
_NESTED = "its logits are returned from a loop, a branch or a jax.checkpoint"
_NARROW = 8  # an array is small if the logits have at least this many times its elements


class Head(NamedTuple):
    """An output layer: the matmul that gives the logits."""

    eqn: JaxprEqn
    side: int  # the index of the operand that holds the tokens' features

    @property
    def tokens(self) -> Tokens:
        """Where its logits have the tokens."""
        ranks = map(equations.rank, self.eqn.invars)
        places = equations.result_axes(self.eqn.params["dimension_numbers"], *ranks)
        return all_tokens(equations.shape(self.eqn.outvars[0]), list(places[self.side].values()))

    @property
    def vocab_size(self) -> int:
        return self.tokens.width(equations.shape(self.eqn.outvars[0]))

    @property
    def token_count(self) -> int:
        return equations.size(self.eqn.outvars[0]) // self.vocab_size

    @property
    def width(self) -> int:
        return equations.contraction_length(self.eqn)

    @property
    def devices(self) -> int:
        """How many devices share its work, as far as its type says."""
        mesh = equations.aval(self.eqn.outvars[0]).sharding.mesh
        return math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))


class Input(NamedTuple):
    """An array that the per-token function takes beside the logits, such as the labels."""

    var: Var | None  # `None` stands for a mask that is true for the tokens that a slice has kept
    tokens: Tokens
    slot: Slot


class ChunkedPart(Follower):
    """Splits a graph into a per-token function of the heads' logits, and the other equations.

    The constructor raises `Declined` if one of the other equations, or the caller, would read a
    followed value with more than an eighth of the vocabulary size for each token.
    """

    def __init__(self, graph: Graph, heads: Sequence[Head]) -> None:
        super().__init__(graph, (), following.MAX_DERIVATIVES)
        self.heads = heads
        first, *others = heads[0].tokens.shape
        self.rows = first, math.prod(others)  # the two dimensions in which the loop gets the tokens
        self.absorbed: list[JaxprEqn] = []
        self.left: list[JaxprEqn] = []  # all other equations, in order
        self.results: dict[Var, Followed] = {}
        self.later: set[Var] = set()  # the variables that are computed from the function's results
        self._inputs: list[Input] = []
        self._widest = max(1, min(head.vocab_size for head in heads) // _NARROW)
        self.logits = [Slot(has_derivative=True) for _ in heads]
        for eqn in equations.live(graph.eqns, graph.outvars):
            self._visit(eqn)
        self._give(graph.outvars, OUTSIDE if graph.place.roles is None else _NESTED)
        slots = [each.slot for each in self.results.values()]
        needed = following.needed_for(self.steps, slots)
        self.inputs = [each for each in self._inputs if each.slot in needed]
        self.differentiated = following.needed_for(self.steps, slots, for_derivatives=True)

    def _visit(self, eqn: JaxprEqn) -> None:
        """Adds an equation to the per-token function if possible, and otherwise to `left`."""
        read = set(equations.variables(eqn.invars))
        for head, slot in zip(self.heads, self.logits, strict=True):
            if head.eqn is eqn:
                if not (self.later.isdisjoint(read) and read.isdisjoint(self.followed)):
                    raise Declined("it depends on the result of another output layer")
                self.followed[eqn.outvars[0]] = Followed(slot, head.tokens)
                self.absorbed.append(eqn)
                return
        if not read.isdisjoint(self.followed):
            try:
                # `audit` also traces the code outside the policy, which a real call cannot see.
                if self.graph.region(eqn).origin is None:
                    raise Declined(OUTSIDE)
                if equations.changes_mesh(eqn):
                    raise Declined(BETWEEN_MESHES)
                if not self.later.isdisjoint(read):
                    raise Declined("its logits are combined with a statistic of several tokens")
                if parts := self._split(eqn):
                    self.absorbed.append(eqn)
                    for part in parts:
                        self._visit(part)
                    return
                self.follow(eqn)
                self.absorbed.append(eqn)
                return
            except Declined as reason:
                self._give(eqn.invars, str(reason))
        if not (self.later.isdisjoint(read) and read.isdisjoint(self.followed)):
            self.later.update(eqn.outvars)
        self.left.append(eqn)

    def _give(self, atoms: Sequence[Atom], reason: str) -> None:
        """Makes the followed `atoms` results of the function. Declines if one is too large."""
        for var in (x for x in equations.variables(atoms) if x in self.followed):
            if self.followed[var].tokens.width(equations.shape(var)) > self._widest:
                raise Declined(reason)
            self.results[var] = self.followed[var]

    def _split(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """Splits an equation into equivalent ones that can be followed, or returns `[]`."""
        if eqn.primitive.name == "split":
            splits_tokens = eqn.params["axis"] in self.followed[eqn.invars[0]].tokens.present
            return list(_as_slices(eqn)) if splits_tokens else []
        # A reduction over both the vocabulary and the tokens becomes one reduction over each.
        if eqn.primitive.name not in REDUCTIONS:
            return []
        (operand,), axes = equations.variables(eqn.invars), set(eqn.params["axes"])
        own = axes - set(self.followed[operand].tokens.present)
        if not own or own == axes:
            return []
        kept = [n for n in range(equations.rank(operand)) if n not in own]
        params = {**eqn.params, "axes": tuple(sorted(own))}
        params |= dict.fromkeys({"out_sharding"}.intersection(params))
        with jax_internals.as_when_traced(eqn):
            between = Var(eqn.primitive.abstract_eval(operand.aval, **params)[0])
        rest = {**eqn.params, "axes": tuple(kept.index(n) for n in sorted(axes - own))}
        first = eqn.replace(outvars=[between], params=params)
        return [first, eqn.replace(invars=[between], params=rest)]

    def is_input(self, var: Var, tokens: Tokens) -> bool:
        return not tokens.present or tokens.width(equations.shape(var)) <= self._widest

    def input(self, var: Var, tokens: Tokens) -> Slot:
        """Adds an array as a new input of the per-token function."""
        if not equations.is_array(var) or jax_internals.defers_a_sum(equations.aval(var)):
            raise Declined("its loss reads a jax.Ref, or a value with an unreduced sharding")
        is_repeated = None in tokens.dimensions and not self.is_input(var, tokens)
        # `guarded` gives each token its own copy of a shared array.
        is_copied = tokens.drops_some and equations.is_inexact(var) and not tokens.present
        if is_repeated or (is_copied and equations.size(var) > self.heads[0].vocab_size):
            raise Declined("an array over its vocabulary would be repeated for each token")
        self._inputs.append(Input(var, tokens, slot := Slot(equations.is_inexact(var))))
        return slot

    def guarded(self, slot: Slot, like: Atom, tokens: Tokens) -> Slot:
        """Returns a slot whose gradient is stopped for the tokens that a slice has dropped.

        The loop still computes those tokens, and they must not put NaNs into the gradient.
        """
        if not (tokens.drops_some and slot.has_derivative):
            return slot
        tokens = tokens._replace(dimensions=tuple(range(len(tokens.shape))))
        known = (x.slot for x in self._inputs if x.var is None and x.tokens == tokens)
        if (is_kept := next(known, None)) is None:
            self._inputs.append(Input(None, tokens, is_kept := Slot(has_derivative=False)))
        return self.step(_stopped_unless, [is_kept, slot], like)[0]


def _stopped_unless(is_kept: Array, x: Array) -> list[Array]:
    return [jnp.where(is_kept, x, lax.stop_gradient(x))]


def _as_slices(split: JaxprEqn) -> Iterator[JaxprEqn]:
    """A `split` as one slice for each result."""
    shape, axis, start = equations.shape(split.invars[0]), split.params["axis"], 0
    for var in split.outvars:
        starts, limits = [0] * len(shape), list(shape)
        starts[axis], limits[axis] = start, start + equations.shape(var)[axis]
        start = limits[axis]
        params = {"start_indices": tuple(starts), "limit_indices": tuple(limits), "strides": None}
        yield equations.new_eqn(split, lax.slice_p, split.invars, var, **params)


def is_output_layer(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation is a dense layer that gives logits, or that no other layer follows."""
    if eqn.primitive.name != "dot_general" or any(eqn.params["dimension_numbers"][1]):
        return False
    use = graph.use(eqn.outvars[0])
    is_real = jnp.issubdtype(equations.dtype(eqn.outvars[0]), jnp.floating)
    return is_real and (Use.LAYER not in use or Use.LOGITS in use)


class Total(NamedTuple):
    """A scalar, such as the mean loss, that is affine in the results of the per-token function."""

    var: Var
    eqns: list[JaxprEqn]  # the equations that compute `var` from `results` and `others`
    results: list[Var]
    others: list[Var]


def find_total(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], results: Collection[Var], later: set[Var]
) -> Total | None:
    """Returns a `Total` through which the loss's whole gradient passes, or `None`.

    The loss is taken to be the first output with a derivative. `later` are the variables that
    depend on any result.
    """
    active = _moved_by(eqns, results)
    loss = next((var for var in equations.variables(outvars) if var in active), None)
    affine, steps = set(results), []
    for eqn in eqns:
        read = list(equations.variables(eqn.invars))
        is_clean = all(var in affine or var not in later for var in read)
        if is_clean and not affine.isdisjoint(read) and _is_affine(eqn, affine):
            affine.update(eqn.outvars)
            steps.append(eqn)
    for eqn in reversed(steps):
        var = eqn.outvars[0]
        if len(eqn.outvars) > 1 or equations.shape(var) or loss not in _moved_by(eqns, [var]):
            continue
        if loss in _moved_by([each for each in eqns if each is not eqn], results):
            return None
        own = equations.live(steps, [var])
        inputs = equations.inputs_of(own)
        read = [x for x in inputs if x in results]
        return Total(var, own, read, [x for x in inputs if x not in results])
    return None


def _moved_by(eqns: Sequence[JaxprEqn], start: Collection[Var]) -> set[Var]:
    """The variables whose tangents depend on the tangents of `start`, including `start`."""
    active = set(start)
    for eqn in eqns:
        reads = not active.isdisjoint(equations.variables(eqn.invars))
        if reads and eqn.primitive.name != "stop_gradient":
            active.update(filter(equations.is_inexact, eqn.outvars))
    return active


def _is_affine(eqn: JaxprEqn, affine: set[Var]) -> bool:
    """Whether an equation is plain fp32 arithmetic, and affine in the `affine` variables."""
    is_plain = kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
    is_real = all(jnp.issubdtype(equations.dtype(var), jnp.floating) for var in eqn.outvars)
    # In half precision, a cotangent could underflow before the loss scale is applied.
    has_half = any(equations.dtype(atom) in HALF for atom in (*eqn.invars, *eqn.outvars))
    is_barred = eqn.primitive.name == "stop_gradient" or equations.changes_mesh(eqn)
    if has_half or is_barred or not (is_plain and is_real):
        return False
    return linearity.is_affine(eqn, [isinstance(x, Var) and x in affine for x in eqn.invars])
