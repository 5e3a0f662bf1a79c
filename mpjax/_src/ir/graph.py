"""The `Graph` through which a pass sees one jaxpr, and the facts that it holds.

Each value has a `Role` (where it comes from) and a `Use` (where it goes), and each matmul has a
`Treatment`. `analysis.py` infers all three.
"""

import copy
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_BFLOAT16, STORED_FLOAT16
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, equations, kinds, normal_form
from mpjax._src.ir.regions import OWN_RULE, Region
from mpjax._src.ir.view import View
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, DType

_LARGEST_FLOAT16 = 65504


class Role(enum.Flag):
    """Where a value comes from. It says nothing of the value's size."""

    NONE = 0  # a constant has no role
    # What the value is computed from, however small that ancestor is.
    PARAMETERS = enum.auto()
    DATA = enum.auto()  # an input that is not known to be a parameter
    LAYERS = enum.auto()  # a matmul, or a look-up in a table
    # What the value's elements hold.
    COMBINED = enum.auto()  # arithmetic on several arrays, since the last layer
    STATISTIC = enum.auto()  # a reduction's result
    ROUNDED = enum.auto()  # a half matmul's result, which already has its rounding error
    EMBEDDED = enum.auto()  # rows of a table that is known to be a parameter
    MAY_OVERFLOW = enum.auto()  # a raw input, or a constant beyond fp16 such as a mask's fill
    WIDE = enum.auto()  # a result of an fp32 rule or of `full_precision`
    HELD_IN_BFLOAT16 = enum.auto()  # elements of half-precision state that have only been moved
    HELD_IN_FLOAT16 = enum.auto()
    # The value is not a constant of an enclosing scan. JAX hoists values that are computed from
    # such constants alone, and a second derivative then sums their cotangents over the iterations.
    # That sum must be fp32, so the passes do not store such a value in half.
    PER_ITERATION = enum.auto()

    INPUT = DATA | PER_ITERATION
    FROM_STATE = HELD_IN_BFLOAT16 | HELD_IN_FLOAT16

    @property
    def ancestry(self) -> "Role":
        return self & (Role.PARAMETERS | Role.DATA | Role.LAYERS)

    @property
    def is_parameter(self) -> bool:
        """Whether the value is computed from parameters alone."""
        return Role.PARAMETERS in self and Role.DATA not in self

    @property
    def is_activation(self) -> bool:
        return Role.DATA in self and Role.LAYERS in self

    @property
    def is_shared(self) -> bool:
        """Whether the value's cotangent is a sum over all examples, or over a scan's iterations."""
        return self.is_parameter or (Role.DATA in self and Role.PER_ITERATION not in self)


HELD_IN = {BFLOAT16: Role.HELD_IN_BFLOAT16, FLOAT16: Role.HELD_IN_FLOAT16}


class Use(enum.Flag):
    """Where a value goes."""

    NONE = 0
    # The dtype in which the value is read, after any change of layout.
    AS_BFLOAT16 = enum.auto()
    AS_FLOAT16 = enum.auto()
    AS_FLOAT32 = enum.auto()
    BY_FLOAT32_REGION = enum.auto()
    # The dtype of the state or output that the value is stored in, with no arithmetic on the way.
    STORED_IN_BFLOAT16 = enum.auto()
    STORED_IN_FLOAT16 = enum.auto()
    # The value becomes a loop's carry, with no arithmetic on the way.
    CARRY = enum.auto()
    # The value reaches a carry whose cotangent is a sum over the iterations, perhaps by way of
    # arithmetic.
    RUNNING_SUM = enum.auto()
    # What the value reaches before any matmul.
    DECISION = enum.auto()  # a top_k, argmax or sort
    INDEX = enum.auto()  # a cast to an integer
    PHASE = enum.auto()  # a sine or cosine
    LOGITS = enum.auto()  # a softmax, so the value may hold a mask's large negative fill
    SOFTMAX = enum.auto()  # a softmax, after any elementwise steps, such as a soft cap
    SCALED_LATER = enum.auto()  # a factor that is the same along each row, such as 1/sqrt(d)
    READ_UNSCALED = enum.auto()  # any other reader that comes before such a factor
    # What the value reaches eventually.
    MATMUL = enum.auto()
    LAYER = enum.auto()  # a matmul that is more than a weighted sum of the value

    AS_ANY = AS_BFLOAT16 | AS_FLOAT16 | AS_FLOAT32
    STORED = STORED_IN_BFLOAT16 | STORED_IN_FLOAT16
    OUTPUT = AS_FLOAT32 | READ_UNSCALED  # read unchanged, as an output of the jaxpr is

    @property
    def shared_half(self) -> DType | None:
        """The half dtype to which every reader rounds the value, if there is one."""
        return next((half for half, way in READ_AS.items() if self & Use.AS_ANY == way), None)


