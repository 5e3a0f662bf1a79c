"""Naming an equation as its author would: by its module, and by a line of their own code.

Tracing the user's call: as it really runs, or with its policies only marked.
"""

import contextlib
import copy
import dataclasses
import functools
import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from mpjax._src.call import tracing
from mpjax._src.call.arguments import data_in
from mpjax._src.call.callables import Callee
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.fp16 import loss_scale
from mpjax._src.fp16.scaling import Scaler, scaler
from mpjax._src.frameworks import interface
from mpjax._src.ir import calls, equations, kinds, regions
from mpjax._src.ir.graph import Place
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region
from mpjax._src.rewrite.editor import Context, Pass, Rewriter, Rewritten
from mpjax._src.rules import Rules
from mpjax._src.util.dtypes import FLOAT32, PyTree, is_array, is_float, widen
from mpjax._src.util.objects import Search
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves

_MPJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Location(NamedTuple):
    name: str  # of its row in the report: the module's path, or else the line
    line: str  # the innermost that is not in an installed package


def locate(eqn: JaxprEqn, region: Region) -> Location:
    line = library = None
    frameworks = interface.folders()
    for file, number in jax_internals.source_lines(eqn):
        if not (_is_installed(file) or file.startswith(frameworks)):
            line = _shortened(file, number)
            break
        if library is None and not file.startswith(frameworks):
            library = _shortened(file, number)
    if line is None or library is None:
        line = line or library or _caller()
        return Location(region.path or line, line)
    # One call of the user's may lead to every layer of a library's model.
    return Location(region.path or f"{line} > {library}", line)


def _caller() -> str:
    """The line that called `audit`. A model of stock layers alone has none of the user's."""
    places = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))
    return next((_shortened(*at) for at in places if not _is_installed(at[0])), "<unknown>:0")


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((_MPJAX, _STANDARD_LIBRARY, "<frozen"))


def _shortened(file: str, number: int) -> str:
    return f"{os.sep.join(file.split(os.sep)[-2:])}:{number}"


_UNREADABLE = jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, AttributeError


class Run(NamedTuple):
    """A jaxpr to evaluate, which nothing will differentiate by its own rules again."""

    jaxpr: AnyJaxpr
    args: Sequence[jax.Array]
    results: Sequence[int]  # the outputs that count


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: AnyJaxpr  # it takes no arguments: all arrays are constants
    results: Sequence[int]  # the outputs that the function returns. The others are state
    paths: Sequence[str]  # of each within what it returns, such as `[1]['logits']`
    has_loss: bool  # the first result
    weights: Sequence[jax.Array]  # the constants with respect to which gradients are taken
    context: Context  # for derivative rules, which JAX traces only when it needs them

    def rewritten(self, passes: Sequence[Pass]) -> Rewritten:
        return Rewriter(passes, self.context)(self.jaxpr, Place())

    def with_passes(self, passes: Sequence[Pass]) -> "Program":
        return dataclasses.replace(self, jaxpr=self.rewritten(passes).jaxpr)

    def forward(self) -> Run:
        return Run(self.jaxpr, (), self.results)

    def backward(self) -> Run:
        """The weights' gradients, as `mpjax.grad` takes them. Its argument is the loss scale."""

        def gradients(scale: jax.Array, weights: Sequence[jax.Array]) -> list[jax.Array]:
            def loss(weights: Sequence[jax.Array]) -> tuple[jax.Array, bool]:
                new = dict(zip(map(id, self.weights), weights, strict=True))
                consts = [new.get(id(old), old) for old in jax_internals.consts_of(self.jaxpr)]
                value = widen(self._results_on(consts)[0])
                return value, loss_scale.may_scale_loss(even_without_float16=True)

            value, pullback, is_linear = jax.vjp(loss, weights, has_aux=True)
            factor = (scale if is_linear else 1) * jnp.ones_like(value)
            with scaler(Scaler.LOSS if is_linear else Scaler.MATMULS):
                return [widen(gradient) / factor for gradient in pullback(factor)[0]]

        with self.context():
            jaxpr = jax.make_jaxpr(lambda scale: gradients(scale, self.weights))(FLOAT32.type(1))
        return Run(jaxpr, [FLOAT32.type(1)], range(len(self.weights)))

    def saved_bytes(self) -> int:
        """What the forward pass keeps for the backward pass, beyond the arrays that it is given."""
        body, weights = jax_internals.body_of(self.jaxpr), set(map(id, self.weights))
        varied = [n for n, x in enumerate(jax_internals.consts_of(self.jaxpr)) if id(x) in weights]
        sizes = {}

        def measure(*consts: jax.Array) -> list[jax.Array]:
            def floats(new: dict[int, PyTree]) -> list[jax.Array]:
                results = self._results_on([new.get(n, old) for n, old in enumerate(consts)])
                return list(filter(is_float, results))

            _, pullback = jax.vjp(floats, {n: consts[n] for n in varied})
            saved = filter(is_array, jax.tree.leaves(pullback))
            sizes.update({id(x): x.size * x.dtype.itemsize for x in saved})
            for const in consts:
                sizes.pop(id(const), None)
            return []

        with self.context():
            jax_internals.trace_on_types(measure, [var.aval for var in body.constvars])
        return sum(sizes.values())

    def _results_on(self, consts: Sequence[jax.Array]) -> list[jax.Array]:
        outputs = jax_internals.evaluate(self.jaxpr, consts=consts)
        return [outputs[n] for n in self.results]


