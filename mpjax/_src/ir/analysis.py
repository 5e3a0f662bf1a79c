"""The data-flow analysis that fills in a `Graph`, through calls, branches and loops.

It infers two sets of flags for each value. A value's `Use` says where it goes, and is propagated
backwards from the outputs. Its `Role` says where it comes from, and is propagated forwards from the
inputs. The forward sweep also decides each matmul's `Treatment`: whether and how it runs in half
precision.

The results depend on what the program computes, on the policies and on which inputs are marked as
parameters, but never on the layer or file that traced an equation. The time is linear in the size
of the program.
"""

import collections
import functools
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, equations, kinds, regions, rounding
from mpjax._src.ir.calls import Body, union
from mpjax._src.ir.graph import HELD_IN, READ_AS, STORED_IN, Graph, Place, Port, Role, Use
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.normal_form import NormalForm

# A value is identified by its graph too, since a jaxpr that is called twice has two graphs with the
# same variables.
Node: TypeAlias = tuple[Graph, Atom]
Flags = TypeVar("Flags", Role, Use)

# The carries of a scan with at least this many iterations count as running sums, which
# `activations=half` leaves in fp32. A carry's cotangent may gain a term in every iteration, and a
# bf16 sum of similar terms stops growing after 256 of them.
_LONG_LOOP = 128
_THROUGH_SUMS = Use.MATMUL | Use.DECISION | Use.PHASE | Use.INDEX
_FROM_LAYER = Role.ROUNDED | Role.EMBEDDED
_CONTENTS = ~(Role.FROM_STATE | Role.COMBINED)
_INHERITED = Role.PARAMETERS | Role.LAYERS | Role.INPUT
_NORMALISED_AWAY = Role.MAY_OVERFLOW | Role.WIDE


def analyze(form: NormalForm, place: Place) -> Graph:
    """Builds the graph of a jaxpr, with the role and the use of every value."""
    graph = Graph(form, place)
    for n, atom in enumerate(graph.outvars):
        if isinstance(atom, Var):
            use = place.uses if isinstance(place.uses, Use) else place.uses[n]
            graph.uses[atom] = graph.use(atom) | use
    graph.roles.update(zip(graph.invars, place.roles or (), strict=False))
    _infer(graph, graph.eqns)
    return graph


def ports(graph: Graph, call: JaxprEqn) -> tuple[list[Port], list[Port]]:
    """Returns the `Port`s of a call's operands and results, with flags over all iterations."""
    if call not in graph.subgraphs:  # a pass has replaced the call, so its bodies need analysing
        _infer(graph, [call], settled=graph)
    operands = [Port(atom, graph.role(atom), Use.NONE) for atom in call.invars]
    results = [Port(var, graph.role(var), graph.use(var)) for var in call.outvars]
    for n, inner, var in graph.nested_inputs(call):
        operands[n] = operands[n]._replace(use=operands[n].use | inner.use(var))
    for n, result in calls.carries(call):
        role, use = results[result].role, operands[n].use | results[result].use
        operands[n] = Port(call.invars[n], role, use, is_carried=True)
        results[result] = Port(call.outvars[result], role, use, is_carried=True)
    return operands, results


def place_inside(graph: Graph, call: JaxprEqn, body: Body) -> Place:
    """The context in which one of a call's jaxprs is to be rewritten."""
    operands, results = ports(graph, call)
    given = _roles_in_body(call, [port.role for port in operands])
    wanted = tuple(port.use for port in results)
    return graph.nested_place(call)._replace(
        roles=tuple(given[n] for n in body.operands or ()) or None,
        uses=wanted if body.gives_results else union(wanted, Use.OUTPUT),
    )


