"""Reads a policy from a string or a `jmp.Policy`, and writes one as a string.

A policy is three dtypes, for parameters, computation and outputs, and any options. Its string is a
preset or a dtype, followed by `key=value` pairs that override it.
"""

import dataclasses
from typing import Any, Self, TypeAlias, TypeVar

import jax.numpy as jnp
import jmp

from mpjax._src.compat import jax_internals
from mpjax._src.util.dtypes import HALF

PolicyLike: TypeAlias = jmp.Policy | str
"""A `jmp.Policy`, or a string that `get_policy` takes."""

T = TypeVar("T")

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), jnp.bfloat16),
    **dict.fromkeys(("f16", "fp16", "float16"), jnp.float16),
    **dict.fromkeys(("f32", "fp32", "float32", "full"), jnp.float32),
    **dict.fromkeys(("f64", "fp64", "float64"), jnp.float64),
}
_DTYPE_NAMES = "bfloat16, float16, float32 or float64"
_FLOAT8 = "float8", "fp8", "f8"  # its spellings
_OPTIONS = {  # each spelling, with the field that it sets
    "activations=half": "half_activations",
    "attention=fused": "fused_attention",
    "loss=fused": "fused_loss",
    "gradients=scaled": "scaled_gradients",
    "gradients=off": "unscaled_gradients",
    "passes=minimal": "minimal_passes",
}
_OPTION_KEYS = dict.fromkeys(option.partition("=")[0] for option in _OPTIONS)
_OPTIMISATIONS = {"activations": "half", "attention": "fused", "loss": "fused"}
_KEYS = {
    **{key: role for role in ("params", "compute", "output") for key in (role, role[0])},
    **{option: option for option in _OPTION_KEYS},
}
# Each preset, with the keys that it sets.
PRESETS = {
    f"{kind}_{compute}": {"params": "float32", "compute": compute, "output": "float32", **options}
    for kind, options in {"mixed": {}, "fast": _OPTIMISATIONS}.items()
    for compute in ("bfloat16", "float16", "float8")
}
_SPELLINGS = (
    f"Valid policies: {', '.join(map(repr, PRESETS))}, 'float32', "
    "'params=float32,compute=bfloat16,output=float32', 'mixed_bfloat16,activations=half', "
    "or a jmp.Policy."
)


@dataclasses.dataclass(frozen=True)
class PolicyWithOptions(jmp.Policy):
    """A policy that jmp cannot express. A `param_dtype` or `output_dtype` of `None` is `keep`."""

    half_activations: bool = False
    fused_attention: bool = False
    format: str | None = None  # "float8", for wide layers. The compute dtype is then bfloat16
    minimal_passes: bool = False
    fused_loss: bool = False
    scaled_gradients: bool = False
    unscaled_gradients: bool = False
    # The keys that a `fast_` preset has set. They do not warn where they find nothing to do.
    silent: frozenset[str] = frozenset()

    def cast_to_param(self, x: T) -> T:
        return x if self.param_dtype is None else super().cast_to_param(x)

    def cast_to_output(self, x: T) -> T:
        return x if self.output_dtype is None else super().cast_to_output(x)

    def __str__(self) -> str:
        return spelling(self)

    def __deepcopy__(self, memo: object = None) -> Self:
        """A policy is immutable. `copy` would otherwise go through the string that is pickled."""
        return self

    __copy__ = __deepcopy__


