"""Mixed-precision training for JAX: one call converts an unedited model."""

from mpjax._src.api import autocast, full_precision, policy_of, with_policy
from mpjax._src.audit.non_finite import NonFinite
from mpjax._src.audit.report import Report, audit
from mpjax._src.audit.sites import Row
from mpjax._src.grad import grad, value_and_grad
from mpjax._src.inference.frozen import Frozen, for_inference
from mpjax._src.optim.accumulation import AccumulationState
from mpjax._src.optim.compact import CompactState, with_compact_state
from mpjax._src.optim.loss_scaling import with_loss_scaling
from mpjax._src.optim.master import with_master_weights
from mpjax._src.optim.optimizer import optimizer
from mpjax._src.optim.states import LossScalingState, ScalingMetrics, scaling_metrics
from mpjax._src.optim.weights import MasterWeightsState, StochasticWeightsState, master_weights
from mpjax._src.pickles import _restore_v1  # noqa: F401 (pickles call it by this name)
from mpjax._src.policy import PolicyLike, get_policy

__all__ = [
    "AccumulationState",
    "CompactState",
    "Frozen",
    "LossScalingState",
    "MasterWeightsState",
    "NonFinite",
    "PolicyLike",
    "Report",
    "Row",
    "ScalingMetrics",
    "StochasticWeightsState",
    "audit",
    "autocast",
    "for_inference",
    "full_precision",
    "get_policy",
    "grad",
    "master_weights",
    "optimizer",
    "policy_of",
    "scaling_metrics",
    "value_and_grad",
    "with_compact_state",
    "with_loss_scaling",
    "with_master_weights",
    "with_policy",
]
