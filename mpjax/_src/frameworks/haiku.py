"""The path of each module that runs, as the outermost transform's parameters name it.

Keeping a running transform valid across a trace that Haiku does not know of.

Running the methods of Haiku modules under their policies, and what they read and store.

Giving a transformed Haiku function a policy.

Haiku, whose modules exist only inside a transformed function.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import haiku as hk
import jax
import jax.numpy as jnp
import jmp

from mpjax._src import batchnorm
from mpjax._src.call import tracing, widening
from mpjax._src.call.arguments import call_in_region
from mpjax._src.compat import haiku_internals, jax_internals
from mpjax._src.frameworks.interface import Adapter, Loan
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import (
    Carried,
    Path,
    Rules,
    RuleSet,
    RulesLike,
    choose,
    is_within,
    parse_rules,
    patterns,
    relative,
    require_matched,
)
from mpjax._src.util.context import TraceContext, setting
from mpjax._src.util.dtypes import PyTree, cast, widen
from mpjax._src.util.objects import Snapshot
from mpjax._src.util.subclasses import class_of
from mpjax._src.util.trees import Args, Function, Kwargs, map_leaves


def split(name: str) -> Path:
    return tuple(name.split("/")) if name else ()


@dataclasses.dataclass
class _Lift:
    prefix: Path
    names: frozenset[str]
    arrays: list[weakref.ref[jax.Array]]  # which may be the tracers of a trace that ends sooner
    was_applied: bool = False


class Census:
    """The modules of one call.

    A transform inside it, as in `hk.layer_stack`, names its modules as if it stood alone. Their
    parameters are kept under the name of the `hk.lift` that gave them.
    """

    def __init__(self) -> None:
        self.classes: dict[Path, type | None] = {}
        self.reached: set[Path] = set()  # by a policy: they ran, or one of their submodules did
        self.rules: list[tuple[Rules, Path]] = []
        self._prefixes: dict[object, Path] = {}  # by transform
        self._lifts: list[_Lift] = []
        self._lifting: list[Path] = []

    def path_of(self, module: hk.Module, caller: Path) -> Path:
        """Notes it too, with the modules around it, which may still be in `__init__`."""
        for each in (*haiku_internals.running_modules(), module):
            if hasattr(each, "module_name"):
                path = self._prefix(caller) + split(each.module_name)
                self.classes[path] = type(each)
        return path

    def prefix_for(self, params: Mapping[str, PyTree] | None, caller: Path) -> Path:
        """Of a transform that is about to run on these parameters."""
        if self._lifting:
            return self._lifting[-1]
        own, alike = set(map(id, jax.tree.leaves(params))), self._alike(frozenset(params or ()))
        same = [lift for lift in alike if any(id(array()) in own for array in lift.arrays)]
        candidates = same or [lift for lift in alike if not lift.was_applied] or alike
        if not candidates:
            return caller
        self._require_same_rules(candidates)
        candidates[-1].was_applied = True
        return candidates[-1].prefix

    def require_all_applied(self) -> None:
        """One that `jit` answered from its cache ran under the rules of another."""
        for lift in (lift for lift in self._lifts if not lift.was_applied):
            self._require_same_rules(self._alike(lift.names))

    def _alike(self, names: frozenset[str]) -> list[_Lift]:
        return [lift for lift in self._lifts if names and lift.names == names]

    def _require_same_rules(self, lifts: list[_Lift]) -> None:
        for rules, root in self.rules:
            sets = [RuleSet(rules, relative(lift.prefix, root)) for lift in lifts]
            if len({(each.progress(), *each.matches(None)) for each in sets}) > 1:
                names = " and ".join(repr("/".join(lift.prefix)) for lift in lifts)
                raise ValueError(
                    f"The rules treat {names} differently, but mpjax cannot tell which of them a "
                    "lifted transform is applied to. Pass each lift's parameters straight to "
                    "`apply`, outside jit, or give each inner transform its own with_policy."
                )

    def lift(self, name: str, caller: Path, run: Callable[[], PyTree]) -> object:
        self._lifting.append(prefix := self._prefix(caller) + split(name))
        try:
            params, state = run()
        finally:
            self._lifting.pop()
        arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
        self._lifts.append(_Lift(prefix, frozenset(params), list(map(weakref.ref, arrays))))
        return params, state

    def _prefix(self, caller: Path) -> Path:
        if (transform := haiku_internals.running_transform()) not in self._prefixes:
            self._prefixes[transform] = self.prefix_for(haiku_internals.parameters(), caller)
            haiku_internals.when_transform_ends(lambda: self._prefixes.pop(transform))
        return self._prefixes[transform]


class FrameLoan(Loan):
    """For `autocast` inside a transform, where the call may add parameters, state and names."""

    def __init__(self) -> None:
        self._variables = haiku_internals.variables()
        self._before = Snapshot([self._variables, haiku_internals.names_taken()])
        self._first_keys = hk.maybe_get_rng_sequence_state()
        self._last_keys = [self._first_keys]

    def running(self) -> AbstractContextManager[object]:
        return haiku_internals.allowing_this_trace()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        self._last_keys[0] = hk.maybe_get_rng_sequence_state()
        return [self._variables, self._last_keys]

    def take_back(self) -> None:
        if self._last_keys[0] is not None:
            hk.replace_rng_sequence_state(self._last_keys[0])

    def roll_back(self) -> None:
        self._before.restore()
        self._last_keys[0] = self._first_keys
        self.take_back()


@dataclasses.dataclass(frozen=True)
class _Level:
    """The innermost running module."""

    policy: jmp.Policy | None = None
    rules: tuple[tuple[Rules, Path], ...] = ()  # each with the path of the transform that has them
    in_batch_norm: bool = False
    path: Path = dataclasses.field(default=(), compare=False)

    def descend(self, module: hk.Module) -> tuple["_Level", jmp.Policy | None]:
        """The level of a module, and the policy that begins on the way to it, if any."""
        census, begun = _census.get(), None
        path, classes = census.path_of(module, self.path), census.classes
        # A submodule that is called directly inherits from the modules that made it.
        for step in (path[:end] for end in range(1, len(path) + 1)):
            if step in classes and not is_within(self.path, step):
                census.reached.add(step)
                sets = [RuleSet(rules, relative(step, root)) for rules, root in self.rules]
                begun = regions.on_trial(step) or choose(sets, classes[step], None) or begun
        begun = self.policy and begun
        in_batch_norm = self.in_batch_norm or isinstance(module, hk.BatchNorm)
        return _Level(begun or self.policy, self.rules, in_batch_norm, path), begun


# `None` while the hooks are not installed.
_level = TraceContext[_Level | None](None)
_census = contextvars.ContextVar[Census]("census")  # not in jit's key, which would keep its tracers


@contextlib.contextmanager
def intercepting() -> Iterator[_Level]:
    if _level.value is not None:
        yield _level.value
        return
    hooks = haiku_internals.hooks(create=_create, get=_get, get_state=_read, set_state=_write)
    with (
        _level(level := _Level()),
        setting(_census, Census()),
        hk.intercept_methods(_intercept),
        hooks,
    ):
        yield level


@contextlib.contextmanager
def carrying(carried: Carried, variables: list[Mapping[str, PyTree]] | None) -> Iterator[None]:
    """Goes around an `init`, or around an `apply` on parameters and perhaps state."""
    is_outermost = haiku_internals.running_transform() is None
    with (
        intercepting() as outer,
        setting(_census, Census() if is_outermost else _census.get()) as census,
    ):
        root = census.prefix_for(variables[0] if variables else None, outer.path)
        own = ((carried.rules, root),) if carried.rules else ()
        census.rules += own
        with _level(dataclasses.replace(outer, policy=carried.policy, rules=outer.rules + own)):
            yield
    if is_outermost and variables is not None:
        census.require_all_applied()
    found = ((relative(path, root), census.classes[path]) for path in census.reached)
    modules = {(path, cls) for path, cls in found if path}
    if variables is not None:
        # One `apply` need not run the whole model. A name that begins with `~` is a method's.
        stored = (split(name) for tree in variables for name in tree or ())
        paths = {path[: n + 1] for path in stored for n, x in enumerate(path) if x[0] != "~"}
        modules |= {(path, None) for path in paths}
        require_matched(patterns(carried.rules), "the transformed function", modules)
    elif census.classes:  # or it has no modules, or `jit` has answered from its cache
        require_matched(carried.rules, "the transformed function", modules)


def _intercept(method: Function, args: Args, kwargs: Kwargs, context: hk.MethodContext) -> object:
    module, outer, run = context.module, _level.value, functools.partial(method, *args, **kwargs)
    assert outer is not None
    if context.method_name == "__init__" or not hasattr(module, "module_name"):
        result = run()
        if hasattr(module, "module_name"):
            _census.get().path_of(module, outer.path)
        return result
    if (name := haiku_internals.lifted_name(module)) is not None:
        return _census.get().lift(name, outer.path, run)
    level, begun = outer.descend(module)
    if level.path == outer.path:
        return run()
    if level.policy and isinstance(module, hk.BatchNorm):
        method = functools.partial(_batch_norm, method)
    elif level.policy and level.in_batch_norm and isinstance(module, hk.ExponentialMovingAverage):
        is_update = context.method_name == "__call__"
        method = functools.partial(_finite_average, method) if is_update else method
    with _level(level), regions.mark_path("/".join(level.path)):
        if begun is None:
            return method(*args, **kwargs)
        return call_in_region(method, args, kwargs, begun, Origin.MODULE)


def _batch_norm(method: Function, /, *args: object, **kwargs: object) -> object:
    # Without a policy its parameters take the dtype of its input.
    dtype = batchnorm.result_dtype(None, (args, kwargs), ())
    return batchnorm.call_in_float32(method, args, kwargs, dtype)


def _finite_average(method: Function, /, value: jax.Array, update_stats: bool = True) -> object:
    """Updates a moving average, whose channels keep their values if the batch's are not finite.

    All channels share the count by which it corrects for starting at zero. So a channel that skips
    is given its own average. At first it has none, and then no channel takes the batch.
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


