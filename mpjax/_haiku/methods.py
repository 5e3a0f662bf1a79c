"""Running the methods of Haiku modules under their policies, and what they read and store."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import haiku as hk
import jax
import jax.numpy as jnp
import jmp

from mpjax import _batchnorm, _rules
from mpjax._boundary import region, widening
from mpjax._compat import haiku_internals
from mpjax._context import TraceContext
from mpjax._dtypes import PyTree, cast, widen
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._haiku.paths import Census, split
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Carried, Path, Rules, RuleSet
from mpjax._trees import Args, Function, Kwargs, map_leaves


@dataclasses.dataclass(frozen=True)
class _Level:
    """The innermost running module."""

    census: Census = dataclasses.field(compare=False)
    policy: jmp.Policy | None = None
    rules: tuple[tuple[Rules, Path], ...] = ()  # each with the path of the transform that has them
    in_batch_norm: bool = False
    path: Path = dataclasses.field(default=(), compare=False)

    def descend(self, module: hk.Module) -> tuple["_Level", jmp.Policy | None]:
        """The level of a module, and the policy that begins on the way to it, if any."""
        path, classes, begun = self.census.path_of(module, self.path), self.census.classes, None
        # A submodule that is called directly inherits from the modules that made it.
        for step in (path[:end] for end in range(1, len(path) + 1)):
            if step in classes and self.path[: len(step)] != step:
                sets = [RuleSet(rules, _below(root, step)) for rules, root in self.rules]
                begun = regions.on_trial(step) or _rules.choose(sets, classes[step], None) or begun
        begun = self.policy and begun
        in_batch_norm = self.in_batch_norm or isinstance(module, hk.BatchNorm)
        return _Level(self.census, begun or self.policy, self.rules, in_batch_norm, path), begun


# `None` while the hooks are not installed.
_level = TraceContext[_Level | None](None)


def _below(root: Path, path: Path) -> Path | None:
    return path[len(root) :] if path[: len(root)] == root else None


@contextlib.contextmanager
def intercepting() -> Iterator[_Level]:
    if _level.value is not None:
        yield _level.value
        return
    hooks = haiku_internals.hooks(create=_create, get=_get, get_state=_read, set_state=_write)
    with _level(level := _Level(Census())), hk.intercept_methods(_intercept), hooks:
        yield level


@contextlib.contextmanager
def carrying(carried: Carried, variables: list[Mapping[str, PyTree]] | None) -> Iterator[None]:
    """Goes around an `init`, or around an `apply` on parameters and perhaps state."""
    with intercepting() as outer:
        if haiku_internals.running_transform() is None:
            outer = dataclasses.replace(outer, census=Census())
        root = outer.census.prefix_for(variables[0] if variables else None, outer.path)
        rules = (*outer.rules, (carried.rules, root)) if carried.rules else outer.rules
        with _level(dataclasses.replace(outer, policy=carried.policy, rules=rules)):
            yield
    found = ((_below(root, path), cls) for path, cls in outer.census.classes.items())
    modules = {(path, cls) for path, cls in found if path}
    # One `apply` need not run the whole model.
    stored = (split(name) for tree in variables or () for name in tree or ())
    modules |= {(path[:end], None) for path in stored for end in range(1, len(path) + 1)}
    wanted = carried.rules if variables is None else _rules.patterns(carried.rules)
    _rules.require_matched(wanted, "the transformed function", modules)


def _intercept(method: Function, args: Args, kwargs: Kwargs, context: hk.MethodContext) -> object:
    module, outer, run = context.module, _level.value, functools.partial(method, *args, **kwargs)
    assert outer is not None
    if context.method_name == "__init__" or not hasattr(module, "module_name"):
        result = run()
        if hasattr(module, "module_name"):
            outer.census.path_of(module, outer.path)
        return result
    if (name := haiku_internals.lifted_name(module)) is not None:
        return outer.census.lift(name, outer.path, run)
    level, begun = outer.descend(module)
    if level.path == outer.path:
        return run()
    if level.policy and isinstance(module, hk.BatchNorm):
        method = functools.partial(_batch_norm, method)
    with _level(level), regions.mark_path("/".join(level.path)):
        if begun is None:
            return method(*args, **kwargs)
        return region.call_in_region(method, args, kwargs, begun, Origin.MODULE)


def _batch_norm(method: Function, /, *args: object, **kwargs: object) -> object:
    # Without a policy its parameters take the dtype of its input.
    dtype = _batchnorm.result_dtype(None, (args, kwargs), ())
    return _batchnorm.call_in_float32(method, args, kwargs, dtype)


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
    return get(widening.read_parameters(value) if _governed() else value)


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
    if isinstance(context.module, hk.ExponentialMovingAverage) and context.name == "hidden":
        # It divides by what its count implies, so a batch that changed nothing must not count.
        hk.set_state("counter", hk.get_state("counter") - ~jnp.isfinite(value).any())
    is_alike = len({jax.tree.structure(value), jax.tree.structure(old)}) == 1
    return put(jax.tree.map(_batchnorm.last_finite, value, old) if is_alike else value)
