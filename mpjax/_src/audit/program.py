"""Traces the user's call, and derives the jaxprs that `audit` runs from it.

`AuditedCall` holds the function and its arguments, and can trace them as they really run or with
their policies only marked. Each trace is a `Program`, which gives a forward and a backward `Run`.
"""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from mpjax._src import fp16
from mpjax._src.audit.sites import locate
from mpjax._src.call import tracing
from mpjax._src.call.arguments import data_in
from mpjax._src.call.callables import Callee
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir import calls, equations, kinds, regions
from mpjax._src.rewrite.editor import Context
from mpjax._src.rules import Rules
from mpjax._src.util.dtypes import FLOAT32, PyTree, is_array, is_float, upcast
from mpjax._src.util.objects import Search
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves, partial_at

# What a function raises if it needs the value of an array, and gets a tracer or a shape.
_NEEDS_VALUES = jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, AttributeError


class Run(NamedTuple):
    """A jaxpr with its arguments, ready for an interpreter, which ignores its custom rules."""

    jaxpr: jax_internals.AnyJaxpr
    args: Sequence[jax.Array]
    results: Sequence[int]  # the outputs to compare


@dataclasses.dataclass(frozen=True)
class Program:
    """One trace of the audited call."""

    jaxpr: jax_internals.AnyJaxpr  # it takes no arguments: all arrays are constants
    results: Sequence[int]  # the outputs that the function returns. The others are state
    paths: Sequence[str]  # each result's path in the return value, such as `[1]['logits']`
    has_loss: bool  # whether the first result is a floating scalar
    weights: Sequence[jax.Array]  # the constants with respect to which gradients are taken
    context: Context  # for derivative rules, which JAX traces only when it needs them

    def forward(self) -> Run:
        return Run(self.jaxpr, (), self.results)

    def backward(self) -> Run:
        """Returns a run of the weights' gradients, computed as `mpjax.grad` computes them.

        The run's only argument is the loss scale.
        """

        def loss(weights: Sequence[jax.Array]) -> tuple[jax.Array, bool]:
            new = dict(zip(map(id, self.weights), weights, strict=True))
            consts = [new.get(id(old), old) for old in jax_internals.consts_of(self.jaxpr)]
            value = upcast(self._evaluate(consts)[0])
            return value, fp16.may_scale_loss(even_without_float16=True)

        def gradients(scale: jax.Array) -> list[jax.Array]:
            value, pullback, is_linear = jax.vjp(loss, self.weights, has_aux=True)
            factor = (scale if is_linear else 1) * jnp.ones_like(value)
            with fp16.scaler(fp16.Scaler.LOSS if is_linear else fp16.Scaler.MATMULS):
                return [upcast(gradient) / factor for gradient in pullback(factor)[0]]

        with self.context():
            jaxpr = jax.make_jaxpr(gradients)(FLOAT32.type(1))
        return Run(jaxpr, [FLOAT32.type(1)], range(len(self.weights)))

    def saved_bytes(self) -> int:
        """The size of the residuals for the backward pass, without the call's own inputs."""
        body, weights = jax_internals.body_of(self.jaxpr), set(map(id, self.weights))
        varied = [n for n, x in enumerate(jax_internals.consts_of(self.jaxpr)) if id(x) in weights]
        residuals: dict[int, jax.Array] = {}

        def measure(*consts: jax.Array) -> list[jax.Array]:
            floats = partial_at(lambda *x: [*filter(is_float, self._evaluate(x))], consts, varied)
            _, pullback = jax.vjp(floats, *(consts[n] for n in varied))
            given = set(map(id, consts))
            residuals.update((id(x), x) for x in jax.tree.leaves(pullback) if id(x) not in given)
            return []

        with self.context():
            jax_internals.trace_on_types(measure, [var.aval for var in body.constvars])
        return sum(x.size * x.dtype.itemsize for x in filter(is_array, residuals.values()))

    def _evaluate(self, consts: Sequence[jax.Array]) -> list[jax.Array]:
        outputs = jax_internals.evaluate(self.jaxpr, consts=consts)
        return [outputs[n] for n in self.results]