def _governed() -> _Level | None:
    level = _level.value
    return level if level and level.policy else None


def _create(
    create: Function, shape: object, dtype: object, init: object, context: hk.GetterContext
) -> object:
    if not (level := _governed()):
        return create(shape, dtype, init)
    if context.module is not None:  # which may be in `__init__`
        level, _ = level.descend(context.module)
    assert level.policy is not None
    with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
        drawn = create(shape, dtype, init)
        if level.in_batch_norm:
            return widen(drawn)
        return drawn if level.policy.param_dtype is None else cast(drawn, level.policy.param_dtype)


def _get(get: Function, value: object, context: hk.GetterContext) -> object:
    if not (level := _governed()):
        return get(value)
    module = context.module
    if module and haiku_internals.is_name_scope(module) and level.descend(module)[1]:
        jax_internals.warn(
            f"mpjax found a rule for the name scope {module.module_name!r}. It reaches the modules "
            "in that scope, but not the code that uses its own parameters. Put that in a module, "
            "or under mpjax.autocast."
        )
    return get(widening.read_parameters(value))


def _read(get: Function, value: object, context: hk.GetterContext) -> object:
    if not (level := _governed()):
        return get(value)
    return get(
        map_leaves(widen, value)
        if level.in_batch_norm
        else widening.read_state(value, context.module)
    )


