"""The adapter for Haiku, whose modules exist only inside a transformed function.

`with_policy` wraps that function's `init` and `apply`. While they run, Haiku's method interceptor
gives each module its policy, and its hooks cast the parameters and state that are made and read.

That has these limits:

- The interceptor does not see a method that is `@hk.transparent`, so a rule for one is an error at
  `init`. A rule for an `hk.name_scope` reaches only the modules inside.
- Copies of one lifted transform are told apart by the identity of their parameters. If the rules
  treat them differently, those must not go through `jit` or `jax.tree.map` on the way to `apply`.
- Flax modules under `hk.experimental.flax.lift` inherit only the compute dtype.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import haiku as hk
import jax
import jax.numpy as jnp
import jmp

from mpjax._src import batchnorm, rules
from mpjax._src.call import tracing, upcasting
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import haiku_internals, jax_internals
from mpjax._src.frameworks import common
from mpjax._src.frameworks.interface import Adapter, CallState
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.rules import Anchor, GivenPolicy, Path
from mpjax._src.util.context import TraceContext, setting
from mpjax._src.util.dtypes import PyTree, upcast
from mpjax._src.util.objects import Snapshot, shadowing
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves

_WITH_STATE = hk.TransformedWithState, hk.MultiTransformedWithState
_TRANSFORMED = hk.Transformed, hk.MultiTransformed, *_WITH_STATE
_WRAPPING = "mpjax_wrapping"  # the attribute of a wrapped `init` or `apply`


class HaikuAdapter(Adapter):
    name = "a transformed Haiku function"
    module_type = hk.Module

    def owns(self, model: object) -> bool:
        return isinstance(model, _TRANSFORMED) or super().owns(model)

    def with_policy(self, model: PyTree, given: GivenPolicy) -> object:
        if super().owns(model):
            raise TypeError(
                "with_policy takes what hk.transform returns, not a Haiku module. Wrap that, and "
                "name this module in a rule: with_policy(hk.transform(f), policy, "
                "rules={hk.Linear: 'float32'})."
            )
        earlier = filter(None, (getattr(fn, _WRAPPING, None) for fn in jax.tree.leaves(model)))
        wrapping = _Wrapping(given, frozenset(x for old in earlier for x in (old, *old.replaces)))
        names = ("params", "state") if isinstance(model, _WITH_STATE) else ("params",)
        is_part = not callable(model.apply)  # `multi_transform` has several
        run_apply = functools.partial(_run_apply, given, names, is_part)
        init = wrapping.wrap(functools.partial(_run_init, given), model.init)
        return type(model)(init, jax.tree.map(lambda fn: wrapping.wrap(run_apply, fn), model.apply))

    def given_policy(self, model: object) -> GivenPolicy | None:
        wrapping = getattr(getattr(model, "init", None), _WRAPPING, None)
        return wrapping and wrapping.given

    def marking_paths(self) -> AbstractContextManager[object]:
        return _intercepting()

    def call_state(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> CallState:
        is_needed = is_traced and haiku_internals.running_transform()
        return _TransformState() if is_needed else CallState()


ADAPTER = HaikuAdapter()


class _TransformState(CallState):
    """Tracks the parameters, state and names that an `autocast` call adds inside a transform."""

    def __init__(self) -> None:
        self._variables = haiku_internals.variables()
        self._before = Snapshot([self._variables, haiku_internals.names_taken()])
        self._first_keys = hk.maybe_get_rng_sequence_state()
        self._last_keys = [self._first_keys]  # a list, so that its tracers can be replaced

    def running(self) -> AbstractContextManager[object]:
        return haiku_internals.allowing_this_trace()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        self._last_keys[0] = hk.maybe_get_rng_sequence_state()
        return [self._variables, self._last_keys]

    def write_back(self) -> None:
        if self._last_keys[0] is not None:
            hk.replace_rng_sequence_state(self._last_keys[0])

    def roll_back(self) -> None:
        self._before.restore()
        self._last_keys[0] = self._first_keys
        self.write_back()


# Wrapping `init` and `apply`


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapping:
    """One call of `with_policy`, and the earlier ones on the same pair that it replaces.

    A decorator may hide an earlier wrapper, so it cannot be removed. It is switched off instead.
    """

    given: GivenPolicy
    replaces: frozenset["_Wrapping"]

    def wrap(self, run: Function, original: Function) -> Function:
        """Returns a function like `original` that calls `run(original, args, kwargs)`."""

        @functools.wraps(original)
        def under_policy(*args: object, **kwargs: object) -> object:
            if self in _replaced.value:
                return original(*args, **kwargs)
            with _replaced(_replaced.value | self.replaces):
                return run(original, args, kwargs)

        setattr(under_policy, _WRAPPING, self)
        return under_policy


_replaced = TraceContext(frozenset[_Wrapping]())


def _run_init(given: GivenPolicy, init: Function, args: Args, kwargs: Kwargs) -> object:
    def run() -> object:
        with _under_policy(given, None):
            return call_in_region(init, args, kwargs, given.policy, Origin.MODULE)

    return common.run_init(run, (args, kwargs))


def _run_apply(given: GivenPolicy, names: Sequence[str], is_part: bool, *inputs: object) -> object:
    """Runs a wrapped `apply`.

    `names` are the names of its leading arguments, and `inputs` are the original `apply`, its args
    and its kwargs.
    """
    call = functools.partial(_call_apply, given, names)
    if regions.mode().deferred:
        return tracing.call_on_copies(call, inputs, given.policy)
    return tracing.converted(call, inputs, given.policy, is_part=is_part)


def _call_apply(
    given: GivenPolicy, names: Sequence[str], apply: Function, args: Args, kwargs: Kwargs
) -> object:
    # Parameters and state are neither inputs nor outputs: the hooks cast them.
    leading, rest, kwargs = list(args[: len(names)]), args[len(names) :], dict(kwargs)
    leading += [kwargs.pop(name) for name in names[len(leading) :] if name in kwargs]
    policy, states = given.policy, []
    if leading and not upcasting.applies_to(policy):
        leading[0] = upcasting.undo_grad(leading[0])

    def outputs(*args: object, **kwargs: object) -> object:
        result = apply(*leading, *args, **kwargs)
        if "state" not in names:
            return result
        states.append(result[1])
        return result[0]

    with _under_policy(given, leading):
        result = call_in_region(outputs, rest, kwargs, policy, Origin.MODULE, policy.output_dtype)
    return (result, *states) if states else result


@contextlib.contextmanager
def _under_policy(given: GivenPolicy, variables: list[PyTree] | None) -> Iterator[None]:
    """Applies a policy around `init` or `apply`, and then checks that every rule has matched.

    `variables` are the parameters and state that `apply` was given, or `None` for `init`.
    """
    is_outermost = haiku_internals.running_transform() is None
    with _intercepting() as outer, setting(_log, _Log() if is_outermost else _log.get()) as log:
        root = log.prefix_for(variables[0] if variables else None, outer.path)
        own = (Anchor(rules.RuleSet(given.rules), root),) if given.rules else ()
        log.anchors += own
        level = dataclasses.replace(outer, policy=given.policy, anchors=outer.anchors + own)
        hooks = haiku_internals.hooks(create=_create, get=_get, get_state=_read, set_state=_write)
        with _level(level), contextlib.nullcontext() if outer.policy else hooks:
            yield
    if is_outermost and variables is not None:
        log.require_all_applied()
    found = ((rules.relative(path, root), log.classes[path]) for path in log.reached)
    modules = {(path, cls) for path, cls in found if path}
    if variables is not None:
        # One `apply` need not run the whole model, so the stored variables count too. A name that
        # begins with `~` belongs to a method, not a module.
        stored = (_split(name) for tree in variables for name in tree or ())
        modules |= {(p[: n + 1], None) for p in stored for n, x in enumerate(p) if x[0] != "~"}
        rules.require_matched(rules.patterns(given.rules), "the transformed function", modules)
    elif log.classes:  # empty if there are no modules, or if `jit` hit its cache
        rules.require_matched(given.rules, "the transformed function", modules)


# Running modules


@dataclasses.dataclass(frozen=True)
class _Level:
    """The policy and the rules at the innermost running module."""

    policy: jmp.Policy | None = None
    anchors: tuple[Anchor, ...] = ()
    in_batch_norm: bool = False
    path: Path = dataclasses.field(default=(), compare=False)

    def descend(self, module: hk.Module) -> tuple["_Level", jmp.Policy | None]:
        """Returns the level of a module, and the policy that begins on the way to it, if any."""
        log, begun = _log.get(), None
        path = log.add(module, self.path)
        # A submodule that is called directly inherits from the modules that made it.
        for step in (path[:end] for end in range(1, len(path) + 1)):
            if step in log.classes and not rules.is_within(self.path, step):
                log.reached.add(step)
                chosen = rules.choose([x.at(step) for x in self.anchors], log.classes[step], None)
                begun = regions.on_trial(step) or chosen or begun
        begun = self.policy and begun
        in_batch_norm = self.in_batch_norm or isinstance(module, hk.BatchNorm)
        return _Level(begun or self.policy, self.anchors, in_batch_norm, path), begun


_level = TraceContext(_Level())
_is_intercepting = TraceContext(False)
# The log stays out of jit's cache key, which would keep the log's tracers alive.
_log = contextvars.ContextVar["_Log"]("log")


@contextlib.contextmanager
def _intercepting() -> Iterator[_Level]:
    """Installs the interceptor, unless an enclosing call has done so."""
    if _is_intercepting.value:
        yield _level.value
        return
    with _is_intercepting(True), setting(_log, _Log()), hk.intercept_methods(_intercept):
        yield _level.value


def _intercept(method: Function, args: Args, kwargs: Kwargs, context: hk.MethodContext) -> object:
    module, outer, run = context.module, _level.value, functools.partial(method, *args, **kwargs)
    if context.method_name == "__init__" or not hasattr(module, "module_name"):
        result = run()
        if hasattr(module, "module_name"):
            _log.get().add(module, outer.path)
        return result
    if (name := haiku_internals.lifted_name(module)) is not None:
        return _log.get().lift(name, outer.path, run)
    level, begun = outer.descend(module)
    if level.path == outer.path:
        return run()
    is_average = level.in_batch_norm and isinstance(module, hk.ExponentialMovingAverage)
    if level.policy and isinstance(module, hk.BatchNorm):
        method = functools.partial(_call_batch_norm, method)
    elif level.policy and is_average and context.method_name == "__call__":
        method = functools.partial(_update_if_finite, method)
    with _level(level), regions.mark_path("/".join(level.path)):
        if begun is None:
            return method(*args, **kwargs)
        return call_in_region(method, args, kwargs, begun, Origin.MODULE)


def _call_batch_norm(method: Function, /, *args: object, **kwargs: object) -> object:
    # `hk.BatchNorm` has no dtype of its own: without a policy, its parameters take the input's.
    return batchnorm.call_in_float32(method, args, kwargs, None, ())


def _update_if_finite(method: Function, /, value: jax.Array, update_stats: bool = True) -> object:
    """Updates a moving average, skipping the channels whose batch statistic is not finite.

    All channels share the counter that corrects the average for starting at zero. So a skipped
    channel is fed its own current average. Before the first update there is no such average, so the
    batch is then used only if all channels are finite.
    """
    before = {"counter": hk.get_state("counter", (), jnp.int32, jnp.zeros)}
    for name in ("hidden", "average"):
        before[name] = hk.get_state(name, value.shape, value.dtype, jnp.zeros)
    is_finite = jnp.isfinite(value)
    result = method(jnp.where(is_finite, value, before["average"]), update_stats)
    is_taken = jnp.where(before["counter"] > 0, is_finite.any(), is_finite.all())
    for name, old in before.items():
        is_new = is_taken & is_finite if name == "average" else is_taken
        hk.set_state(name, jnp.where(is_new, hk.get_state(name), old))
    return result


# The hooks for parameters and state, which the outermost policy installs


def _create(
    create: Function, shape: object, dtype: object, init: object, context: hk.GetterContext
) -> object:
    level = _level.value
    if context.module is not None:  # the module may still be in `__init__`
        level, _ = level.descend(context.module)
    assert level.policy is not None
    if level.in_batch_norm:
        return upcast(common.initializer(create, None)(shape, dtype, init))
    return common.initializer(create, level.policy.param_dtype)(shape, dtype, init)


def _get(get: Function, value: object, context: hk.GetterContext) -> object:
    level, module = _level.value, context.module
    if module and haiku_internals.is_name_scope(module) and level.descend(module)[1]:
        jax_internals.warn(
            f"mpjax found a rule for the name scope {module.module_name!r}. It reaches the modules "
            "in that scope, but not the code that uses its own parameters. Put that in a module, "
            "or under mpjax.autocast."
        )
    return get(upcasting.read_parameters(value))


def _read(get: Function, value: object, context: hk.GetterContext) -> object:
    if _level.value.in_batch_norm:
        return get(map_leaves(upcast, value))
    return get(upcasting.read_state(value, context.module))


def _write(put: Function, value: PyTree, context: hk.SetterContext) -> object:
    old = haiku_internals.stored_state(context.module_name, context.name)
    if old is None:
        return put(value)
    if _level.value.in_batch_norm:
        return put(batchnorm.marked(value, old, batchnorm.last_finite))
    return put(upcasting.written_state(old, value, context.module))


# Paths


@dataclasses.dataclass
class _Lift:
    """The parameters that one `hk.lift` has handed out, to recognise them when they are applied."""

    prefix: Path
    names: frozenset[str]
    # Weak references, because these may be tracers of a trace that ends before the call does.
    arrays: list[weakref.ref[jax.Array]]
    was_applied: bool = False


class _Log:
    """The modules of one call, by the paths that the outermost transform's parameters give them.

    A transform nested in the outermost one, as in `hk.layer_stack`, names its modules as if it
    stood alone. Their parameters are stored under the name of the `hk.lift` that created them, so
    that name is the prefix of their paths.
    """

    def __init__(self) -> None:
        self.classes: dict[Path, type | None] = {}
        # The modules that ran under a policy, or that have a submodule that did.
        self.reached: set[Path] = set()
        self.anchors: list[Anchor] = []
        self._prefixes: dict[object, Path] = {}  # by transform
        self._lifts: list[_Lift] = []
        self._lifting: Path | None = None  # the prefix of the lift that is running

    def add(self, module: hk.Module, caller: Path) -> Path:
        """Logs a module and its callers, which may be in `__init__`. Returns the module's path."""
        for each in (*haiku_internals.running_modules(), module):
            if hasattr(each, "module_name"):
                path = self._prefix(caller) + _split(each.module_name)
                self.classes[path] = type(each)
        return path

    def lift(self, name: str, caller: Path, run: Callable[[], PyTree]) -> object:
        """Runs an `hk.lift`, and logs the parameters that it returns."""
        prefix = self._prefix(caller) + _split(name)
        with shadowing(self, _lifting=prefix):
            params, state = run()
        arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
        self._lifts.append(_Lift(prefix, frozenset(params), list(map(weakref.ref, arrays))))
        return params, state

    def prefix_for(self, params: Mapping[str, PyTree] | None, caller: Path) -> Path:
        """Returns the prefix of a transform that is about to run on these parameters."""
        if self._lifting is not None:
            return self._lifting
        own, alike = set(map(id, jax.tree.leaves(params))), self._alike(frozenset(params or ()))
        same = [lift for lift in alike if any(id(array()) in own for array in lift.arrays)]
        candidates = same or [lift for lift in alike if not lift.was_applied] or alike
        if not candidates:
            return caller
        self._require_same_rules(candidates)
        candidates[-1].was_applied = True
        return candidates[-1].prefix

    def require_all_applied(self) -> None:
        """Raises if `jit` may have reused, for one lift, a trace made under another's rules."""
        for lift in (lift for lift in self._lifts if not lift.was_applied):
            self._require_same_rules(self._alike(lift.names))

    def _prefix(self, caller: Path) -> Path:
        if (transform := haiku_internals.running_transform()) not in self._prefixes:
            self._prefixes[transform] = self.prefix_for(haiku_internals.parameters(), caller)
            haiku_internals.when_transform_ends(lambda: self._prefixes.pop(transform))
        return self._prefixes[transform]

    def _alike(self, names: frozenset[str]) -> list[_Lift]:
        return [lift for lift in self._lifts if names and lift.names == names]

    def _require_same_rules(self, lifts: list[_Lift]) -> None:
        for anchor in self.anchors:
            rule_sets = [anchor.at(lift.prefix) for lift in lifts]
            if len({(each.progress(), *each.matches(None)) for each in rule_sets}) > 1:
                names = " and ".join(repr("/".join(lift.prefix)) for lift in lifts)
                raise ValueError(
                    f"The rules treat {names} differently, but mpjax cannot tell which of them a "
                    "lifted transform is applied to. Pass each lift's parameters straight to "
                    "`apply`, outside jit, or give each inner transform its own with_policy."
                )


def _split(name: str) -> Path:
    return tuple(name.split("/")) if name else ()
