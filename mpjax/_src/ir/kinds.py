"""The table that classifies primitives. A primitive that is not listed runs as it was traced."""

import enum

from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals

VALUE_PRESERVING = "reshard", "stop_gradient"  # they change only the sharding or derivative
# Identities that tell a checkpoint policy or XLA about a value, and so may make XLA store it.
ANNOTATIONS = "name", "optimization_barrier", "sharding_constraint"
COMMUTATIVE = frozenset({"add", "add_any", "max", "min", "mul"})


class Kind(enum.Flag):
    """What a primitive does, as far as the passes care. A primitive may be of several kinds."""

    UNKNOWN = 0
    MATMUL = enum.auto()
    LAYOUT = enum.auto()  # only moves, copies or drops elements
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    DECISION = enum.auto()  # its result jumps when two elements change order

    LINEAR = enum.auto()  # its derivative needs no residuals
    SUM = enum.auto()
    PRODUCT = enum.auto()
    SELECTION = enum.auto()  # returns one of its operands, so rounding commutes with it
    COSTLY = enum.auto()  # XLA stores its result rather than compute it twice
    BOUNDED = enum.auto()  # its result and its derivative are both bounded
    PERIODIC = enum.auto()
    # The `remat` pass keeps it out of checkpoints: either a checkpoint policy must see it, or XLA
    # would not fuse its recomputation.
    NO_REMAT = enum.auto()

    CALL = enum.auto()  # its jaxprs are the model's own code, and inherit the policy
    PLAIN = enum.auto()  # a call that is equivalent to its body, and may be inlined
    REMAT = enum.auto()
    SOLVER = enum.auto()  # its jaxprs stay in fp32, by design
    KERNEL = enum.auto()  # its jaxprs are not touched, by design
    OPAQUE = enum.auto()  # mpjax cannot rewrite its matmuls, and warns about them
    SCALAR_BODY = enum.auto()  # its jaxpr only combines two elements


K = Kind
_TABLE = {
    K.MATMUL: "conv_general_dilated dot_general ragged_dot_general",
    K.LAYOUT | K.LINEAR: """
        broadcast_in_dim concatenate copy pad pvary reshape rev sharding_constraint slice split
        squeeze stack stop_gradient tile transpose unstack
    """,
    K.LAYOUT | K.NO_REMAT: "dynamic_slice dynamic_update_slice gather name reshard with_tangent",
    K.ELEMENTWISE: """
        abs and ceil complex eq floor ge gt integer_pow is_finite le lt ne normalise not
        one_minus_square or rem round sign square xor
    """,
    K.ELEMENTWISE | K.LINEAR: """
        cast convert_element_type half_cotangent half_sum iota neg reduce_precision rescale scale
    """,
    K.ELEMENTWISE | K.LINEAR | K.SUM: "add add_any sub",
    K.ELEMENTWISE | K.PRODUCT: "div mul",
    K.ELEMENTWISE | K.SELECTION: "clamp max min relu select_n",
    K.ELEMENTWISE | K.COSTLY: "exp exp2 expm1 log log1p log2 pow rsqrt sqrt",
    K.ELEMENTWISE | K.COSTLY | K.BOUNDED: "erf erfc logistic tanh",
    K.ELEMENTWISE | K.COSTLY | K.PERIODIC: "cos cospi sin sinpi",
    K.REDUCTION: "reduce_max reduce_min",
    K.REDUCTION | K.LINEAR: "reduce_sum",
    K.NO_REMAT: "reduce_window_max reduce_window_sum",
    K.DECISION: "approx_top_k argmax argmin sort top_k",
    K.CALL | K.PLAIN: "call closed_call eval_jaxpr jaxpr_call jit",
    K.CALL | K.REMAT: "remat2 RematTraced",
    K.CALL: """
        compute_on cond custom_jvp_call custom_vjp_call custom_vmap_call linear_call
        program_order remat_opt run_state scan shard_map while xla_metadata_call
    """,
    K.SOLVER: "custom_linear_solve",
    K.KERNEL: "core_map cudnn_fusion fused_call mpmd_map pallas_call run_scoped",
    # A composite's name promises a meaning, and a back end may put its own kernel in its place.
    K.OPAQUE: """
        call_exported call_hi_primitive composite custom_fusion custom_partitioning fusible
    """,
    K.SCALAR_BODY: """
        reduce reduce_window scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub
        select_and_scatter
    """,
}
KINDS = {name: kind for kind, names in _TABLE.items() for name in names.split()}


def name_of(eqn: JaxprEqn) -> str:
    """The primitive's name, or the class of a hijax primitive."""
    hijax = jax_internals.hijax_primitive(eqn)
    return eqn.primitive.name if hijax is None else type(hijax).__name__


def kind_of(eqn: JaxprEqn) -> Kind:
    kind = KINDS.get(eqn.primitive.name, Kind.UNKNOWN)
    return KINDS.get(name_of(eqn), kind) if kind is Kind.OPAQUE else kind


def moves(eqn: JaxprEqn) -> bool:
    """Whether each element of an equation's results is an element of one of its operands."""
    return is_a(eqn, Kind.LAYOUT) or eqn.primitive.name in ("scatter", "select_n")


def is_a(eqn: JaxprEqn | None, kinds: Kind) -> bool:
    """Whether an equation is of any of these kinds. `None`, a jaxpr's caller, gives `False`."""
    # Uses the bare integers, since enum flags are slow and every pass calls this on every equation.
    return eqn is not None and kind_of(eqn)._value_ & kinds._value_ != 0
