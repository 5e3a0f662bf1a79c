"""Mixed-precision training for JAX: one call converts an unedited model."""

from mpjax._audit.findings import Row
from mpjax._audit.non_finite import NonFinite
from mpjax._audit.report import Report
from mpjax._audit.run import audit
from mpjax._functions import autocast, full_precision
from mpjax._gradients import grad, value_and_grad
from mpjax._inference.freeze import for_inference
from mpjax._inference.frozen import Frozen
from mpjax._modules import policy_of, with_policy
from mpjax._policy import PolicyLike, get_policy
from mpjax._scaling.compact.transform import CompactState, with_compact_state
from mpjax._scaling.master.state import MasterWeightsState, master_weights
from mpjax._scaling.master.transform import with_master_weights
from mpjax._scaling.state import LossScalingState, ScalingMetrics, scaling_metrics
from mpjax._scaling.transform import with_loss_scaling

__all__ = [
    "CompactState",
    "Frozen",
    "LossScalingState",
    "MasterWeightsState",
    "NonFinite",
    "PolicyLike",
    "Report",
    "Row",
    "ScalingMetrics",
    "audit",
    "autocast",
    "for_inference",
    "full_precision",
    "get_policy",
    "grad",
    "master_weights",
    "policy_of",
    "scaling_metrics",
    "value_and_grad",
    "with_compact_state",
    "with_loss_scaling",
    "with_master_weights",
    "with_policy",
]
