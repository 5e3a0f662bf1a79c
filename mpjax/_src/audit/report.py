"""The result of `audit`.

Putting a report together.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from mpjax._src.audit import advice, display, probes, suggest
from mpjax._src.audit.advice import Diagnosis
from mpjax._src.audit.comparison import Choices, Loop
from mpjax._src.audit.non_finite import NonFinite
from mpjax._src.audit.probes import AttentionOutcome, PassOutcome
from mpjax._src.audit.program import Program, Subject
from mpjax._src.audit.search import rules_for
from mpjax._src.audit.sites import Row, float8_share, half_share, rows, underflows
from mpjax._src.audit.study import Study
from mpjax._src.call import callables
from mpjax._src.compat import jax_internals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_SHOWN = 12


class SavedBytes(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    with_policy: int
    without_policy: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found. Print it, or show it in a notebook.

    Attributes:
      verdict: whether to trust the conversion, and what to do next.
      output_error: the relative L2 error of the floating results against fp32, if there are any.
      gradient_error: that of the gradients, if the function returns a loss.
      differentiated: in words, the values with respect to which those gradients are taken.
      blamed: which of those two errors the rows' `error_share` divides up.
      advice: what to change, worst first, each with its `file:line`.
      first_non_finite: where a NaN or inf that reaches the results or gradients first arises.
      half_share: the share of the forward pass's matmul FLOPs in half or less, from 0 to 1.
      float8_share: the share of them in fp8.
      underflows: how many of the inputs and weights that the policy quantises become zero, and how
        many of them were not zero. It counts a tensor once for each matmul that reads it.
      overflows: the module paths, or source lines, that overflow, in order of execution.
      suggested_rules: rules for `with_policy` that cure the overflows.
      loss_scales: the lowest and highest loss scale that fit, if the function returns a loss.
      rows: the figures for each module or source line, in order of execution.
      loops: those that take another number of turns than in fp32.
      choices: for each `top_k`, `argmax` and `argmin`, the share of its indices that change.
      attention: under `attention=fused`, the `name` of each, and the `reason` if it is unfused.
        A fused one has the `form` of its mask, and on a CPU the `devices` that would fuse it.
      passes: where each of the engine's passes fired, and where it declined and why.
      saved_bytes: given shapes or a loss, what the backward pass keeps, `with_policy` and
        `without_policy`.
      has_values: false if `audit` was given shapes, and so measured nothing.
    """

    half_share: float
    overflows: list[str]
    suggested_rules: dict[str, str]
    advice: list[str]
    loss_scales: tuple[float, float] | None
    rows: list[Row]
    attention: list[AttentionOutcome] = dataclasses.field(default_factory=list)
    verdict: str = ""
    output_error: float | None = None
    gradient_error: float | None = None
    blamed: Literal["output", "gradient"] | None = None
    first_non_finite: NonFinite | None = None
    loops: list[Loop] = dataclasses.field(default_factory=list)
    choices: list[Choices] = dataclasses.field(default_factory=list)
    passes: list[PassOutcome] = dataclasses.field(default_factory=list)
    saved_bytes: SavedBytes | None = None
    has_values: bool = True
    float8_share: float = 0.0
    differentiated: str | None = None
    underflows: tuple[int, int] = (0, 0)
    search: dataclasses.InitVar[Callable[[float], dict[str, str]] | None] = None

    def __post_init__(self, search: Callable[[float], dict[str, str]] | None) -> None:
        vars(self)["_search"] = search

    def rules_for(self, tolerance: float) -> dict[str, str]:
        """Few rules for `with_policy`, with few FLOPs, that bring both errors within `tolerance`.

        They are checked by running the audited call with them, on the same arguments. If the model
        has rules already, give it `new | old | new`, in which the new ones come first and win.

        Raises:
          ValueError: if no rules can do it. The message says what can.
        """
        if (search := vars(self).get("_search")) is None:
            raise ValueError("A copied or pickled report has no model to run. Call audit again.")
        return search(tolerance)

    def table(self, max_rows: int | None = _SHOWN) -> str:
        """The text that `print` shows. `max_rows=None` shows every row, and the passes."""
        return display.as_text(self, max_rows)

    def to_dict(self) -> dict[str, Any]:
        """Strings, numbers, lists and dicts, valid as JSON. An infinite figure becomes `None`."""
        return _plain(dataclasses.asdict(self))

    def plot(self, ax: "Axes | None" = None) -> "Figure | SubFigure":
        """Draws each module's magnitudes and its share of the error; returns the figure."""
        if not self.has_values:
            raise ValueError("The plot shows values, so audit arrays in place of shapes.")
        return display.draw(self, ax)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return display.as_html(self, _SHOWN)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_search"}

    def __setstate__(self, state: dict[str, object]) -> None:
        # One from an earlier release lacks some fields.
        vars(self).update(vars(Report(0, [], {}, [], None, [])), **state)


def _plain(value: object) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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
    callables.require_function(fn, "audit")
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
        half_share=half_share(sites),
        float8_share=float8_share(sites),
        underflows=underflows(sites),
        overflows=study.overflows,
        suggested_rules=suggest.against_overflow(sites),
        attention=probes.of_attention(study.notes),
        passes=probes.of_passes(study.notes),
        saved_bytes=_saved_bytes(real, subject.marked) if is_for_training else None,
        differentiated=subject.differentiated if has_gradients else None,
        search=functools.partial(rules_for, subject),
        **(_from_shapes(study) if subject.is_abstract else _from_values(subject, study, real)),
    )


def _from_shapes(study: Study) -> dict[str, Any]:
    verdict = "Only shapes were given. Audit real arrays to see errors and overflows."
    return {
        "verdict": f"{verdict} {advice.shortfall(study.sites) or ''}".strip(),
        "has_values": False,
        "advice": advice.advice(study.sites),
        "loss_scales": None,
        "rows": rows(study.sites, {}),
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
        "rows": rows(study.sites, diagnosis.blame.shares()),
    }


def _saved_bytes(real: Program, plain: Program) -> SavedBytes | None:
    try:
        sizes = SavedBytes(real.saved_bytes(), plain.saved_bytes())
    except (ValueError, NotImplementedError):  # it has no backward pass
        return None
    return sizes if any(sizes) else None
