"""Whether an activation may be stored in half for all its readers."""

from jax.extend.core import Var

from mpjax._dtypes import BFLOAT16
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.regions import MINIMAL, Region


def is_activation(atom: Atom, role: Role) -> bool:
    """Whether it is worth a thought: large, fp32, and from a half matmul or an embedding."""
    return (
        isinstance(atom, Var)
        and equations.is_float32(atom)
        and not equations.is_vector(atom)
        and Role.DATA in role
        and bool(role & (Role.ROUNDED | Role.EMBEDDED))
    )


def obstacle(
    role: Role, use: Use, region: Region, *, is_rounded_anyway: bool = False
) -> str | None:
    """Why an activation must stay fp32. `is_rounded_anyway` if its half copy is sure to fit."""
    if region.is_minimal:
        return MINIMAL
    if not region.is_half or Role.WIDE in role or Use.BY_FLOAT32_REGION in use:
        return "an fp32 rule or island makes or reads it"
    if Use.MATMUL not in use:
        return "it reaches no matmul"
    if Role.UNFIT in role or Use.LOGITS in use:
        return "it may hold a mask, or an input as it came"
    if region.policy.half_activations:
        return None
    if Role.EXACT in role:
        return "it holds fp32 data, or a sum of small steps"
    if use & (Use.FLOAT32_RESULT | Use.SHIFT | Use.DECISION | Use.INDEX):
        return "more than half matmuls read it"
    if is_rounded_anyway:
        return None
    if region.compute != BFLOAT16:
        return "it might overflow fp16"
    # A transformer's stream is small beside its other activations, and buys accuracy.
    return None if Role.CONVOLVED in role else "it does not come from a convolution"
