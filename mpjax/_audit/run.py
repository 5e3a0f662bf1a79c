"""Putting a report together."""

import functools
from collections.abc import Callable
from typing import Any

from mpjax import _callables
from mpjax._audit import coverage, findings, outcomes, search, suggest
from mpjax._audit.diagnosis import Diagnosis
from mpjax._audit.program import Program, Subject
from mpjax._audit.report import Report, SavedBytes
from mpjax._audit.study import Study
from mpjax._compat import jax_internals


def audit(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Reports how far `fn(*args, **kwargs)` is from fp32 under its policies, and what to change.

    `fn` should call a model or function that carries a policy. It is run several times, as it
    really runs and in fp32, and no model or state is changed. If it returns a scalar loss, alone
    or first in a tuple, the gradients are measured too. Given `jax.ShapeDtypeStruct`s, nothing is
    run, and the report has what needs no values.

    >>> model = mpjax.with_policy(nn.Sequential([nn.Dense(4)]), "mixed_float16")
    >>> x = jnp.full((2, 4), 1e5)
    >>> report = audit(model.apply, model.init(jax.random.key(0), x), x)
    >>> report.overflows, report.suggested_rules
    (['layers_0'], {'layers_0': 'float32'})
    """
    _callables.require_function(fn, "audit")
    if not jax_internals.is_eager():
        raise TypeError(
            "audit measures real values, so it cannot run under jax.jit, jax.grad or jax.vmap. "
            "Call it outside them, and pass it the transformed function."
        )
    subject = Subject(fn, args, kwargs)
    study, real = Study(subject), subject.converted()
    sites = study.sites
    is_for_training = subject.is_abstract or subject.marked.has_loss
    has_gradients = not subject.is_abstract and "gradient" in study.references
    return Report(
        half_share=findings.half_share(sites),
        float8_share=findings.float8_share(sites),
        underflows=findings.underflows(sites),
        overflows=study.overflows,
        suggested_rules=suggest.against_overflow(sites),
        attention=outcomes.of_attention(study.notes),
        passes=outcomes.of_passes(study.notes),
        saved_bytes=_saved_bytes(real, subject.marked) if is_for_training else None,
        differentiated=subject.differentiated if has_gradients else None,
        search=functools.partial(search.rules_for, subject),
        **(_from_shapes(study) if subject.is_abstract else _from_values(subject, study, real)),
    )


def _from_shapes(study: Study) -> dict[str, Any]:
    verdict = "Only shapes were given. Audit real arrays to see errors and overflows."
    return {
        "verdict": f"{verdict} {coverage.shortfall(study.sites) or ''}".strip(),
        "has_values": False,
        "advice": coverage.advice(study.sites),
        "loss_scales": None,
        "rows": findings.rows(study.sites, {}),
    }


def _from_values(subject: Subject, study: Study, real: Program) -> dict[str, Any]:
    diagnosis = Diagnosis(subject, study, found := study.compare(real))
    first = diagnosis.first_non_finite
    return {
        "verdict": diagnosis.verdict(),
        "output_error": found["output"].error,
        "gradient_error": found["gradient"].error if "gradient" in found else None,
        "blamed": diagnosis.blamed,
        "first_non_finite": first,
        "loops": diagnosis.loops,
        "choices": found["output"].choices,
        "advice": diagnosis.advice(),
        "loss_scales": None if first and first.in_float32 else study.loss_scales,
        "rows": findings.rows(study.sites, diagnosis.blame.shares()),
    }


def _saved_bytes(real: Program, plain: Program) -> SavedBytes | None:
    try:
        sizes = SavedBytes(real.saved_bytes(), plain.saved_bytes())
    except (ValueError, NotImplementedError):  # it has no backward pass
        return None
    return sizes if any(sizes) else None