def get_policy(spec: PolicyLike) -> jmp.Policy:
    """Returns the `jmp.Policy` that `spec` names. Equal policies hash equal.

    Args:
      spec: `"mixed_bfloat16"`, `"mixed_float16"` or `"mixed_float8"` (parameters and outputs in
        fp32); the same with `fast_`, which adds `activations=half,attention=fused,loss=fused`; a
        `jmp.Policy`; or any jmp string, where a bare `"bf16"` makes the parameters bf16 too. Keys
        after a preset override it, and `off` disables an option.

    Examples:
      >>> print(get_policy("mixed_float16"))
      p=full,c=f16,o=full
      >>> print(get_policy("compute=bf16"))
      p=full,c=bf16,o=bf16
      >>> print(get_policy("mixed_bfloat16,activations=half"))
      p=float32,c=bfloat16,o=float32,activations=half
      >>> print(get_policy("fast_bfloat16,loss=off"))
      fast_bfloat16,p=float32,o=float32,loss=off
    """
    if not isinstance(spec, PolicyLike):
        shown = repr(spec) if isinstance(spec, type) or spec is None else type(spec).__name__
        raise TypeError(f"A policy must be a string or a jmp.Policy, not {shown}. {_SPELLINGS}")
    policy = parse(spec if isinstance(spec, str) else spelling(spec))
    idle = [option for option in _options_set(policy) if not option.endswith("=off")]
    if policy.compute_dtype not in HALF and idle:
        preset = "mixed_float16" if options_of(policy).scaled_gradients else "mixed_bfloat16"
        jax_internals.warn(
            f"The policy '{policy}' does not compute in bf16 or fp16, so {' and '.join(idle)} can "
            f"have no effect. Write '{preset},{','.join(idle)}', or leave that out."
        )
    elif options_of(policy).scaled_gradients and policy.compute_dtype is not jnp.float16:
        jax_internals.warn(
            f"The policy '{policy}' does not compute in float16, so gradients=scaled can have no "
            "effect. bfloat16 has the range of float32, and needs no scaling: leave that out."
        )
    return policy


def policy_argument(name: str, kind: str, first: object, policy: PolicyLike | None) -> jmp.Policy:
    """Reads the `policy` argument of the decorator `name`, whose `first` should be a `kind`."""
    if isinstance(first, PolicyLike) or policy is None:
        problem = f"takes the {kind} first" if isinstance(first, PolicyLike) else "needs a policy"
        raise TypeError(
            f"{name} {problem}: write {name}({kind}, 'mixed_bfloat16'), or decorate with "
            f"@{name}(policy='mixed_bfloat16')."
        )
    return get_policy(policy)


def options_of(policy: jmp.Policy) -> PolicyWithOptions:
    """Returns any policy in the form that has a field for each option."""
    if isinstance(policy, PolicyWithOptions):
        return policy
    return PolicyWithOptions(policy.param_dtype, policy.compute_dtype, policy.output_dtype)


def spelling(policy: jmp.Policy) -> str:
    """Returns the string from which `get_policy` makes an equal policy."""
    fields = "param_dtype", "compute_dtype", "output_dtype"
    params, compute, output = (_field_name(policy, field) for field in fields)
    options, keys = options_of(policy), [f"p={params}", f"o={output}", *_options_set(policy)]
    if not options.silent or compute not in ("bfloat16", "float16"):
        return ",".join([keys[0], f"c={options.format or compute}", *keys[1:]])
    keys += [f"{k}=off" for k, x in _OPTIMISATIONS.items() if not is_set(policy, f"{k}={x}")]
    if "compute" in options.silent:
        return ",".join(["fast_float8", *keys])
    keys += [f"c={options.format}"] if options.format else []
    return ",".join([f"fast_{compute}", *keys])


def _field_name(policy: jmp.Policy, field: str) -> str:
    """The full name of one of a policy's dtypes. A `jmp.Policy` may hold anything there."""
    dtype = getattr(policy, field)
    if dtype is None and isinstance(policy, PolicyWithOptions) and field != "compute_dtype":
        return "keep"
    try:
        name = "None" if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(f"The policy's {field} is {name}: use {_DTYPE_NAMES}. {_SPELLINGS}")
    return name


def is_set(policy: jmp.Policy, option: str) -> bool:
    """Whether a policy has an option, given by its spelling, such as `"loss=fused"`."""
    return getattr(options_of(policy), _OPTIONS[option])


def _options_set(policy: jmp.Policy) -> list[str]:
    """The options that the user has named."""
    silent = options_of(policy).silent
    return [x for x in _OPTIONS if is_set(policy, x) and x.partition("=")[0] not in silent]