class AuditedCall:
    """A function and its arguments, which can be traced repeatedly without changing either.

    Attributes:
      marked: the trace in which policies are marked on the equations, and not applied.
      is_abstract: whether some arguments are `ShapeDtypeStruct`s, so that nothing can run.
    """

    def __init__(self, fn: Function, args: Args, kwargs: Kwargs) -> None:
        inputs = _without_aliases((Callee.split(fn), args, kwargs))
        for adapter in interface.adapters():
            inputs = interface.map_arrays(adapter.with_paths, inputs)
        self.is_abstract = bool(_leaves(inputs, _is_shape))
        if self.is_abstract:
            # Try tracing with shapes for all arguments, as a jitted step would: it sees no
            # argument's values, so it could not infer a mask's form from them.
            with contextlib.suppress(*_NEEDS_VALUES):
                self._set_inputs((inputs[0], *_map_once(_as_shape, inputs[1:])))
                return
        self._set_inputs(inputs)

    def converted(self, rules: Rules = ()) -> Program:
        """Traces the call as it runs outside `audit`, perhaps with additional rules."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "mpjax (found|runs)")  # the report covers these
            real = self._trace(lambda: _inspecting(rules))
        return dataclasses.replace(real, weights=self.marked.weights)

    def differentiated(self) -> str:
        """Says in words which arguments the gradients belong to."""
        ids = set(map(id, self.marked.weights))
        found = [name for name, x in self._arguments() if ids & set(map(id, _floats(x)))]
        return f"argument {' and '.join(found)}" if found else "what the function closes over"

    def weight_name(self, weight: jax.Array) -> str:
        """A weight's path in the arguments or in a closure, or else a description of it."""
        callee = self._inputs[0]
        holders = [(f"argument {name}", x) for name, x in self._arguments()]
        holders += [("", x) for x in (callee.fn, *callee.args, *callee.kwargs.values())]
        for label, holder in holders:
            for path in _paths_to(weight, holder):
                is_unnamed = not path or path[0].isdigit()  # an index is no name by itself
                return "/".join([label, *path] if label and is_unnamed else path)
        for function in (x for _, x in holders if inspect.isfunction(x)):
            # A closure may hold anything, and not all of it can be flattened.
            with contextlib.suppress(TypeError, ValueError):
                closure = inspect.getclosurevars(inspect.unwrap(function))
                for path in _paths_to(weight, {**closure.globals, **closure.nonlocals}):
                    return "/".join(path)
        return f"the array of shape {weight.shape}{_first_reader(weight, self.marked.jaxpr)}"

    def _arguments(self) -> list[tuple[str, PyTree]]:
        _, args, kwargs = self._inputs
        return [(repr(key), x) for key, x in (*enumerate(args), *kwargs.items())]

    def _set_inputs(self, inputs: tuple[PyTree, ...]) -> None:
        """Chooses the weights, and makes the marked trace."""
        # A NumPy array would become a new constant at each use, and have no single gradient.
        self._inputs = _map_once(lambda x: jnp.asarray(x) if is_float(x) else x, inputs)
        self._weights = _guess_weights(self._inputs)
        try:
            marked = self._trace(_only_marking)
        except _NEEDS_VALUES:
            if self.is_abstract:
                raise
            self._inputs, self._weights = inputs, []  # the function needs concrete values
            marked = self._trace(_only_marking)
        weights = _traced_weights(marked, [x for _, x in self._arguments()])
        self.marked = dataclasses.replace(marked, weights=weights)

    def _trace(self, context: Context) -> Program:
        # As tracers, the weights become operands of each jitted function that closes over them.
        lifted = {id(x): x for x in (*self._weights, *_leaves(self._inputs, _is_shape))}
        traced: list[PyTree] = []

        def with_tracers(*tracers: jax.Array) -> None:
            by_id = dict(zip(lifted, tracers, strict=True))
            inputs = _map_once(lambda leaf: by_id.get(id(leaf), leaf), self._inputs)
            traced.extend([*tracing.inspected(_call, inputs, context), tracers])

        with jax.check_tracer_leaks(False):
            jax.make_jaxpr(with_tracers)(*lifted.values())
        trace, (results, paths, has_loss), tracers = traced
        values = dict(zip(map(id, tracers), lifted.values(), strict=True))
        consts = [values.get(id(const), const) for const in jax_internals.consts_of(trace.jaxpr)]
        jaxpr = ClosedJaxpr(jax_internals.body_of(trace.jaxpr), consts)
        indices = {id(output): n for n, output in enumerate(trace.outputs)}
        returned = [indices[id(x)] for x in results]
        return Program(jaxpr, returned, paths, has_loss, self._weights, context)


