"""The subclasses through which modules carry a policy.

One subclass serves each (class, tag), so equal modules are equal and share jit's cache. It keeps
the name of its base, and with it automatic names and random streams.
"""

import copyreg
import functools
import importlib
import inspect
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

Populate = Callable[[type, type], None]

_METHODS = functools.partialmethod, functools.singledispatchmethod
_lock = threading.RLock()
_subclasses: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()
_made: weakref.WeakKeyDictionary[type, Populate] = weakref.WeakKeyDictionary()


def class_of(module_or_class: object) -> type:
    return module_or_class if isinstance(module_or_class, type) else type(module_or_class)


def tag_of(module_or_class: object) -> Any:
    return getattr(class_of(module_or_class), "_mpjax_tag", None)


def original(cls: type) -> type:
    return cls.__bases__[-1] if cls in _made else cls


def subclass(cls: type, tag: Hashable, populate: Populate, **class_kwargs: Any) -> type:
    """The subclass of `cls`'s original with this tag. `populate(new, base)` adds its methods.

    Of `class_kwargs`, `mixin` is a class that goes before the base.
    """
    base = original(cls)
    with _lock:
        if (existing := _subclasses.get((base, tag))) is not None:
            return existing
        kwargs = dict(class_kwargs)
        body = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        mixin = kwargs.pop("mixin", object)
        bases = (base,) if issubclass(base, mixin) else (mixin, base)
        new = _metaclass(type(base))(base.__name__, bases, body, **kwargs)
        new._mpjax_tag = tag
        new._mpjax_class_kwargs = class_kwargs
        new.__reduce_ex__ = _reduce_instance
        populate(new, base)
        _made[new], _subclasses[base, tag] = populate, new
        return new


def model_methods(cls: type, excluded: Container[str]) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Those that may compute: `__call__`, and all others but generators and special ones."""
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        is_special = name.startswith("__") and name.endswith("__")
        if name != "__call__" and (is_special or name in excluded):
            continue
        if _binds_like_a_function(method):
            if not inspect.isgeneratorfunction(method):
                yield name, method
        elif isinstance(method, _METHODS) or (name == "__call__" and hasattr(method, "__get__")):
            yield name, _as_function(name, method)


def _as_function(name: str, descriptor: Any) -> Callable[..., Any]:
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        return descriptor.__get__(self, type(self))(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method


def _binds_like_a_function(attribute: object) -> bool:
    """True for plain methods, and for those decorated with `jax.jit` or its like."""
    return inspect.isfunction(attribute) or (
        callable(attribute)
        and hasattr(attribute, "__get__")
        and hasattr(attribute, "__wrapped__")
        and not isinstance(attribute, staticmethod | classmethod | type)
    )


@functools.cache
def _metaclass(base: type) -> Any:
    """Only a metaclass can tell `pickle` how to find a class that has no name of its own."""
    if base in copyreg.dispatch_table and copyreg.dispatch_table[base] is _reduce_class:
        return base
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(cls: Any) -> str | tuple[Any, ...]:
    if cls not in _made:
        return cls.__qualname__
    base = original(cls)
    name = base.__module__, base.__qualname__
    try:
        is_shadowed = _find(*name) is not base and original(_find(*name)) is base
    except (AttributeError, ImportError, TypeError):
        is_shadowed = False
    return _restore_class, (
        name if is_shadowed else base,
        tag_of(cls),
        _made[cls],
        cls._mpjax_class_kwargs,
    )


def _find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def _restore_class(
    base: type | tuple[str, str], tag: Hashable, populate: Populate, class_kwargs: dict[str, object]
) -> type:
    # A decorator puts the subclass where its base would be found.
    return subclass(
        _find(*base) if isinstance(base, tuple) else base, tag, populate, **class_kwargs
    )


def _reduce_instance(self: object, protocol: int) -> object:
    # cloudpickle ignores the metaclass, so an instance names its class by recipe too.
    reduced = object.__reduce_ex__(self, max(protocol, 2))
    if type(self) not in _made:
        return reduced
    return _new_instance, _reduce_class(type(self))[1], *reduced[2:]


def _new_instance(*recipe: Any) -> object:
    return object.__new__(_restore_class(*recipe))


def carried_by(module: object) -> Any:
    """The policy and rules that `with_policy` gave an NNX or Equinox module, if it did."""
    return (tag := tag_of(module)) and tag.carried
