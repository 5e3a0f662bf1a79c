"""The private names of optax that mpjax uses."""

import traceback
from collections.abc import Iterator

import optax
from optax._src.transform import ScaleByRmsWithCountState
from optax.transforms import _combining

__all__ = ["ScaleByRmsWithCountState", "places_in_running_chains"]

# The modules of transformations that rewrite the updates of the optimizer inside them.
_WITH_OWN_WEIGHTS = optax.lookahead.__module__, optax.contrib.schedule_free.__module__


def places_in_running_chains() -> Iterator[tuple[bool, bool]]:
    """For each optax chain that is calling us: whether it has steps before this one, and after it.

    A chain tells its steps nothing, so this reads the loops of `chain` and `named_chain` off the
    call stack. `lookahead` and `schedule_free` count as chains with a later step.
    """
    running = None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in _WITH_OWN_WEIGHTS:
            yield False, True
        if frame.f_globals is not vars(_combining):
            continue
        names = frame.f_locals
        running = names.get("fn", names.get("tx", running))  # `chain` may loop in an inner frame
        named = [tx for _, tx in names["transforms"]] if "name" in names else ()
        steps = names.get("init_fns") or names.get("update_fns") or named
        if steps and any(step is running for step in steps):
            yield steps[0] is not running, steps[-1] is not running
