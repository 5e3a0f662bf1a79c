"""Reading a policy from the ways people spell one."""

import dataclasses
from typing import TypeAlias, TypeVar

import jax.numpy as jnp
import jmp
from jax.typing import DTypeLike

from mpjax._src.compat import jax_internals
from mpjax._src.util.dtypes import HALF

PolicyLike: TypeAlias = jmp.Policy | str
T = TypeVar("T")

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), jnp.bfloat16),
    **dict.fromkeys(("f16", "fp16", "float16"), jnp.float16),
    **dict.fromkeys(("f32", "fp32", "float32", "full"), jnp.float32),
    **dict.fromkeys(("f64", "fp64", "float64"), jnp.float64),
}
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
_OPTIMISATIONS = "activations", "attention", "loss"
_KEYS = {
    **{key: role for role in ("params", "compute", "output") for key in (role, role[0])},
    **{option: option for option in _OPTION_KEYS},
}
# They have fp32 parameters and outputs. Each stands with what it computes in.
PRESETS = {f"mixed_{name}": name for name in ("bfloat16", "float16", "float8")}
_SPELLINGS = (
    f"Valid policies: {', '.join(map(repr, PRESETS))}, 'float32', "
    "'params=float32,compute=bfloat16,output=float32', 'mixed_bfloat16,activations=half', "
    "or a jmp.Policy."
)


@dataclasses.dataclass(frozen=True)
class PolicyWithOptions(jmp.Policy):
    """A `param_dtype` or `output_dtype` of `None` means `keep`. Pickles name this class."""

    half_activations: bool = False
    fused_attention: bool = False
    format: str | None = None  # "float8", for wide layers. The compute dtype is then bfloat16
    minimal_passes: bool = False
    fused_loss: bool = False
    scaled_gradients: bool = False
    unscaled_gradients: bool = False

    def cast_to_param(self, x: T) -> T:
        return x if self.param_dtype is None else super().cast_to_param(x)

    def cast_to_output(self, x: T) -> T:
        return x if self.output_dtype is None else super().cast_to_output(x)

    def __setstate__(self, state: dict[str, object]) -> None:
        state = {"format": "float8" if state.get("float8") else None, **state}  # an earlier field
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    def __str__(self) -> str:
        return spelling(self)


def get_policy(spec: PolicyLike) -> jmp.Policy:
    """Returns the `jmp.Policy` that `spec` names. Equal policies hash equal.

    Args:
      spec: `"mixed_bfloat16"`, `"mixed_float16"` or `"mixed_float8"` (parameters and outputs in
        fp32), a `jmp.Policy`, or any string that jmp takes, with jmp's meaning: a bare `"bf16"`
        makes the parameters half too. Keys may follow a preset, and override it. Spaces, letter
        case and a trailing comma do not matter.

    Returns:
      A plain `jmp.Policy`, or an instance of a subclass if an option is set.

    >>> print(get_policy("mixed_float16"))
    p=full,c=f16,o=full
    >>> print(get_policy("compute=bf16"))
    p=full,c=bf16,o=bf16
    >>> print(get_policy("mixed_bfloat16,activations=half"))
    p=float32,c=bfloat16,o=float32,activations=half
    """
    if not isinstance(spec, PolicyLike):
        shown = repr(spec) if isinstance(spec, type) or spec is None else type(spec).__name__
        raise TypeError(f"A policy must be a string or a jmp.Policy, not {shown}. {_SPELLINGS}")
    policy = parse(spec if isinstance(spec, str) else spelling(spec))
    idle = [option for option in _options_set(policy) if not option.endswith("=off")]
    if policy.compute_dtype not in HALF and idle:
        preset = "mixed_float16" if options_of(policy).scaled_gradients else "mixed_bfloat16"
        jax_internals.warn(
            f"The policy '{policy}' has no half compute dtype, so {' and '.join(idle)} can have no "
            f"effect. Write '{preset},{','.join(idle)}', or leave that out."
        )
    elif options_of(policy).scaled_gradients and policy.compute_dtype is not jnp.float16:
        jax_internals.warn(
            f"The policy '{policy}' does not compute in float16, so gradients=scaled can have no "
            "effect. bfloat16 has the range of float32, and needs no scaling: leave that out."
        )
    return policy


def policy_argument(name: str, kind: str, first: object, policy: PolicyLike | None) -> jmp.Policy:
    """The policy of the function `name`, whose first argument is a module or a function."""
    if isinstance(first, PolicyLike) or policy is None:
        problem = f"takes the {kind} first" if isinstance(first, PolicyLike) else "needs a policy"
        raise TypeError(
            f"{name} {problem}: write {name}({kind}, 'mixed_bfloat16'), or decorate with "
            f"@{name}(policy='mixed_bfloat16')."
        )
    return get_policy(policy)


