"""The `Graph` through which a pass sees one jaxpr, and the facts that it holds.

Each value has a `Role` (where it comes from) and a `Use` (where it goes), and each matmul has a
`Treatment`. `analysis.py` infers all three.
"""

import copy
import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import STORED_FLOAT16
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, equations, kinds, normal_form
from mpjax._src.ir.regions import OWN_RULE, Region
from mpjax._src.ir.view import View
from mpjax._src.util.dtypes import BFLOAT16, FLOAT16, DType

_LARGEST_FLOAT16 = 65504


class Role(enum.Flag):
    """Where a value comes from. It says nothing of the value's size."""

    NONE = 0  # as for a constant
    # Its ancestors, of any size.
    PARAMETERS = enum.auto()
    DATA = enum.auto()  # an input that is not known to be a parameter
    LAYERS = enum.auto()  # a matmul, or a look-up in a table
    # What its elements hold.
    COMBINED = enum.auto()  # arithmetic on several arrays, since the last layer
    STATISTIC = enum.auto()  # a reduction's result
    ROUNDED = enum.auto()  # a half matmul's result, and so its rounding error
    EMBEDDED = enum.auto()  # rows of a table that is known to be a parameter
    MAY_OVERFLOW = enum.auto()  # a raw input, or a constant beyond fp16 such as a mask's fill
    WIDE = enum.auto()  # a result of an fp32 rule or island
    HELD_IN_BFLOAT16 = enum.auto()  # elements of half state, which have only been moved
    HELD_IN_FLOAT16 = enum.auto()
    # It is no constant of a scan around it. JAX hoists what is computed from such constants alone,
    # and a second derivative then sums its cotangent over the iterations. So that must be fp32.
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
    # How it is read, after any change of layout.
    AS_BFLOAT16 = enum.auto()
    AS_FLOAT16 = enum.auto()
    AS_FLOAT32 = enum.auto()
    BY_FLOAT32_REGION = enum.auto()
    # The state or output that it becomes, by moves alone.
    STORED_IN_BFLOAT16 = enum.auto()
    STORED_IN_FLOAT16 = enum.auto()
    # What it becomes in a loop, by moves alone.
    CARRY = enum.auto()
    RUNNING_SUM = enum.auto()  # by arithmetic too, a carry whose cotangent sums over the iterations
    # What it reaches before any matmul.
    DECISION = enum.auto()  # a top_k, argmax or sort
    INDEX = enum.auto()  # a cast to an integer
    PHASE = enum.auto()  # a sine or cosine
    LOGITS = enum.auto()  # a softmax, for which it may hold a mask
    SOFTMAX = enum.auto()  # a softmax, after any steps on each element, such as a cap
    SCALED_LATER = enum.auto()  # a factor, such as 1/sqrt(d), that is the same along its rows
    READ_UNSCALED = enum.auto()  # anything else, before such a factor
    # What it reaches in the end.
    MATMUL = enum.auto()
    LAYER = enum.auto()  # a matmul that does more than sum it with some weights

    AS_ANY = AS_BFLOAT16 | AS_FLOAT16 | AS_FLOAT32
    STORED = STORED_IN_BFLOAT16 | STORED_IN_FLOAT16
    OUTPUT = AS_FLOAT32 | READ_UNSCALED  # it is read as it is, as an output of the jaxpr is

    @property
    def shared_half(self) -> DType | None:
        """The half dtype to which every reader rounds the value, if there is one."""
        return next((half for half, way in READ_AS.items() if self & Use.AS_ANY == way), None)


READ_AS = {BFLOAT16: Use.AS_BFLOAT16, FLOAT16: Use.AS_FLOAT16}
STORED_IN = {BFLOAT16: Use.STORED_IN_BFLOAT16, FLOAT16: Use.STORED_IN_FLOAT16}


Flags = TypeVar("Flags", Role, Use)


def union(some: Iterable[Flags], start: Flags) -> Flags:
    """Joins some flags. `start` is the result if there are none."""
    return functools.reduce(operator.or_, some, start)