def _write(put: Function, value: PyTree, context: hk.SetterContext) -> object:
    old = haiku_internals.stored_state(context.module_name, context.name)
    if not (level := _governed()) or old is None:
        return put(value)
    if not level.in_batch_norm:
        return put(widening.written_state(old, value, context.module))
    return put(batchnorm.marked(value, old, batchnorm.last_finite))


_WITH_STATE = hk.TransformedWithState, hk.MultiTransformedWithState
TRANSFORMED = hk.Transformed, hk.MultiTransformed, *_WITH_STATE
_MARK = "mpjax_mark"
# Those of the pairs that a running one was made from. Decorators may hide them, so they stay in it.
_replaced = TraceContext(frozenset["_Wrapping"]())


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapping:
    carried: Carried
    replaces: frozenset["_Wrapping"]


def with_policy(model: PyTree, carried: Carried) -> object:
    names = ("params", "state") if isinstance(model, _WITH_STATE) else ("params",)
    earlier = filter(None, (getattr(fn, _MARK, None) for fn in jax.tree.leaves(model)))
    mark = _Wrapping(carried, frozenset(each for old in earlier for each in (old, *old.replaces)))
    is_part = not callable(model.apply)  # `multi_transform` has several
    return type(model)(
        _marked(_initialising(model.init, carried), model.init, mark),
        jax.tree.map(
            lambda fn: _marked(_applying(fn, carried, names, is_part), fn, mark), model.apply
        ),
    )