def forward_links(graph: Graph, call: JaxprEqn) -> Iterator[tuple[Node, Node]]:
    """Pairs each carry of a call, and each output of its jaxprs, with the variable it becomes."""
    yield from _between_iterations(graph, call)
    for inner in (inner for body, inner in graph.nested(call) if body.gives_results):
        for atom, var in zip(inner.outvars, call.outvars, strict=True):
            yield (inner, atom), (graph, var)
    for n, result in calls.carries(call):  # the loop may not run at all
        yield (graph, call.invars[n]), (graph, call.outvars[result])


def _between_iterations(graph: Graph, call: JaxprEqn) -> Iterator[tuple[Node, Node]]:
    """Pairs each carried output of a loop's body with the inputs that read it next."""
    carries = dict(calls.carries(call))
    for n, inner, var in graph.nested_inputs(call):
        if n in carries:
            last = next(each for body, each in graph.nested(call) if body.gives_results)
            yield (last, last.outvars[carries[n]]), (inner, var)


def _infer(graph: Graph, eqns: Sequence[JaxprEqn], settled: Graph | None = None) -> None:
    """Infers uses and then roles. A matmul's dtype, and so its result's role, depends on uses."""
    for flow in (_UseFlow(settled), _RoleFlow(settled)):
        flow.add(graph, eqns)
        flow.solve()


class _Flow(Generic[Flags]):
    """A worklist solver. Add steps in the order in which flags spread, and then call `solve`.

    Flags only grow, and a step runs again only when a flag that it reads has grown. So it runs a
    bounded number of times, however the loops around it nest or shift their carries.
    """

    read: Callable[[Graph, Atom], Flags]  # returns the flags that a value has so far
    table: Callable[[Graph], dict[Atom, Flags]]  # returns the dict in which a graph keeps its flags

    def __init__(self, settled: Graph | None) -> None:
        self._settled = settled  # a graph whose flags are final, and must not be changed
        self._steps: list[Callable[[], Iterable[tuple[Node, Flags]]]] = []
        self._watchers: dict[Node, list[int]] = collections.defaultdict(list)

    def step(self, reads: Iterable[Node], run: Callable[..., Any], *args: object) -> None:
        """Adds a step that reads the flags of `reads`, and runs again whenever they grow.

        `run(*args)` returns pairs of a value and the flags that the value gains.
        """
        for node in reads:
            if not isinstance(node[1], Literal):
                self._watchers[node].append(len(self._steps))
        self._steps.append(functools.partial(run, *args))

    def link(self, source: Node, target: Node) -> None:
        self.step([source], lambda: [(target, self.read(*source))])

    def seed(self, target: Node, flags: Flags) -> None:
        self.step([], lambda: [(target, flags)])

    def solve(self) -> None:
        # The earliest step goes first, so a loop settles before anything after it runs.
        todo = list(range(len(self._steps)))
        waiting = set(todo)
        while todo:
            waiting.remove(index := heapq.heappop(todo))
            for node, flags in self._steps[index]():
                for watcher in self._watchers.get(node, ()) if self._grow(*node, flags) else ():
                    if watcher not in waiting:
                        waiting.add(watcher)
                        heapq.heappush(todo, watcher)

    def _grow(self, graph: Graph, atom: Atom, flags: Flags) -> bool:
        if graph is self._settled or isinstance(atom, Literal):
            return False
        table = self.table(graph)
        old = table.get(atom)
        table[atom] = new = flags if old is None else old | flags
        return new is not old