@contextlib.contextmanager
def _inspecting(rules: Rules = ()) -> Iterator[None]:
    """Makes every module mark its path on its equations, with or without a policy."""
    adapters = interface.adapters()
    with regions.inspecting(rules), interface.entering(a.marking_paths() for a in adapters):
        yield


def _only_marking() -> contextlib.AbstractContextManager[None]:
    return interface.entering([regions.deferring(), _inspecting()])


def _call(callee: Callee, args: Args, kwargs: Kwargs) -> tuple[list[jax.Array], list[str], bool]:
    """Returns a copy of each array in the result, their paths, and whether the first is a loss."""
    result = callee.joined()(*args, **kwargs)
    numbers: list[PyTree] = []
    paths: list[str] = []
    for keys, leaf in jax.tree.leaves_with_path(result, interface.is_stateful):
        arrays: list[PyTree] = [*Search([leaf], is_array, data_in).targets.values()]
        numbers += [x for x in arrays if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]
        paths += [jax.tree_util.keystr(keys)] * (len(numbers) - len(paths))
    first = result[0] if isinstance(result, tuple | list) and result else result
    return list(map(jnp.copy, numbers)), paths, is_float(first) and first.shape == ()


def _guess_weights(inputs: PyTree) -> list[jax.Array]:
    """A framework's parameters, or else the floats of the first argument that has any."""
    params = [each.value for each in interface.variables(inputs) if each.is_parameter]
    _, args, kwargs = inputs
    return next(filter(None, map(_floats, (params, *args, kwargs))), [])


def _traced_weights(program: Program, arguments: Args) -> list[PyTree]:
    """Returns the weights to differentiate, correcting `_guess_weights` from the trace."""
    body, consts = jax_internals.body_of(program.jaxpr), jax_internals.consts_of(program.jaxpr)
    floats = {id(x): x for x in consts if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}
    floats = {key: x for key, x in floats.items() if _is_floating(x)}
    marked = _parameter_vars(body)
    parameters = {id(x) for var, x in zip(body.constvars, consts, strict=True) if var in marked}
    parameters &= floats.keys()
    if parameters and parameters.isdisjoint(map(id, program.weights)):
        # `jax.grad` would also differentiate the other floats in the arguments that hold them.
        trees = [set(map(id, _floats(each))) for each in arguments]
        wanted = parameters.union(*(tree for tree in trees if tree & parameters))
        return [x for key, x in floats.items() if key in wanted]
    return [x for x in program.weights if id(x) in floats] or list(floats.values())


def _parameter_vars(jaxpr: Jaxpr) -> set[Var]:
    """The variables that a module uses as parameters, perhaps after casts and reshapes."""
    found: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        is_move = equations.is_conversion(eqn) or kinds.is_a(eqn, kinds.Kind.LAYOUT)
        if regions.marks_a_parameter(eqn) or (is_move and not found.isdisjoint(eqn.outvars)):
            found.update(equations.variables(eqn.invars))
        for body in calls.bodies(eqn):
            inner = jax_internals.body_of(body.jaxpr)
            marked = _parameter_vars(inner)
            pairs = zip(body.operands or (), inner.invars, strict=False)
            found.update(equations.variables(eqn.invars[n] for n, var in pairs if var in marked))
    return found


def _paths_to(weight: jax.Array, tree: PyTree) -> Iterator[list[str]]:
    return ([*map(str, each.path)] for each in interface.variables(tree) if each.value is weight)