def _carried_by(model: object) -> Carried | None:
    mark = getattr(getattr(model, "init", None), _MARK, None)
    return mark and mark.carried


def _marked(converted: Function, original: Function, mark: _Wrapping) -> Function:
    @functools.wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        if mark in _replaced.value:
            return original(*args, **kwargs)
        with _replaced(_replaced.value | mark.replaces):
            return converted(*args, **kwargs)

    setattr(function, _MARK, mark)
    return function


def _initialising(init: Function, carried: Carried) -> Function:
    def run(args: Args, kwargs: Kwargs) -> object:
        # `init` drops the outputs. Converting nothing keeps data-dependent initial values exact.
        with regions.deferring(), carrying(carried, None):
            return call_in_region(init, args, kwargs, carried.policy, Origin.MODULE)

    return lambda *args, **kwargs: tracing.untraced(lambda: run(args, kwargs), (args, kwargs))


def _applying(apply: Function, carried: Carried, names: tuple[str, ...], is_part: bool) -> Function:
    def run(apply: Function, args: Args, kwargs: Kwargs) -> object:
        # Parameters and state are neither inputs nor outputs: the hooks see to them.
        leading, rest = list(args[: len(names)]), args[len(names) :]
        kwargs = dict(kwargs)
        leading += [kwargs.pop(name) for name in names[len(leading) :] if name in kwargs]
        if leading and not widening.is_asked_by(carried.policy):
            leading[0] = widening.undo_grad(leading[0])
        states = []

        def outputs(*args: object, **kwargs: object) -> object:
            result = apply(*leading, *args, **kwargs)
            if "state" not in names:
                return result
            states.append(result[1])
            return result[0]

        policy = carried.policy
        with carrying(carried, leading):
            result = call_in_region(
                outputs, rest, kwargs, policy, Origin.MODULE, policy.output_dtype
            )
        return (result, *states) if states else result

    def under_policy(*args: object, **kwargs: object) -> object:
        if regions.mode().deferred:
            return tracing.on_loan(run, (apply, args, kwargs), carried.policy)
        return tracing.converted(run, (apply, args, kwargs), carried.policy, is_part=is_part)

    return under_policy


class Haiku(Adapter):
    name = "a transformed Haiku function"
    carried_by = staticmethod(_carried_by)
    marking_paths = staticmethod(intercepting)

    def owns(self, model: object) -> bool:
        return isinstance(model, TRANSFORMED) or issubclass(class_of(model), hk.Module)

    def with_policy(self, model: object, policy: jmp.Policy, rules: RulesLike | None) -> object:
        if not isinstance(model, TRANSFORMED):
            raise TypeError(
                "with_policy takes what hk.transform returns, not a Haiku module. Wrap that, and "
                "name this module in a rule: with_policy(hk.transform(f), policy, "
                "rules={hk.Linear: 'float32'})."
            )
        return with_policy(model, Carried(policy, parse_rules(rules, (hk.Module,))))

    def loan(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> Loan:
        return FrameLoan() if is_traced and haiku_internals.running_transform() else Loan()


ADAPTERS = (Haiku(),)