class _UseFlow(_Flow[Use]):
    """Spreads uses from the outputs backwards."""

    read, table = staticmethod(Graph.use), operator.attrgetter("uses")

    def add(self, graph: Graph, eqns: Sequence[JaxprEqn]) -> None:
        for eqn in reversed(eqns):
            if kinds.is_a(eqn, Kind.CALL):
                self._add_call(graph, eqn)
            else:
                self.step([(graph, var) for var in eqn.outvars], _use_step, graph, eqn)

    def _add_call(self, graph: Graph, eqn: JaxprEqn) -> None:
        nested = graph.nested(eqn)
        for body, inner in nested:
            for n, atom in enumerate(inner.outvars):
                for var in [eqn.outvars[n]] if body.gives_results else eqn.outvars:
                    self.link((graph, var), (inner, atom))
                if not body.gives_results:
                    self.seed((inner, atom), Use.OUTPUT)
            self.add(inner, inner.eqns)
        for output, carry in _between_iterations(graph, eqn):
            self.step([carry], _carried, eqn, *carry, output)
        for body, inner in nested:
            for place, var in enumerate(inner.invars):
                atoms = eqn.invars if body.operands is None else [eqn.invars[body.operands[place]]]
                for atom in atoms:
                    self.link((inner, var), (graph, atom))
        for n, result in calls.carries(eqn):
            self.link((graph, eqn.outvars[result]), (graph, eqn.invars[n]))
        # A custom rule may read any operand in fp32, and is traced only later. An operand that no
        # body receives, such as a branch index, is read by the call itself.
        passed = {n for body, _ in nested for n in body.operands or ()}
        for n, atom in enumerate(eqn.invars):
            if n not in passed or calls.has_own_rule(eqn):
                self.seed((graph, atom), Use.AS_FLOAT32)


def _use_step(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Use]]:
    """The uses that the operands of an equation gain from the uses of its results."""
    result = union(map(graph.use, eqn.outvars), Use.NONE)
    if not (result or eqn.effects):
        return []
    use = _with_stores(graph, eqn, _operand_use(graph, eqn, result), result)
    use &= ~(Use.LAYER | Use.SOFTMAX)
    return [((graph, x), use | _later_use(graph, eqn, n, result)) for n, x in enumerate(eqn.invars)]


def _later_use(graph: Graph, eqn: JaxprEqn, index: int, result: Use) -> Use:
    """The `LAYER` and `SOFTMAX` uses that the operand at `index` gains from an equation."""
    if kinds.is_a(eqn, Kind.MATMUL):
        return result & Use.LAYER if equations.only_sums(eqn, index) else Use.LAYER
    if not kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT):
        return result & Use.LAYER
    begins = Use.LOGITS in _own_use(graph, eqn)
    return result & (Use.LAYER | Use.SOFTMAX) | (Use.SOFTMAX if begins else Use.NONE)


def _carried(loop: JaxprEqn, body: Graph, var: Atom, output: Node) -> list[tuple[Node, Use]]:
    """Passes the use of a loop's carry to the body's output that feeds the next iteration."""
    # A carry that ends up in half state or a half output is exempt: the model stores it in half.
    if not (use := body.use(var)) & Use.STORED:
        is_long = equations.count([loop.params.get("length", 1)]) >= _LONG_LOOP
        use |= Use.RUNNING_SUM | Use.AS_FLOAT32 if Use.CARRY in use else Use.NONE
        use |= Use.RUNNING_SUM if is_long else Use.NONE
    return [(output, use | Use.CARRY)]


