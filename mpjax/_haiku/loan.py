"""Keeping a running transform valid across a trace that Haiku does not know of."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import haiku as hk

from mpjax import _objects
from mpjax._compat import haiku_internals
from mpjax._frameworks import Loan


class FrameLoan(Loan):
    """For `autocast` inside a transform, where the call may add parameters, state and names."""

    def __init__(self) -> None:
        self._variables = haiku_internals.variables()
        self._before = _objects.Snapshot([self._variables, haiku_internals.names_taken()])
        self._first_keys = hk.maybe_get_rng_sequence_state()
        self._last_keys = [self._first_keys]

    def running(self) -> AbstractContextManager[object]:
        return haiku_internals.allowing_this_trace()

    def collect(self, returned: Callable[[object, object], object]) -> object:
        self._last_keys[0] = hk.maybe_get_rng_sequence_state()
        return [self._variables, self._last_keys]

    def take_back(self) -> None:
        if self._last_keys[0] is not None:
            hk.replace_rng_sequence_state(self._last_keys[0])

    def roll_back(self) -> None:
        self._before.restore()
        self._last_keys[0] = self._first_keys
        self.take_back()
