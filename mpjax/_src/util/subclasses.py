"""Generates the subclasses through which a module has a policy.

`with_policy` never changes a user's class. It makes a subclass and stores a tag on it, which says
what the policy is. There is one subclass for each pair of class and tag, so equal modules stay
equal and share jit's cache. The subclass keeps the name of its base, so automatic names and random
streams do not change.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

_METHOD_DESCRIPTORS = functools.partialmethod, functools.singledispatchmethod
_lock = threading.RLock()
_subclasses: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()


def subclass(
    cls: type,
    tag: Hashable,
    populate: Callable[[type, type], None],
    mixin: type = object,
    **class_kwargs: object,
) -> type:
    """Returns the subclass with this tag. If `cls` is a generated one, its tag is replaced.

    Args:
      cls: the user's class.
      tag: what `tag_of` will return.
      populate: called once, as `populate(new, base)`, to add the methods.
      mixin: a class that goes before the base.
      **class_kwargs: for the base's `__init_subclass__`.
    """
    base = original(cls)
    with _lock:
        if (new := _subclasses.get((base, tag))) is None:
            body = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
            bases = (base,) if issubclass(base, mixin) else (mixin, base)
            made = _metaclass(type(base))(base.__name__, bases, body, **class_kwargs)
            made._mpjax_tag = tag
            populate(made, base)
            new = _subclasses[base, tag] = made
        return new


@functools.cache
def _metaclass(base: type) -> Any:
    """Returns a private metaclass, through which `pickle` can store a class it cannot import."""
    return type(base.__name__, (base,), {})


def class_of(module_or_class: object) -> type:
    return module_or_class if isinstance(module_or_class, type) else type(module_or_class)


def tag_of(module_or_class: object) -> Any:
    """Returns the tag of a generated class, of a subclass or of an instance; otherwise `None`."""
    return getattr(class_of(module_or_class), "_mpjax_tag", None)


def original(cls: type) -> type:
    """Returns the user's class for a generated one, and any other class as it is."""
    return cls.__bases__[-1] if "_mpjax_tag" in vars(cls) else cls


def model_methods(cls: type, excluded: Container[str]) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields the methods to wrap: `__call__`, and all but generators, dunders and `excluded`."""
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        is_special = name.startswith("__") and name.endswith("__")
        if name != "__call__" and (is_special or name in excluded):
            continue
        is_callable_descriptor = name == "__call__" and hasattr(method, "__get__")
        if _binds_like_a_function(method):
            if not inspect.isgeneratorfunction(method):
                yield name, method
        elif is_callable_descriptor or isinstance(method, _METHOD_DESCRIPTORS):
            yield name, _as_function(name, method)


def _binds_like_a_function(attribute: object) -> bool:
    """True for plain methods, and for those decorated with `jax.jit` or its like."""
    return inspect.isfunction(attribute) or (
        callable(attribute)
        and hasattr(attribute, "__get__")
        and hasattr(attribute, "__wrapped__")
        and not isinstance(attribute, staticmethod | classmethod | type)
    )


def _as_function(name: str, descriptor: Any) -> Callable[..., Any]:
    def method(self: object, /, *args: object, **kwargs: object) -> object:
        return descriptor.__get__(self, type(self))(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method
