"""The view that every pass has of one jaxpr: producers, readers, roles and uses."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_dtypes import STORED_FLOAT16
from mpjax._dtypes import FLOAT16, DType
from mpjax._engine.jaxprs import anchors, calls, equations, flags, kinds, normal_form, roles, uses
from mpjax._engine.jaxprs.calls import Body
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.normal_form import NormalForm
from mpjax._engine.jaxprs.quantized_layers import OWN_RULE
from mpjax._engine.jaxprs.regions import Region
from mpjax._engine.jaxprs.treatments import Treatment
from mpjax._engine.jaxprs.view import View


class Place(NamedTuple):
    """Where a jaxpr stands in the whole program."""

    region: Region = Region()
    roles: tuple[Role, ...] | None = None  # of its inputs, if they are known
    uses: tuple[Use, ...] | Use = flags.OUTPUT  # of its outputs
    input_role: Role = flags.INPUT  # of an input that is not known
    turns: int = 1  # of all the scans around it
    in_derivative_rule: bool = False
    is_eager: bool = False  # it is about to run, so nothing will differentiate it
    has_custom_rule: bool = False  # it is part of a function whose derivative is another jaxpr
    # Constants that `mpjax.grad` has widened from bf16, and whose gradients it will round to that.
    widened_by_grad: frozenset[Var] = frozenset()


class Port(NamedTuple):
    """An operand or a result of a call, with its facts in every turn of a loop."""

    atom: Atom
    role: Role
    use: Use  # of an operand, only by the call
    is_carried: bool = False


class Graph(View):
    """A jaxpr in normal form, at one place. Make one with `Graph.of`.

    Roles, uses and treatments are worked out once, for the model's own variables. They stay true
    from pass to pass, because every pass keeps the types and meanings of those variables.
    """

    def __init__(self, form: NormalForm, place: Place) -> None:
        super().__init__(form.jaxpr.eqns, form.jaxpr.outvars)
        self.place, self.parameters, self.consts = place, form.parameters, form.consts
        self.original = form.jaxpr
        self.roles: dict[Atom, Role] = {}
        self.uses: dict[Atom, Use] = {}
        self.treatments: dict[Var, Treatment] = {}  # by the result of each matmul
        self._regions: dict[JaxprEqn, Region] = {}
        self._nested: dict[JaxprEqn, list[tuple[Body, Graph]]] = {}

    @classmethod
    def of(cls, form: NormalForm, place: Place) -> "Graph":
        graph = cls(form, place)
        uses.infer(graph)
        roles.infer(graph)
        return graph

    @property
    def jaxpr(self) -> Jaxpr:
        return self.original.replace(eqns=list(self.eqns))

    @property
    def invars(self) -> list[Var]:
        return self.original.invars

    def with_eqns(self, eqns: Sequence[JaxprEqn]) -> "Graph":
        graph = copy.copy(self)
        View.__init__(graph, eqns, self.outvars)
        return graph

    def region(self, eqn: JaxprEqn) -> Region:
        if eqn not in self._regions:
            self._regions[eqn] = self.place.region.of(eqn)
        return self._regions[eqn]

    def storage(self, eqn: JaxprEqn, half: DType) -> DType:
        """The dtype of a half value that a pass makes there."""
        is_plain = self.place.is_eager or self.region(eqn).policy.unscaled_gradients
        return half if half != FLOAT16 or is_plain else STORED_FLOAT16

    def is_minimal(self, eqn: JaxprEqn) -> bool:
        """Whether it is, or holds, an equation under `passes=minimal`."""
        return any(region.is_minimal for region in calls.regions_in(self.region(eqn), eqn))

    def may_move(self, eqn: JaxprEqn) -> bool:
        """Whether the editor lets an optimisation move, repeat or drop it."""
        return not (anchors.of([eqn]) or self.is_minimal(eqn))

    def role(self, atom: Atom) -> Role:
        return roles.lookup(self, atom)

    def use(self, atom: Atom) -> Use:
        return Use.NONE if isinstance(atom, Literal) else self.uses.get(atom, Use.NONE)

    def treatment(self, eqn: JaxprEqn | None) -> Treatment | None:
        """What becomes of an equation, if it is a matmul as the model wrote it."""
        if eqn is None or not kinds.is_a(eqn, Kind.MATMUL):
            return None
        return self.treatments[eqn.outvars[0]]

    def share_facts(self, new: Atom, old: Atom) -> None:
        """Declares that a variable which a pass made stands for `old`."""
        self.roles[new], self.uses[new] = self.role(old), self.use(old)

    def nested(self, eqn: JaxprEqn) -> list[tuple[Body, "Graph"]]:
        """The graph of each jaxpr of a call. The analyses fill in their facts."""
        if eqn not in self._nested:
            place = self._place_of(eqn)
            self._nested[eqn] = [
                (body, Graph(normal_form.of(body.jaxpr, place.region), place))
                for body in calls.bodies(eqn)
            ]
        return self._nested[eqn]

    def ports(self, call: JaxprEqn) -> tuple[list[Port], list[Port]]:
        """Those of its operands, and of its results."""
        if call not in self._nested:  # a pass has changed it
            uses.infer(self, call)
            roles.infer(self, call)
        operands = [Port(atom, self.role(atom), Use.NONE) for atom in call.invars]
        results = [Port(var, self.role(var), self.use(var)) for var in call.outvars]
        for body, inner in self.nested(call):
            for n, var in zip(body.operands or (), inner.invars, strict=False):
                operands[n] = operands[n]._replace(use=operands[n].use | inner.use(var))
        for n, result in calls.carries(call):
            role, use = results[result].role, operands[n].use | results[result].use
            operands[n] = Port(call.invars[n], role, use, is_carried=True)
            results[result] = Port(call.outvars[result], role, use, is_carried=True)
        return operands, results

    def place_inside(self, eqn: JaxprEqn, body: Body) -> Place:
        operands, results = self.ports(eqn)
        given = roles.inside(eqn, [port.role for port in operands])
        wanted = tuple(port.use for port in results)
        return self._place_of(eqn)._replace(
            roles=tuple(given[n] for n in body.operands or ()) or None,
            uses=wanted if body.gives_results else flags.union(wanted, flags.OUTPUT),
        )

    def _place_of(self, eqn: JaxprEqn) -> Place:
        region, place = self.region(eqn), self.place._replace(widened_by_grad=frozenset())
        if any(name in eqn.params for name in jax_internals.JAXPR_RULES):
            region = region._replace(why_not_quantized=OWN_RULE)
            place = place._replace(has_custom_rule=True)
        place = place._replace(turns=equations.count([place.turns, eqn.params.get("length", 1)]))
        in_solver = region.in_solver or kinds.is_a(eqn, Kind.SOLVER)
        return place._replace(region=region._replace(in_solver=in_solver))