def parse(spec: str) -> jmp.Policy:
    """As `get_policy` for a string, without its warnings."""
    try:
        return _from_settings(*_settings(spec))
    except ValueError as error:
        raise ValueError(f"The policy {spec!r} {error}. {_SPELLINGS}") from None


def _settings(spec: str) -> tuple[dict[str, str], dict[str, str]]:
    """The values that a string gives to keys by its preset, and those that it gives by name."""
    parts = "".join(spec.lower().split()).removesuffix(",").split(",")
    if parts == [""]:
        raise ValueError("is empty")
    preset = {} if "=" in parts[0] else _preset(parts.pop(0))
    named: dict[str, str] = {}
    for key, value in map(_setting, parts):
        if named.setdefault(key, value) != value:
            raise ValueError(f"gives {key!r} two values, {named[key]} and {value}: keep one")
    if named.get("params") == "keep":
        named.setdefault("output", "keep")
    return preset, named


def _preset(name: str) -> dict[str, str]:
    return PRESETS.get(name) or dict.fromkeys(("params", "compute", "output"), _full_name(name))


def _setting(part: str) -> tuple[str, str]:
    """Reads one `key=value`, and spells both in full."""
    name, equals, value = part.partition("=")
    if not equals:
        raise ValueError(f"has {part!r}, which is not key=value. A preset must come first")
    if (key := _KEYS.get(name)) is None:
        keys = ", ".join(map(repr, dict.fromkeys(_KEYS.values())))
        raise ValueError(f"has the unknown key {name!r}: the keys are {keys}")
    if key in _OPTION_KEYS and part not in _OPTIONS and value != "off":
        valid = next(x for x in _OPTIONS if x.startswith(f"{key}="))
        raise ValueError(
            f"gives {key!r} the unknown value {value!r}: write {valid!r} or '{key}=off'"
        )
    if key in _OPTION_KEYS or (value == "keep" and key != "compute"):
        return key, value
    return key, "float8" if key == "compute" and value in _FLOAT8 else _full_name(value)


def _full_name(dtype: str) -> str:
    if dtype != "half" and dtype not in _DTYPES:
        raise ValueError(f"has the unknown dtype {dtype!r}: use {_DTYPE_NAMES}, or compute=float8")
    return jnp.dtype(_DTYPES.get(dtype) or jmp.half_dtype()).name


def _from_settings(preset: dict[str, str], named: dict[str, str]) -> jmp.Policy:
    chosen = {"params": "float32", **preset, **named}
    compute = chosen.get("compute", chosen["params"])
    if compute == "keep":
        raise ValueError("needs a compute dtype: write 'params=keep,compute=bfloat16'")
    is_minimal = chosen.get("passes") == "minimal"
    wanted = " and ".join(f"{k}={x}" for k, x in _OPTIMISATIONS.items() if named.get(k) == x)
    if wanted and is_minimal:
        raise ValueError(
            f"asks for {wanted}, but passes=minimal switches every optimisation off. Leave one of "
            "them out"
        )
    format = compute if compute in _FLOAT8 else None
    output = chosen.get("output", "float32" if format else compute)
    names = chosen["params"], "bfloat16" if format else compute, output
    dtypes = [None if name == "keep" else _DTYPES[name] for name in names]
    silent = (preset.keys() & _OPTIMISATIONS.keys()) - named.keys()
    if is_minimal or dtypes[1] not in HALF:  # the preset's optimisations could do nothing
        chosen |= dict.fromkeys(silent, "off")
        silent = set()
    if silent and format and "compute" not in named:
        silent.add("compute")
    options = {_OPTIONS[x]: True for x in map("=".join, chosen.items()) if x in _OPTIONS}
    if "keep" in names or format or options:
        settings: dict[str, Any] = {"format": format, "silent": frozenset(silent), **options}
        return PolicyWithOptions(*dtypes, **settings)
    return jmp.Policy(*dtypes)


FLOAT32_POLICY = get_policy("float32")
