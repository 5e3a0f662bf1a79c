"""The format of pickles, which does not depend on where a class is defined.

A new pickle names public classes as `mpjax.Report` and the like. All else is stored as a call of
`mpjax._restore_v1(kind, fields)`, with each policy as its string. The kinds and the names of their
fields are a stored format: to change either, add `_restore_v2` and keep this version loading.

Earlier releases named private modules that no longer exist. One alias module answers for them all.
"""

import copyreg
import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from mpjax._src import policy, rules
from mpjax._src.audit import comparison, non_finite, probes, report, sites
from mpjax._src.call.callables import PolicyRunner, WrappedPytree
from mpjax._src.frameworks import interface, tags
from mpjax._src.inference import frozen, interpreter
from mpjax._src.ir.regions import Origin
from mpjax._src.optim import accumulation, compact, states, weights
from mpjax._src.util import subclasses

_Fields = dict[str, Any]

_PUBLIC: list[type] = [report.Report, sites.Row, non_finite.NonFinite, frozen.Frozen]
_PUBLIC += [states.LossScalingState, states.ScalingMetrics]
_PUBLIC += [*weights.WEIGHT_STATES, compact.CompactState, accumulation.AccumulationState]
# Dataclasses and named tuples, each stored as its fields. Its name is its kind, so must not change.
_RECORDS: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(tags.Tag, tags.Label, tags.Address, rules.GivenPolicy, rules.RuleSet, PolicyRunner),
        *(comparison.Loop, comparison.Choices, probes.PassOutcome, probes.AttentionOutcome),
        *(report.SavedBytes, compact.Moment, frozen.Recipe, frozen.BatchNormOutcome),
        *(interpreter.Plan, frozen.Model, frozen.Skeleton, frozen._Hole),
    )
}


def _restore_v1(kind: str, fields: _Fields) -> object:
    """Rebuilds an object from a pickle."""
    constructors: dict[str, Callable[..., object]] = {
        "policy": lambda policy: policy,
        "class": _module_class,
        "module": lambda base, tag: object.__new__(_module_class(base, tag)),
        "Origin": Origin,
        "WrappedPytree": WrappedPytree,
    }
    return (constructors | _RECORDS)[kind](**_map_policies(policy.parse, fields))


def _stored(kind: str, /, **fields: object) -> tuple[Any, ...]:
    """What `__reduce__` would return."""
    return _restore_v1, (kind, _map_policies(policy.spelling, fields))


def _map_policies(fn: Callable[[Any], object], fields: _Fields) -> _Fields:
    if fields.get("policy"):
        fields = fields | {"policy": fn(fields["policy"])}
    if fields.get("rules"):
        fields = fields | {"rules": tuple((key, fn(value)) for key, value in fields["rules"])}
    return fields


def _reduce_record(kind: str, record: Any) -> tuple[Any, ...]:
    if hasattr(record, "_asdict"):  # a subclass of a named tuple may have attributes too
        return *_stored(kind, **record._asdict()), getattr(record, "__dict__", None) or None
    return _stored(kind, **{f.name: getattr(record, f.name) for f in dataclasses.fields(record)})


def make_picklable(cls: Any) -> None:
    """Makes a generated class, and each instance of it, pickle as its base and its tag."""
    copyreg.pickle(type(cls), _reduce_class)
    cls.__reduce_ex__ = _reduce_module


def _reduce_class(cls: type) -> str | tuple[Any, ...]:
    if subclasses.original(cls) is cls:  # a user's subclass, which has a name of its own
        return cls.__qualname__
    return _stored("class", base=_base_or_name(cls), tag=subclasses.tag_of(cls))


def _reduce_module(self: object, protocol: int) -> object:
    # cloudpickle ignores the metaclass, so an instance does not name its class either.
    cls, reduced = type(self), object.__reduce_ex__(self, max(protocol, 2))
    if subclasses.original(cls) is cls:
        return reduced
    return *_stored("module", base=_base_or_name(cls), tag=subclasses.tag_of(cls)), *reduced[2:]


def _base_or_name(cls: type) -> type | tuple[str, str]:
    """A decorator puts the generated class under its base's name, where `pickle` would object."""
    base, name = subclasses.original(cls), (cls.__module__, cls.__qualname__)
    try:
        found = _find(*name)
        return name if found is not base and subclasses.original(found) is base else base
    except (AttributeError, ImportError, TypeError):
        return base


def _find(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def _module_class(base: Any, tag: Any, *_: object) -> type:
    """Earlier releases stored two more arguments, and Linen's tag as a bare `GivenPolicy`."""
    cls = _find(*base) if isinstance(base, tuple) else base
    adapter: Any = interface.owner_of(cls)
    is_bare = isinstance(tag, rules.GivenPolicy)
    return adapter.subclass(cls, tags.Tag(tag.policy, False, tag) if is_bare else tag)


def _set_old_fields(self: object, fields: _Fields) -> None:
    """Fills a policy or a tag from an earlier release. A field that it lacks has its default."""
    if "carried" in fields:
        fields["given"] = fields.pop("carried")
    if fields.pop("float8", False):
        fields["format"] = "float8"
    vars(self).update(fields)


# The modules and names in the pickles of releases 517f8fa, c86c4e8 and 506a5a5.
_OLD_MODULES = """
    _policy _rules _subclasses _functions _stand_in _engine.jaxprs.regions
    _linen.wrap _linen.position _nnx.wrap _nnx.methods _equinox.wrap _equinox.tags
    _scaling.state _scaling.master.state _scaling.compact.transform _scaling.compact.moments
    _audit.report _audit.findings _audit.outcomes _audit.comparison _audit.non_finite
    _inference.frozen _inference.interpreter _inference.model
"""
_OLD_NAMES: dict[str, object] = {
    **_RECORDS,
    **{cls.__name__: cls for cls in _PUBLIC},
    **dict.fromkeys(("Resolved", "Standing", "Inherited"), tags.Tag),
    **dict.fromkeys(("_populate", "_Placed")),  # which `_module_class` ignores
    "PolicyWithOptions": policy.PolicyWithOptions,
    "Carried": rules.GivenPolicy,
    "StandIn": WrappedPytree,
    "_UnderPolicy": PolicyRunner,
    "Origin": Origin,
    "_restore_class": _module_class,
    "_new_instance": lambda *recipe: object.__new__(_module_class(*recipe)),
}


def _register() -> None:
    for named in (*_PUBLIC, _restore_v1):
        named.__module__ = "mpjax"
    for kind, cls in _RECORDS.items():
        copyreg.pickle(cls, functools.partial(_reduce_record, kind))
    copyreg.pickle(policy.PolicyWithOptions, lambda x: _stored("policy", policy=x))
    copyreg.pickle(Origin, lambda x: _stored("Origin", value=x.value))
    copyreg.pickle(WrappedPytree, lambda x: _stored("WrappedPytree", fn=x._fn, runner=x._runner))

    tags.Tag.__setstate__ = policy.PolicyWithOptions.__setstate__ = _set_old_fields  # type: ignore[attr-defined]
    alias = types.ModuleType(f"{__name__}.old")
    vars(alias).update(_OLD_NAMES)
    sys.modules.update({f"mpjax.{name}": alias for name in _OLD_MODULES.split()})


_register()
