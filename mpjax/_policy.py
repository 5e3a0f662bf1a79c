"""Reading a policy from the ways people spell one."""

from typing import Any, TypeAlias

import jax.numpy as jnp
import jmp

PolicyLike: TypeAlias = jmp.Policy | str

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), jnp.bfloat16),
    **dict.fromkeys(("f16", "fp16", "float16"), jnp.float16),
    **dict.fromkeys(("f32", "fp32", "float32", "full"), jnp.float32),
    **dict.fromkeys(("f64", "fp64", "float64"), jnp.float64),
}
_KEYS = {key: role for role in ("params", "compute", "output") for key in (role, role[0])}
_MIXED = {"mixed_bfloat16": jnp.bfloat16, "mixed_float16": jnp.float16}
_SPELLINGS = (
    "Valid policies: 'mixed_bfloat16', 'mixed_float16', 'float32', "
    "'params=float32,compute=bfloat16,output=float32', or a jmp.Policy."
)


def get_policy(spec: PolicyLike) -> jmp.Policy:
    """Returns the `jmp.Policy` that `spec` names. Equal policies hash equal.

    Args:
      spec: `"mixed_bfloat16"` or `"mixed_float16"` (parameters and outputs in fp32), a
        `jmp.Policy`, or any string that jmp takes, with jmp's meaning: a bare `"bf16"` makes the
        parameters half too. Spaces, letter case and a trailing comma do not matter.

    >>> print(get_policy("mixed_float16"))
    p=full,c=f16,o=full
    >>> print(get_policy("compute=bf16"))
    p=full,c=bf16,o=bf16
    """
    if isinstance(spec, jmp.Policy):
        return jmp.Policy(
            _canonical(spec.param_dtype, "param_dtype"),
            _canonical(spec.compute_dtype, "compute_dtype"),
            _canonical(spec.output_dtype, "output_dtype"),
        )
    if not isinstance(spec, str):
        shown = repr(spec) if isinstance(spec, type) or spec is None else type(spec).__name__
        raise TypeError(f"A policy must be a string or a jmp.Policy, not {shown}. {_SPELLINGS}")
    text = "".join(spec.lower().split()).removesuffix(",")
    if not text:
        raise ValueError(f"The policy {spec!r} is empty. {_SPELLINGS}")
    if text in _MIXED:
        return jmp.Policy(jnp.float32, _MIXED[text], jnp.float32)
    chosen = _assignments(text, spec) if "=" in text else {"params": _named(text, spec)}
    params = chosen.get("params", jnp.float32)
    compute = chosen.get("compute", params)
    return jmp.Policy(params, compute, chosen.get("output", compute))


def looks_like_policy(value: Any) -> bool:
    return isinstance(value, PolicyLike)


def _assignments(text: str, spec: str) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for part in text.split(","):
        key, equals, name = part.partition("=")
        if not equals:
            raise ValueError(f"{part!r} in the policy {spec!r} is not key=dtype. {_SPELLINGS}")
        if key not in _KEYS:
            raise ValueError(
                f"Unknown key {key!r} in the policy {spec!r}: the keys are 'params', 'compute' "
                f"and 'output'. {_SPELLINGS}"
            )
        role, dtype = _KEYS[key], _named(name, spec)
        if chosen.setdefault(role, dtype) is not dtype:
            raise ValueError(
                f"The policy {spec!r} gives {role!r} two values, {chosen[role].__name__} and "
                f"{dtype.__name__}: keep one. {_SPELLINGS}"
            )
    return chosen


def _named(name: str, spec: str) -> Any:
    if name == "half":
        return jmp.half_dtype()
    if name not in _DTYPES:
        raise ValueError(
            f"Unknown or unsupported dtype {name!r} in the policy {spec!r}: use bfloat16, "
            f"float16, float32 or float64. {_SPELLINGS}"
        )
    return _DTYPES[name]


def _canonical(dtype: Any, field: str) -> Any:
    """The `jnp` scalar type: a NumPy dtype equals it, but hashes differently."""
    try:
        name = "None" if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES:
        raise ValueError(
            f"The policy's {field} is {name}: use bfloat16, float16, float32 or float64. "
            f"{_SPELLINGS}"
        )
    return _DTYPES[name]


FLOAT32_POLICY = get_policy("float32")