def options_of(policy: jmp.Policy) -> PolicyWithOptions:
    if isinstance(policy, PolicyWithOptions):
        return policy
    return PolicyWithOptions(policy.param_dtype, policy.compute_dtype, policy.output_dtype)


def spelling(policy: jmp.Policy) -> str:
    """Text from which `get_policy` makes an equal policy."""

    def name(field: str) -> str:
        dtype = getattr(policy, field)
        may_keep = isinstance(policy, PolicyWithOptions) and field != "compute_dtype"
        return "keep" if dtype is None and may_keep else _dtype_name(dtype, field)

    compute = options_of(policy).format or name("compute_dtype")
    dtypes = f"p={name('param_dtype')},c={compute},o={name('output_dtype')}"
    return ",".join([dtypes, *_options_set(policy)])


def _options_set(policy: jmp.Policy) -> list[str]:
    options = options_of(policy)
    return [option for option, field in _OPTIONS.items() if getattr(options, field)]


def parse(spec: str) -> jmp.Policy:
    """As `get_policy`, without its warning."""
    text = "".join(spec.lower().split()).removesuffix(",")
    if not text:
        raise ValueError(f"The policy {spec!r} is empty. {_SPELLINGS}")
    parts = text.split(",")
    preset = {} if "=" in parts[0] else _preset(parts.pop(0), spec)
    keys = _assignments(parts, spec)
    if keys.get("params") == "keep":
        keys.setdefault("output", "keep")
    chosen = {"params": "float32", **preset, **keys}
    compute = chosen.get("compute", chosen["params"])
    if compute == "keep":
        raise ValueError(
            f"The policy {spec!r} keeps the parameters' dtypes, so it needs a compute dtype: "
            f"write 'params=keep,compute=bfloat16'. {_SPELLINGS}"
        )
    format = compute if compute in _FLOAT8 else None
    output = chosen.get("output", "float32" if format else compute)
    names = chosen["params"], "bfloat16" if format else compute, output
    dtypes = [None if name == "keep" else _DTYPES[name] for name in names]
    wanted = [f"{key}={chosen[key]}" for key in _OPTIMISATIONS if key in chosen]
    if wanted and "passes" in chosen:
        raise ValueError(
            f"The policy {spec!r} asks for {' and '.join(wanted)}, but passes=minimal "
            "switches every optimisation off. Leave one of them out."
        )
    options = {_OPTIONS[f"{key}={chosen[key]}"]: True for key in _OPTION_KEYS if key in chosen}
    if "keep" in names or format or options:
        return dataclasses.replace(PolicyWithOptions(*dtypes), format=format, **options)
    return jmp.Policy(*dtypes)


def _preset(name: str, spec: str) -> dict[str, str]:
    if name in PRESETS:
        return {"params": "float32", "compute": PRESETS[name], "output": "float32"}
    return dict.fromkeys(("params", "compute", "output"), _named(name, spec))


def _assignments(parts: list[str], spec: str) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for part in parts:
        key, equals, name = part.partition("=")
        if not equals:
            raise ValueError(
                f"{part!r} in the policy {spec!r} is not key=value, and a preset must come "
                f"first. {_SPELLINGS}"
            )
        if key not in _KEYS:
            raise ValueError(
                f"Unknown key {key!r} in the policy {spec!r}: the keys are 'params', 'compute', "
                f"'output', {', '.join(map(repr, _OPTION_KEYS))}. {_SPELLINGS}"
            )
        role = _KEYS[key]
        value = name if role in _OPTION_KEYS else _special(role, name) or _named(name, spec)
        if role in _OPTION_KEYS and part not in _OPTIONS:
            valid = " or ".join(repr(x) for x in _OPTIONS if x.startswith(f"{role}="))
            raise ValueError(
                f"Unknown value {name!r} for {role!r} in the policy {spec!r}: write {valid}, "
                f"or leave the key out. {_SPELLINGS}"
            )
        if chosen.setdefault(role, value) != value:
            raise ValueError(
                f"The policy {spec!r} gives {role!r} two values, {chosen[role]} and {value}: "
                f"keep one. {_SPELLINGS}"
            )
    return chosen


def _special(role: str, name: str) -> str | None:
    if role != "compute":
        return name if name == "keep" else None
    return "float8" if name in _FLOAT8 else None


def _named(name: str, spec: str) -> str:
    """The full name of a dtype."""
    if name != "half" and name not in _DTYPES:
        raise ValueError(
            f"Unknown or unsupported dtype {name!r} in the policy {spec!r}: use bfloat16, "
            f"float16, float32 or float64, or compute=float8. {_SPELLINGS}"
        )
    return jnp.dtype(_DTYPES.get(name) or jmp.half_dtype()).name


def _dtype_name(dtype: DTypeLike | None, field: str) -> str:
    try:
        name = "None" if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(
            f"The policy's {field} is {name}: use bfloat16, float16, float32 or float64. "
            f"{_SPELLINGS}"
        )
    return name


FLOAT32_POLICY = get_policy("float32")