class Subject:
    """A function and its arguments, to be traced as often as needed. Nothing is changed."""

    def __init__(self, fn: Function, args: Args, kwargs: Kwargs) -> None:
        inputs = _distinct((Callee.of(fn), args, kwargs))
        for adapter in interface.adapters():
            inputs = interface.map_arrays(adapter.with_paths, inputs)
        if _leaves(inputs, _is_shape):
            # A jitted step knows no argument's values, and could not tell a mask's form from them.
            shapes = inputs[0], *_mapped(_as_shape, inputs[1:])
            with contextlib.suppress(*_UNREADABLE):  # unless the function reads them itself
                self._take(shapes)
                return
        self._take(inputs)

    def _take(self, inputs: tuple[PyTree, ...]) -> None:
        self._abstract = _leaves(inputs, _is_shape)
        # A NumPy array would become a new constant at each use, and have no one gradient.
        self._inputs = _mapped(lambda x: jnp.asarray(x) if is_float(x) else x, inputs)
        self._weights = _weights_among(self._inputs)
        try:
            self.marked = self._trace(_marking)
        except _UNREADABLE:
            if self.is_abstract:
                raise
            self._inputs, self._weights = inputs, []  # the function reads their values itself
            self.marked = self._trace(_marking)
        self.marked = dataclasses.replace(
            self.marked, weights=_weights_of(self.marked, self._inputs)
        )

    @property
    def is_abstract(self) -> bool:
        return bool(self._abstract)

    @property
    def differentiated(self) -> str:
        """In words, the values whose gradients are measured."""
        (_, args, kwargs), ids = self._inputs, set(map(id, self.marked.weights))
        named = [*enumerate(args), *kwargs.items()]
        found = [repr(n) for n, x in named if not ids.isdisjoint(map(id, _leaves(x, _is_floating)))]
        return f"argument {' and '.join(found)}" if found else "what the function closes over"

    def arguments(self) -> Iterator[tuple[str, PyTree]]:
        """Each with a name, and then what the function is bound to."""
        callee, args, kwargs = self._inputs
        yield from ((f"argument {n!r}", x) for n, x in (*enumerate(args), *kwargs.items()))
        yield from (("", x) for x in (callee.fn, *callee.args, *callee.kwargs.values()))

    def converted(self, rules: Rules = ()) -> Program:
        """As it would run outside `audit`, perhaps with more rules than its models have."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "mpjax (found|runs)")  # the report says it all
            real = self._trace(lambda: _inspecting(rules))
        return dataclasses.replace(real, weights=self.marked.weights)

    def _trace(self, context: Context) -> Program:
        # As tracers they are operands of each jitted helper that closes over them.
        lifted = list({id(x): x for x in (*self._weights, *self._abstract)}.values())
        values: dict[int, PyTree] = {}
        traced: list[PyTree] = []

        def with_tracers(*tracers: jax.Array) -> None:
            by_id = dict(zip(map(id, lifted), tracers, strict=True))
            values.update(zip(map(id, tracers), lifted, strict=True))
            inputs = _mapped(lambda leaf: by_id.get(id(leaf), leaf), self._inputs)
            traced.extend([*tracing.inspected(_call, inputs, context), tracers])

        with jax.check_tracer_leaks(False):
            jax.make_jaxpr(with_tracers)(*lifted)
        trace, (results, paths, has_loss), _ = traced
        jaxpr, outputs = trace.jaxpr, trace.outputs
        consts = [values.get(id(const), const) for const in jax_internals.consts_of(jaxpr)]
        places = {id(output): n for n, output in enumerate(outputs)}
        closed = ClosedJaxpr(jax_internals.body_of(jaxpr), consts)
        returned = [places[id(x)] for x in results]
        return Program(closed, returned, paths, has_loss, self._weights, context)


@contextlib.contextmanager
def _inspecting(rules: Rules = ()) -> Iterator[None]:
    adapters = interface.adapters()
    with regions.inspecting(rules), interface.entering(a.marking_paths() for a in adapters):
        yield


@contextlib.contextmanager
def _marking() -> Iterator[None]:
    with regions.deferring(), _inspecting():
        yield


def _call(callee: Callee, args: Args, kwargs: Kwargs) -> tuple[list[jax.Array], list[str], bool]:
    """The arrays returned, each an output of its own; their paths; and whether one is a loss."""
    result = callee.joined()(*args, **kwargs)
    numbers: list[PyTree] = []
    paths: list[str] = []
    for keys, leaf in jax.tree.leaves_with_path(result, interface.is_lent):
        arrays: list[PyTree] = [*Search([leaf], is_array, data_in).targets.values()]
        numbers += [x for x in arrays if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]
        paths += [jax.tree_util.keystr(keys)] * (len(numbers) - len(paths))
    first = result[0] if isinstance(result, tuple | list) and result else result
    return list(map(jnp.copy, numbers)), paths, is_float(first) and first.shape == ()


def _distinct(tree: PyTree) -> PyTree:
    """Weights are known by identity, but `jax.grad` gives one that stands twice two gradients."""
    seen: dict[int, PyTree] = {}

    def own(leaf: PyTree) -> PyTree:
        if is_float(leaf) and id(leaf) in seen:
            return copy.copy(leaf)
        return seen.setdefault(id(leaf), leaf)

    return map_leaves(own, tree, interface.is_lent)


def _mapped(fn: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """A leaf that stands twice is mapped once."""
    done: dict[int, PyTree] = {}

    def once(leaf: object) -> object:
        return (done.get(id(leaf)) or done.setdefault(id(leaf), (fn(leaf), leaf)))[0]

    return interface.map_state(once, tree)


def _leaves(tree: PyTree, is_wanted: Callable[[PyTree], bool]) -> list[jax.Array]:
    found: list[PyTree] = []
    _mapped(lambda leaf: found.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return list(filter(is_wanted, found))


def _is_shape(leaf: PyTree) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _as_shape(leaf: PyTree) -> PyTree:
    return jax.eval_shape(lambda x: x, leaf) if is_array(leaf) and leaf.ndim else leaf


def _is_floating(leaf: PyTree) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating) if _is_shape(leaf) else is_float(leaf)


def _weights_among(inputs: PyTree) -> list[jax.Array]:
    """Those that would be differentiated: a framework's parameters, or the first argument's."""
    params = [each.value for each in interface.variables(inputs) if each.is_parameter]
    _, args, kwargs = inputs
    return next(filter(None, (_leaves(x, _is_floating) for x in (params, *args, kwargs))), [])


def _weights_of(program: Program, inputs: PyTree) -> list[PyTree]:
    """A model that the function closes over, or takes later, has its parameters marked."""
    body, consts = jax_internals.body_of(program.jaxpr), jax_internals.consts_of(program.jaxpr)
    marked = _marked_inputs(body)
    floats = {
        id(const): (const, var in marked)
        for var, const in zip(body.constvars, consts, strict=True)
        if isinstance(const, jax.Array | jax.ShapeDtypeStruct) and _is_floating(const)
    }
    given = [floats[id(weight)] for weight in program.weights if id(weight) in floats]
    parameters = [const for const, is_marked in floats.values() if is_marked]
    if parameters and not any(is_marked for _, is_marked in given):
        # With all else in the arguments that hold them, which `jax.grad` would take too.
        ids = set(map(id, parameters))
        trees = (_leaves(each, _is_floating) for each in (*inputs[1], *inputs[2].values()))
        ids.update([id(x) for tree in trees if not ids.isdisjoint(map(id, tree)) for x in tree])
        return [const for key, (const, _) in floats.items() if key in ids]
    return [const for const, _ in given or floats.values()]


def _marked_inputs(jaxpr: Jaxpr) -> set[Var]:
    """The variables that are parameters, or become such by casts and moves."""
    found: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        is_move = equations.is_conversion(eqn) or kinds.is_a(eqn, Kind.LAYOUT)
        if regions.marks_a_parameter(eqn) or (is_move and not found.isdisjoint(eqn.outvars)):
            found.update(equations.variables(eqn.invars))
        for body in calls.bodies(eqn):
            inner = jax_internals.body_of(body.jaxpr)
            marked = _marked_inputs(inner)
            pairs = zip(body.operands or (), inner.invars, strict=False)
            found.update(equations.variables(eqn.invars[n] for n, var in pairs if var in marked))
    return found
