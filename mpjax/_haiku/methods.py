"""Running the methods of Haiku modules under their policies, and what they read and store."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import haiku as hk
import jax
import jax.numpy as jnp
import jmp

from mpjax import _batchnorm, _rules
from mpjax._boundary import region, widening
from mpjax._compat import haiku_internals, jax_internals
from mpjax._context import TraceContext, setting
from mpjax._dtypes import PyTree, cast, widen
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._haiku.paths import Census, split
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Carried, Path, Rules, RuleSet, is_within, relative
from mpjax._trees import Args, Function, Kwargs, map_leaves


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
                begun = regions.on_trial(step) or _rules.choose(sets, classes[step], None) or begun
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
        _rules.require_matched(_rules.patterns(carried.rules), "the transformed function", modules)
    elif census.classes:  # or it has no modules, or `jit` has answered from its cache
        _rules.require_matched(carried.rules, "the transformed function", modules)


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
        return region.call_in_region(method, args, kwargs, begun, Origin.MODULE)


def _batch_norm(method: Function, /, *args: object, **kwargs: object) -> object:
    # Without a policy its parameters take the dtype of its input.
    dtype = _batchnorm.result_dtype(None, (args, kwargs), ())
    return _batchnorm.call_in_float32(method, args, kwargs, dtype)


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
    return put(_batchnorm.marked(value, old, _batchnorm.last_finite))