class Treatment(NamedTuple):
    """Whether one matmul runs in half precision, and how."""

    half: DType | None  # the dtype of its operands, or `None` if it is left alone
    reason: str | None = None  # why it is left alone
    weights: tuple[bool, bool] = (False, False)  # the operands whose gradients are wanted in fp32
    has_float32_result: bool = False
    prescale: float = 1.0  # a power of two by which the result is smaller while it is half

    @property
    def prescales(self) -> tuple[float, float]:
        """The factor by which each operand is multiplied. A weight takes none."""
        return (1.0, self.prescale) if self.weights == (True, False) else (self.prescale, 1.0)


class Place(NamedTuple):
    """What a jaxpr needs to know of the program around it to be rewritten."""

    region: Region = Region()
    roles: tuple[Role, ...] | None = None  # of its inputs, if they are known
    uses: tuple[Use, ...] | Use = Use.OUTPUT  # of its outputs
    input_role: Role = Role.INPUT  # of an input that is not known
    iterations: int = 1  # of all the scans around it
    in_derivative_rule: bool = False
    is_eager: bool = False  # it is about to run, so nothing will differentiate it
    has_custom_rule: bool = False  # it is part of a function whose derivative is another jaxpr
    # Constants that `mpjax.grad` has upcast from bf16, and whose gradients it will round to that.
    upcast_by_grad: frozenset[Var] = frozenset()


class Port(NamedTuple):
    """An operand or a result of a call, with its role and use over all iterations of a loop."""

    atom: Atom
    role: Role
    use: Use  # of an operand, only by the call
    is_carried: bool = False


class Graph(View):
    """A jaxpr in normal form, with its policies, roles and uses. `analysis.analyze` makes one.

    The facts are inferred once, for the model's own variables. They stay true from pass to pass,
    because every pass keeps the types and meanings of those variables.
    """

    def __init__(self, form: normal_form.NormalForm, place: Place) -> None:
        super().__init__(form.jaxpr.eqns, form.jaxpr.outvars)
        self.place, self.parameters, self.consts = place, form.parameters, form.consts
        self.original = form.jaxpr
        self.unedited: View | None = None  # the graph as it was, once a pass has changed it
        self.roles: dict[Atom, Role] = {}
        self.uses: dict[Atom, Use] = {}
        self.treatments: dict[Var, Treatment] = {}  # by the result of each matmul
        self._regions: dict[JaxprEqn, Region] = {}
        self.subgraphs: dict[JaxprEqn, list[tuple[calls.Body, Graph]]] = {}

    @property
    def invars(self) -> list[Var]:
        return self.original.invars

    def with_eqns(self, eqns: Sequence[JaxprEqn]) -> "Graph":
        """A graph with other equations, which shares this one's facts."""
        graph = copy.copy(self)
        View.__init__(graph, eqns, self.outvars)
        graph.unedited = self.unedited or self
        return graph

    def region(self, eqn: JaxprEqn) -> Region:
        """The policy in force at an equation."""
        if eqn not in self._regions:
            self._regions[eqn] = self.place.region.at(eqn)
        return self._regions[eqn]

    def storage(self, eqn: JaxprEqn, half: DType) -> DType:
        """The dtype for a half value that a pass makes: fp16 mostly becomes `STORED_FLOAT16`."""
        is_plain = self.place.is_eager or self.region(eqn).policy.unscaled_gradients
        return half if half != FLOAT16 or is_plain else STORED_FLOAT16

    def is_minimal(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is, or holds, one under `passes=minimal`."""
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
        """What becomes of an equation, if it is a matmul as the model wrote it."""
        if eqn is None or not kinds.is_a(eqn, kinds.Kind.MATMUL):
            return None
        return self.treatments[eqn.outvars[0]]

    def share_facts(self, new: Atom, old: Atom) -> None:
        """Declares that a variable which a pass made stands for `old`."""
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

    def nested_place(self, eqn: JaxprEqn) -> Place:
        """The place of a call's jaxprs, still without the facts of their inputs and outputs."""
        region, place = self.region(eqn), self.place._replace(upcast_by_grad=frozenset())
        if any(name in eqn.params for name in jax_internals.JAXPR_RULES):
            region = region._replace(why_not_quantized=OWN_RULE)
            place = place._replace(has_custom_rule=True)
        iterations = equations.count([place.iterations, eqn.params.get("length", 1)])
        in_solver = region.in_solver or kinds.is_a(eqn, kinds.Kind.SOLVER)
        return place._replace(region=region._replace(in_solver=in_solver), iterations=iterations)