READ_AS = {BFLOAT16: Use.AS_BFLOAT16, FLOAT16: Use.AS_FLOAT16}
STORED_IN = {BFLOAT16: Use.STORED_IN_BFLOAT16, FLOAT16: Use.STORED_IN_FLOAT16}


class Treatment(NamedTuple):
    """Whether one matmul runs in half precision, and how."""

    half: DType | None  # the dtype of its operands, or `None` if it runs as written
    reason: str | None = None  # why it runs as written
    weights: tuple[bool, bool] = (False, False)  # the operands whose gradients are wanted in fp32
    has_float32_result: bool = False
    prescale: float = 1.0  # a power of two that scales the half result, so that it fits fp16

    @property
    def prescales(self) -> tuple[float, float]:
        """The factor for each operand. `prescale` goes on the one that is not a weight, if any."""
        return (1.0, self.prescale) if self.weights == (True, False) else (self.prescale, 1.0)


class Place(NamedTuple):
    """The context of a jaxpr: what the passes need to know of the program around it."""

    region: Region = Region()
    roles: tuple[Role, ...] | None = None  # the roles of the jaxpr's inputs, if they are known
    uses: tuple[Use, ...] | Use = Use.OUTPUT  # the uses of the jaxpr's outputs
    input_role: Role = Role.INPUT  # the role of an input whose role is not known
    iterations: int = 1  # the product of the lengths of all enclosing scans
    repetitions: frozenset[str] = frozenset()  # "vmap" and "loop", if they run it more than once
    in_derivative_rule: bool = False
    is_eager: bool = False  # the jaxpr is about to run, so nothing will differentiate it
    has_custom_rule: bool = False  # the jaxpr is part of a function with a custom derivative rule
    # Constants that `mpjax.grad` has upcast from bf16, and whose gradients it will round to bf16.
    upcast_by_grad: frozenset[Var] = frozenset()


class Port(NamedTuple):
    """An operand or a result of a call, with its role and use over all iterations of a loop."""

    atom: Atom
    role: Role
    use: Use  # for an operand, only the use that this call makes of it
    is_carried: bool = False