def _is_a_store(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation is a cast that puts state or an output into its stored dtype.

    That includes the cast after `half_array.at[i].set(fp32_value)`, for which JAX upcasts the whole
    array.
    """
    is_scatter = graph.made_by(eqn.invars[0], "scatter") is not None
    return (is_scatter and graph.readers(eqn.invars[0]) == [eqn]) or regions.is_a_store(eqn)


def _with_stores(graph: Graph, eqn: JaxprEqn, use: Use, result: Use) -> Use:
    """Adjusts an operand's use if the equation casts it to half, or moves it into half state."""
    is_cast, unread = equations.is_conversion(eqn), use & ~Use.AS_ANY
    if is_cast and (half := equations.dtype(eqn.outvars[0])) in READ_AS:
        stores = STORED_IN[half] if _is_a_store(graph, eqn) else result & Use.STORED
        return unread | READ_AS[half] | stores
    # Rounding commutes with casts and moves, so the operand is read just as the result is.
    if result & Use.STORED and (is_cast or kinds.moves(eqn)):
        return unread | result & (Use.AS_ANY | Use.STORED)
    return use


def _operand_use(graph: Graph, eqn: JaxprEqn, result: Use) -> Use:
    """The use that an equation makes of its operands, given the use of its results."""
    kind, region = kinds.kind_of(eqn), graph.region(eqn)
    if Kind.LAYOUT in kind:
        return result
    own = Use.BY_FLOAT32_REGION if region.wants_float32 else Use.NONE
    if Kind.MATMUL in kind:
        # `rounding.decide` may still keep a short contraction in fp32 once the roles are known, so
        # its operands count as read in fp32.
        is_short = equations.contraction_length(eqn) <= rounding.FEW_TERMS
        if rounding.obstacle(eqn, region, result) is None:
            is_exact = is_short or region.scales_operands
            reading = Use.AS_FLOAT32 if is_exact else READ_AS[region.compute]
            return Use.MATMUL | Use.READ_UNSCALED | reading
        return Use.MATMUL | result & Use.PHASE | Use.OUTPUT | own
    if not kind or kinds.is_a(eqn, Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE):
        return result & _THROUGH_SUMS | Use.OUTPUT | own
    if Kind.DECISION in kind:
        return result & Use.MATMUL | Use.DECISION | Use.AS_FLOAT32 | Use.READ_UNSCALED | own
    if Kind.REDUCTION in kind:
        # A sum averages out the rounding errors of its terms. So only the uses in `_THROUGH_SUMS`
        # pass from a reduction's result to its operand.
        return result & _THROUGH_SUMS | Use.AS_FLOAT32 | Use.READ_UNSCALED | own
    passed = result & _inherited_uses(graph, eqn) | _scaling_use(graph, eqn, result)
    return passed | _own_use(graph, eqn) | Use.AS_FLOAT32 | own


def _inherited_uses(graph: Graph, eqn: JaxprEqn) -> Use:
    """Which uses of an elementwise equation's result count for its operands too."""
    kind, passed = kinds.kind_of(eqn), Use.MATMUL | Use.DECISION | Use.RUNNING_SUM
    if Kind.BOUNDED in kind or equations.dtype(eqn.outvars[0]) == jnp.bool_:
        return passed
    if Kind.COSTLY in kind:
        return passed | Use.PHASE
    if eqn.primitive.name == "relu":
        passed |= Use.CARRY
    if Kind.PRODUCT not in kind:
        return passed | Use.PHASE | Use.INDEX | Use.LOGITS
    # `INDEX` and `LOGITS` pass through a product only if a factor is a scalar, an input or a
    # constant. A computed array factor belongs to a norm, a gate or a quantiser, and the values
    # before those are ordinary activations.
    is_fixed = any(_is_fixed(graph, x) or equations.size(graph.source(x)) == 1 for x in eqn.invars)
    return passed | Use.PHASE | (Use.INDEX | Use.LOGITS if is_fixed else Use.NONE)


def _scaling_use(graph: Graph, eqn: JaxprEqn, result: Use) -> Use:
    """Returns `SCALED_LATER` or `READ_UNSCALED` for the operands of an elementwise equation.

    These flags show whether a matmul's result is multiplied by a scale, such as attention's
    1/sqrt(d), before anything else reads it. A mask, a sum or a constant factor near 1 passes on
    the flags of its own result. Adding a vector, such as a layer's bias, counts as an unscaled
    read.
    """
    onward = result & (Use.SCALED_LATER | Use.READ_UNSCALED)
    if not kinds.is_a(eqn, Kind.PRODUCT | Kind.SUM):
        return onward if eqn.primitive.name == "select_n" else Use.READ_UNSCALED
    other = eqn.invars[-1]
    is_single = equations.size(source := graph.source(other)) == 1
    if kinds.is_a(eqn, Kind.SUM):
        return Use.READ_UNSCALED if equations.is_vector(source) and not is_single else onward
    if graph.is_near_one(other):
        return onward
    scales_rows = is_single or equations.shape(other)[-1:] == (1,)
    return Use.SCALED_LATER if scales_rows else Use.READ_UNSCALED


def _own_use(graph: Graph, eqn: JaxprEqn) -> Use:
    """The use that an elementwise equation itself makes: angle, index, decision or logits."""
    name, dtype = eqn.primitive.name, equations.dtype(eqn.outvars[0])
    # A complex number may be on its way to exp(1j * x).
    if kinds.is_a(eqn, Kind.PERIODIC) or jnp.issubdtype(dtype, jnp.complexfloating):
        return Use.PHASE
    if name == "convert_element_type" and jnp.issubdtype(dtype, jnp.integer):
        return Use.INDEX
    if name == "eq" and graph.made_by(graph.source(eqn.invars[1]), "reduce_max", "reduce_min"):
        return Use.DECISION
    if name == "exp" and graph.made_by(graph.source(eqn.invars[0]), "sub"):
        return Use.LOGITS
    return Use.NONE


def _is_fixed(graph: Graph, atom: Atom) -> bool:
    """Whether a value is an input, a constant or a layout op's result, rather than arithmetic."""
    made = graph.producer(graph.source(atom))
    return made is None or kinds.is_a(made, Kind.LAYOUT) or graph.constant(atom) is not None


class _RoleFlow(_Flow[Role]):
    """Spreads roles from the inputs forwards, and decides each matmul's treatment on the way."""

    read, table = staticmethod(Graph.role), operator.attrgetter("roles")

    def add(self, graph: Graph, eqns: Sequence[JaxprEqn]) -> None:
        for eqn in eqns:
            if kinds.is_a(eqn, Kind.CALL):
                self._add_call(graph, eqn)
            else:
                self.step([(graph, atom) for atom in eqn.invars], _role_step, graph, eqn)

    def _add_call(self, graph: Graph, eqn: JaxprEqn) -> None:
        nested, operands = graph.nested(eqn), [(graph, atom) for atom in eqn.invars]
        for body, inner in nested:
            self.step(operands, _entering, graph, eqn, body, inner)
            self.add(inner, inner.eqns)
        for source, target in forward_links(graph, eqn):
            self.link(source, target)
        if not any(body.gives_results for body, _ in nested):
            self.step(operands, _unknown, graph, eqn)


def _role_step(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    """The role of an equation's results, from the roles of its operands."""
    operands = [graph.role(atom) for atom in eqn.invars]
    role = union(operands, Role.NONE) & _INHERITED
    if kinds.is_a(eqn, Kind.MATMUL):
        graph.treatments[eqn.outvars[0]] = rounding.decide(graph, eqn, operands)
        role |= Role.LAYERS | _matmul_role(graph, eqn)
        role |= Role.COMBINED if role.is_parameter else Role.NONE
    else:
        role |= _content_role(graph, eqn, operands) & _CONTENTS | _state_role(graph, eqn, operands)
        role |= _combined_role(eqn, operands)
    return [((graph, var), role) for var in eqn.outvars]


def _roles_in_body(call: JaxprEqn, roles: list[Role]) -> list[Role]:
    """The roles that the operands of a call have inside its body."""
    # JAX hoists an inner scan whole if it reads only constants of an outer scan. Nothing in its
    # body then counts as `PER_ITERATION`.
    if call.primitive.name != "scan" or not any(Role.PER_ITERATION in role for role in roles):
        return roles
    consts, carried = jax_internals.scan_operand_counts(call)
    # The scan's constants are not `PER_ITERATION`, and its carries are. A scanned input that comes
    # from parameters or data keeps its role, since the slices of an outer scan's constant are
    # constant in that scan too.
    return [role & ~Role.PER_ITERATION for role in roles[:consts]] + [
        role if n >= carried and role.ancestry else role | Role.PER_ITERATION
        for n, role in enumerate(roles[consts:])
    ]


def _entering(graph: Graph, eqn: JaxprEqn, body: Body, inner: Graph) -> list[tuple[Node, Role]]:
    """Passes the roles of a call's operands to the inputs of one of its jaxprs."""
    roles = _roles_in_body(eqn, list(map(graph.role, eqn.invars)))
    return [((inner, x), roles[n]) for n, x in zip(body.operands or (), inner.invars, strict=False)]


def _unknown(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    """Gives a call's results the role of inputs, if no jaxpr shows how they are computed."""
    role = union(map(graph.role, eqn.invars), Role.INPUT) & _INHERITED
    return [((graph, var), role) for var in eqn.outvars]


def _matmul_role(graph: Graph, eqn: JaxprEqn) -> Role:
    """The role of a matmul's result: `ROUNDED` to half, `WIDE` in an fp32 region, or `NONE`."""
    if (treatment := graph.treatments[eqn.outvars[0]]).half is None:
        return Role.WIDE if graph.region(eqn).wants_float32 else Role.NONE
    return Role.NONE if treatment.has_float32_result else Role.ROUNDED


def _combined_role(eqn: JaxprEqn, roles: list[Role]) -> Role:
    """Returns `COMBINED` if an equation does arithmetic on several arrays, or an operand has it."""
    if not any(map(equations.is_inexact, eqn.outvars)):
        return Role.NONE
    pairs = zip(eqn.invars, roles, strict=True)
    arrays = {id(atom) for atom, role in pairs if role.ancestry and equations.is_inexact(atom)}
    if len(arrays) > 1 and not kinds.is_a(eqn, Kind.LAYOUT):
        return Role.COMBINED
    return union(roles, Role.NONE) & Role.COMBINED


def _state_role(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    """The `HELD_IN` role of an equation's results, if they are half state, upcast or moved."""
    if equations.is_upcast(eqn):
        half = equations.dtype(eqn.invars[0])
        is_state = STORED_IN[half] in graph.use(eqn.outvars[0])
        return HELD_IN[half] if is_state else Role.NONE
    is_moved = kinds.moves(eqn) or equations.is_conversion(eqn)
    if not (is_moved and any(map(equations.is_float32, eqn.outvars))):
        return Role.NONE
    return union(roles, Role.NONE) & Role.FROM_STATE


def _content_role(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    """The roles that say what the elements of an equation's results hold."""
    kind, region = kinds.kind_of(eqn), graph.region(eqn)
    # Indices and predicates only choose among values, so their roles are left out.
    floats = list(itertools.compress(roles, map(equations.is_inexact, eqn.invars)))
    held = union(floats, Role.NONE)
    if eqn.primitive.name == "gather" and not held & _FROM_LAYER:
        # Only rows of a parameter count as embeddings, which may be rounded. A gather from any
        # other array may return data that needs fp32, such as angles or coordinates.
        is_table = held.is_parameter and region.is_half
        return held | Role.LAYERS | (Role.EMBEDDED if is_table else held)
    if Kind.LAYOUT in kind:
        joins_input = held & _FROM_LAYER and any(
            Role.DATA in r and not r & _FROM_LAYER for r in floats
        )
        return held | Role.MAY_OVERFLOW if joins_input else held
    if Kind.REDUCTION in kind:
        return Role.STATISTIC
    if region.wants_float32:
        return Role.WIDE
    if not held & _FROM_LAYER:
        return held
    is_norm = Kind.PRODUCT in kind and any(
        Role.STATISTIC in r and not r & _FROM_LAYER for r in roles
    )
    if is_norm or region.origin is regions.Origin.BATCHNORM:
        held &= ~_NORMALISED_AWAY
    return held & ~Role.STATISTIC