def _first_reader(weight: jax.Array, jaxpr: jax_internals.AnyJaxpr) -> str:
    """Returns a clause for a message that names the first module or line to read a weight."""
    body, consts = jax_internals.body_of(jaxpr), jax_internals.consts_of(jaxpr)
    own = {id(var) for var, const in zip(body.constvars, consts, strict=True) if const is weight}
    eqn = next((eqn for eqn in body.eqns if own.intersection(map(id, eqn.invars))), None)
    return f" that {locate(eqn, regions.Region().at(eqn)).name} reads" if eqn else ""


def _without_aliases(tree: PyTree) -> PyTree:
    """Copies each array that occurs more than once, since weights are told apart by identity."""
    seen: dict[int, PyTree] = {}

    def own(leaf: PyTree) -> PyTree:
        if is_float(leaf) and id(leaf) in seen:
            return copy.copy(leaf)
        return seen.setdefault(id(leaf), leaf)

    return map_leaves(own, tree, interface.is_stateful)


def _leaves(tree: PyTree, is_wanted: Callable[[PyTree], bool]) -> list[PyTree]:
    """Returns the distinct leaves that pass a test, including those in stateful modules."""
    found: dict[int, PyTree] = {}
    interface.map_state(lambda leaf: found.setdefault(id(leaf), leaf), tree)
    return list(filter(is_wanted, found.values()))


def _map_once(fn: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """Maps over all leaves, also in stateful modules. A repeated leaf is mapped only once."""
    done: dict[int, PyTree] = {}  # each entry keeps its leaf alive, so that no id is reused

    def once(leaf: object) -> object:
        return (done.get(id(leaf)) or done.setdefault(id(leaf), (fn(leaf), leaf)))[0]

    return interface.map_state(once, tree)


def _floats(tree: PyTree) -> list[PyTree]:
    return _leaves(tree, _is_floating)


def _is_floating(leaf: PyTree) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating) if _is_shape(leaf) else is_float(leaf)


def _is_shape(leaf: PyTree) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _as_shape(leaf: PyTree) -> PyTree:
    return jax.eval_shape(lambda x: x, leaf) if is_array(leaf) and leaf.ndim else leaf


def checkpointed(jaxpr: jax_internals.AnyJaxpr) -> jax_internals.AnyJaxpr:
    """Cuts a jaxpr of n equations into about sqrt(n) checkpoints.

    Nothing fuses when a jaxpr runs op by op, so differentiating it would keep every intermediate.
    With checkpoints, only the values between them are kept, plus those of one checkpoint at a time.
    """
    body = jax_internals.body_of(jaxpr)
    readers = equations.readers(body.eqns, body.outvars)
    length, eqns = 2 * math.isqrt(len(body.eqns)), []
    for stays_out, group in itertools.groupby(_freeing_early(body.eqns, readers), _stays_out):
        while run := list(itertools.islice(group, 1 if stays_out else length)):
            eqns.append(equations.checkpoint(run, readers) if len(run) > 1 else run[0])
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns))


def _freeing_early(eqns: Sequence[JaxprEqn], readers: equations.Readers) -> list[JaxprEqn]:
    """Moves a value's only reader to just after its producer, if that frees memory.

    Otherwise all gradients would be alive at once, waiting for the steps that reduce them.
    """
    chains: dict[Var, list[JaxprEqn]] = {}
    ordered: list[list[JaxprEqn]] = []
    for eqn in eqns:
        made = [var for var in equations.variables(eqn.invars) if var in chains]
        is_only_reader = len(made) == 1 and readers[made[0]] == [eqn] and not eqn.effects
        if is_only_reader and sum(map(equations.size, eqn.outvars)) <= equations.size(made[0]):
            chain = chains[made[0]]
        else:
            ordered.append(chain := [])
        chain.append(eqn)
        chains.update(dict.fromkeys(eqn.outvars, chain))
    return [eqn for chain in ordered for eqn in chain]


def _stays_out(eqn: JaxprEqn) -> bool:
    """Whether an equation cannot go into a checkpoint, or is one already."""
    return bool(eqn.effects) or kinds.is_a(eqn, kinds.Kind.REMAT) or jax_internals.is_hijax(eqn)