class Graph(View):
    """A jaxpr in normal form, with its policies, roles and uses. `analysis.analyze` makes one.

    The facts are inferred once, for the model's own variables. They stay true from pass to pass,
    because every pass keeps the types and meanings of those variables.
    """

    def __init__(self, form: normal_form.NormalForm, place: Place) -> None:
        super().__init__(form.jaxpr.eqns, form.jaxpr.outvars)
        self.place, self.parameters, self.consts = place, form.parameters, form.consts
        self.original, self.invars = form.jaxpr, form.jaxpr.invars
        # The graph before any pass, or `None` if this is that graph.
        self.unedited: View | None = None
        self.roles: dict[Atom, Role] = {}
        self.uses: dict[Atom, Use] = {}
        self.treatments: dict[Var, Treatment] = {}  # keyed by each matmul's result
        self.region = functools.cache(place.region.at)  # gives the policy in force at an equation
        self.subgraphs: dict[JaxprEqn, list[tuple[calls.Body, Graph]]] = {}

    def with_eqns(self, eqns: Sequence[JaxprEqn]) -> "Graph":
        """A graph with other equations, which shares this one's facts."""
        graph = copy.copy(self)
        View.__init__(graph, eqns, self.outvars)
        graph.unedited = self.unedited or self
        return graph

    def storage(self, eqn: JaxprEqn, half: DType) -> DType:
        """The dtype in which a pass stores a half value of its own.

        fp16 becomes `STORED_FLOAT16`, whose tangents are fp32, unless the call is eager or the
        policy turns gradient scaling off.

        bf16 becomes `STORED_BFLOAT16` in a loop around the policy. Which values JAX will hoist out
        of that loop is not known, and a second derivative sums their cotangents over it.
        """
        if half == BFLOAT16:
            return STORED_BFLOAT16 if "loop" in self.place.repetitions else half
        is_plain = self.place.is_eager or self.region(eqn).policy.unscaled_gradients
        return half if is_plain else STORED_FLOAT16

    def is_minimal(self, eqn: JaxprEqn) -> bool:
        """Whether an equation, or any equation inside it, is under `passes=minimal`."""
        return any(region.is_minimal for region in calls.regions_in(self.region(eqn), eqn))

    def may_move(self, eqn: JaxprEqn) -> bool:
        """Whether the editor lets an optimisation move, repeat or drop an equation."""
        return not (calls.immovable([eqn]) or self.is_minimal(eqn))

    def role(self, atom: Atom) -> Role:
        """Where a value comes from."""
        if isinstance(atom, Literal):
            if equations.shape(atom):
                return Role.DATA
            is_huge = equations.is_inexact(atom) and _LARGEST_FLOAT16 < abs(atom.val) < math.inf
            return Role.MAY_OVERFLOW if is_huge else Role.NONE
        role = self.roles.get(atom, self.place.input_role)
        return Role.PARAMETERS | role & Role.PER_ITERATION if atom in self.parameters else role

    def use(self, atom: Atom) -> Use:
        """Where a value goes."""
        return Use.NONE if isinstance(atom, Literal) else self.uses.get(atom, Use.NONE)

    def treatment(self, eqn: JaxprEqn | None) -> Treatment | None:
        """The `Treatment` of one of the model's matmuls, or `None` for any other equation."""
        if eqn is None or not kinds.is_a(eqn, kinds.Kind.MATMUL):
            return None
        return self.treatments[eqn.outvars[0]]

    def share_facts(self, new: Atom, old: Atom) -> None:
        """Gives `new`, a variable that a pass has created, the role and the use of `old`."""
        self.roles[new], self.uses[new] = self.role(old), self.use(old)

    def nested(self, eqn: JaxprEqn) -> list[tuple[calls.Body, "Graph"]]:
        """The graph of each jaxpr of a call. The analysis fills in their facts."""
        if eqn not in self.subgraphs:
            place = self.nested_place(eqn)
            self.subgraphs[eqn] = [
                (body, Graph(normal_form.normalize(body.jaxpr, place.region), place))
                for body in calls.bodies(eqn)
            ]
        return self.subgraphs[eqn]

    def nested_inputs(self, eqn: JaxprEqn) -> Iterator[tuple[int, "Graph", Var]]:
        """Each input of a call's jaxprs, after the index of its operand and its graph."""
        for body, inner in self.nested(eqn):
            yield from zip(body.operands or (), itertools.repeat(inner), inner.invars, strict=False)

    def nested_place(self, eqn: JaxprEqn) -> Place:
        """The `Place` of a call's jaxprs, before the roles and uses at their boundary are set."""
        region, place = self.region(eqn), self.place._replace(upcast_by_grad=frozenset())
        if any(name in eqn.params for name in jax_internals.JAXPR_RULES):
            region = region._replace(why_not_quantized=OWN_RULE)
            place = place._replace(has_custom_rule=True)
        iterations = equations.count([place.iterations, eqn.params.get("length", 1)])
        in_solver = region.in_solver or kinds.is_a(eqn, kinds.Kind.SOLVER)
        return place._replace(region=region._replace(in_solver=in_solver), iterations=iterations)
