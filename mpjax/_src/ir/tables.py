"""Finding the fixed tables that a half param dtype has rounded, such as rotary frequencies.

Equinox does not tell such a table from a weight, and `with_policy` has no inputs with which to
trace the model. So it rounds both, and the table is recognised only when the model is called:

- The model reads it only through `stop_gradient`, and not as the kernel or bias of a half layer.
- Or it reaches a sine or cosine before any layer does, so a large position magnifies its error.

A table that does neither looks like a weight, and is rounded with no warning. So is one that only
the loss reads. A norm's scale or an embedding that is frozen with `stop_gradient` looks like a
table. Inside `mpjax.grad`, a `jit`, checkpoint or scan that takes the whole model as an argument
hides its stored dtypes, so that call does not warn.
"""

import collections
from collections.abc import Callable, Container, Iterable

from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.ir import analysis, calls, equations, kinds, normal_form, rounding
from mpjax._src.ir.analysis import Node
from mpjax._src.ir.graph import Graph, Place, Role
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region
from mpjax._src.util.dtypes import HALF

_ROUNDED = (
    "mpjax found what looks like a fixed table among the parameters, which the policy stores in "
    "half precision: {}. Rounding a constant buffer, such as rotary frequencies or a noise "
    "schedule, can change the results a lot. Keep it in float32: give with_policy the rule "
    "'float32' for the submodule that holds it, or in Equinox put it back afterwards with "
    "eqx.tree_at(lambda m: m.table, model, original.table)."
)


def warnings_for(
    jaxpr: jax_internals.AnyJaxpr,
    upcast_by_grad: Container[int] = (),
    locate: Callable[[JaxprEqn], str] = equations.source_line,
) -> list[str]:
    """Returns a warning if a trace, whose policies are only marked, reads a rounded table.

    `upcast_by_grad` has the ids of the constants that are stored in half, and arrive in fp32.
    """
    regions = calls.all_regions(Region(), jax_internals.body_of(jaxpr).eqns)
    if not any(region.policy.param_dtype in HALF for region in regions):
        return []
    top = analysis.analyze(normal_form.normalize(jaxpr, Region()), Place())
    flow = _Flow(top)
    halves: list[Node] = [(top, var) for var, x in top.consts.items() if id(x) in upcast_by_grad]
    halves += flow.results(_is_an_upcast_input)
    found = dict.fromkeys(
        f"an array of shape {equations.shape(half[1])} {use}"
        for half in halves
        if (use := flow.use_as_a_table(half, locate))
    )
    return [_ROUNDED.format("; ".join(found))] if found else []


class _Flow:
    """Follows floating values forwards, into and out of calls and around loops."""

    def __init__(self, top: Graph) -> None:
        self._top, self._graphs = top, [top]
        self._crossings: dict[Node, list[Node]] = collections.defaultdict(list)
        for graph in self._graphs:  # the list grows
            for eqn in (eqn for eqn in graph.eqns if kinds.is_a(eqn, Kind.CALL)):
                self._graphs += [inner for _, inner in graph.nested(eqn)]
                links = [((graph, eqn.invars[n]), (g, x)) for n, g, x in graph.nested_inputs(eqn)]
                for source, target in (*links, *analysis.forward_links(graph, eqn)):
                    if isinstance(source[1], Var):
                        self._crossings[source].append(target)
        self._from_layers, _ = self._follow(self.results(_is_a_layer), lambda *_: True)

    def results(self, is_wanted: Callable[[Graph, JaxprEqn], bool]) -> list[Node]:
        return [(g, eqn.outvars[0]) for g in self._graphs for eqn in g.eqns if is_wanted(g, eqn)]

    def use_as_a_table(self, half: Node, locate: Callable[[JaxprEqn], str]) -> str | None:
        """Says how and where an upcast parameter is read as a fixed table, if it is."""
        reached, ends = self._follow([half], self._is_before_layers)
        if not any(atom in graph.parameters for graph, atom in reached):
            return None
        for graph, eqn in ends:
            if eqn and _is_periodic(eqn) and (graph, eqn.invars[0]) not in self._from_layers:
                return f"reaches a sine or cosine at {locate(eqn)}"
        _, ends = self._follow([half], lambda g, e: self._is_before_layers(g, e) and not _stops(e))
        stops = [(graph, eqn) for graph, eqn in ends if eqn and _stops(eqn)]
        # A weight that is trained may have a `stop_gradient` too, as in a softmax or a quantiser.
        for graph, stop in stops if len(stops) == len(ends) else ():
            _, ends = self._follow([(graph, stop.outvars[0])], _prepares_a_kernel)
            if not all(eqn and _is_part_of_a_half_layer(g, eqn) for g, eqn in ends):
                return f"is read through stop_gradient at {locate(stop)}"
        return None

    def _is_before_layers(self, graph: Graph, eqn: JaxprEqn) -> bool:
        is_mixed = any((graph, var) in self._from_layers for var in eqn.outvars)
        return not (is_mixed or _is_periodic(eqn))

    def _follow(
        self, starts: Iterable[Node], goes_on: Callable[[Graph, JaxprEqn], bool]
    ) -> tuple[set[Node], list[tuple[Graph, JaxprEqn | None]]]:
        """Returns the values reached, and the readers that end a path. `None` is the caller."""
        reached, todo, ends = set[Node](), list(starts), list[tuple[Graph, JaxprEqn | None]]()
        for node in todo:  # the list grows
            graph, atom = node
            if node in reached or not equations.is_inexact(atom):
                continue
            reached.add(node)
            todo += self._crossings.get(node, ())
            for eqn in graph.readers(atom):
                if kinds.is_a(eqn, Kind.CALL) or not (eqn or graph is self._top):
                    continue
                if eqn and goes_on(graph, eqn):
                    todo += [(graph, var) for var in eqn.outvars]
                else:
                    ends.append((graph, eqn))
        return reached, ends


def _is_an_upcast_input(graph: Graph, eqn: JaxprEqn) -> bool:
    return equations.is_upcast(eqn) and Role.LAYERS not in graph.role(eqn.outvars[0])


def _is_a_layer(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation is a matmul with parameters. Positions times frequencies are no layer."""
    is_matmul = kinds.is_a(eqn, Kind.MATMUL) and equations.contraction_length(eqn) > 1
    return is_matmul and Role.PARAMETERS in graph.role(eqn.outvars[0])


def _is_periodic(eqn: JaxprEqn) -> bool:
    """Whether an equation is a sine, a cosine or `exp(1j * x)`."""
    is_complex = eqn.primitive.name == "exp" and equations.dtype(eqn.invars[0]).kind == "c"
    return is_complex or kinds.is_a(eqn, Kind.PERIODIC)


def _stops(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "stop_gradient"


def _prepares_a_kernel(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation only moves a frozen array, or adds an update such as LoRA's to it."""
    if kinds.is_a(eqn, Kind.SUM):
        return graph.role(eqn.outvars[0]).ancestry == Role.PARAMETERS | Role.LAYERS
    return kinds.moves(eqn) or equations.is_conversion(eqn)


def _is_part_of_a_half_layer(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation is a half matmul, or adds a bias to one."""
    if eqn.primitive.name == "add" and equations.is_vector(graph.source(eqn.invars[1])):
        eqn = graph.producer(graph.source(eqn.invars[0])) or eqn
    treatment = graph.treatment(eqn)
    return bool(treatment and (treatment.half or treatment.reason == rounding.ALREADY_HALF))
