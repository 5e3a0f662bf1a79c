"""Which activations `activations=half` stores in half for all their readers."""

from jax.extend.core import Var

from mpjax._engine.jaxprs import equations, flags
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.regions import MINIMAL, Region


def is_activation(atom: Atom, role: Role) -> bool:
    """Whether it is large, fp32, from a half matmul or an embedding, and new in each turn."""
    return (
        isinstance(atom, Var)
        and equations.is_float32(atom)
        and not equations.is_vector(atom)
        and flags.INPUT in role
        and bool(role & (Role.ROUNDED | Role.EMBEDDED))
    )


def obstacle(role: Role, use: Use, region: Region) -> str | None:
    """Why an activation must stay fp32."""
    if region.is_minimal:
        return MINIMAL
    if not region.is_half or Role.WIDE in role or Use.BY_FLOAT32_REGION in use:
        return "an fp32 rule or island makes or reads it"
    if not region.policy.half_activations:
        return "its policy does not have activations=half"
    if Use.MATMUL not in use:
        return "it reaches no matmul"
    if Role.UNFIT in role or Use.LOGITS in use:
        return "it may hold a mask, or an input as it came"
    if Use.RUNNING_SUM in use:
        return "its cotangent is a sum over the turns of a loop"
    if use & (Use.PHASE | Use.INDEX):
        return "it is an angle, or becomes an index"
    return None
