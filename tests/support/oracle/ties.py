"""Making two programs that differ by fp32's own rounding round to half alike.

A value beside a tie may round either way, and later layers spread that one spacing over whole
arrays. An allowance for it would also allow a rounding that should not be there.
"""

import collections
import itertools

import numpy as np

NEAR = 2.0**-17  # a few dozen fp32 spacings, and 1/128 of fp16's


class Ties:
    """One run passes what it narrows through `record`, and then another through `follow`."""

    def __init__(self):
        self._by_size, self._sorted = collections.defaultdict(list), None

    def record(self, x):
        self._by_size[x.size].append(x.ravel())
        return x

    def follow(self, x):
        """Each element becomes a recorded one, if only fp32's rounding parts them.

        They are matched by value, since the two runs need not have the same equations.
        """
        if not x.size:
            return x
        flat = x.ravel()
        # A sum that cancels is as uncertain as its terms are.
        reach = NEAR * (abs(flat) + np.median(abs(flat)))
        if twins := self._by_size.get(x.size):
            step = x.size // 64 | 1
            twin = max(twins, key=lambda y: (abs(y[::step] - flat[::step]) <= reach[::step]).sum())
            if (abs(twin - flat) <= reach).all():
                return twin.reshape(x.shape)
        nearest = self._nearest(flat)
        is_half = flat.view(np.uint32) % 2**13 == 0  # the other run may not round it again
        return np.where((abs(nearest - flat) <= reach) & ~is_half, nearest, flat).reshape(x.shape)

    def _nearest(self, x):
        if self._sorted is None:
            values = np.concatenate([np.float32([0, 1]), *itertools.chain(*self._by_size.values())])
            self._sorted = np.unique(values[np.isfinite(values)])
        place = np.searchsorted(self._sorted, x).clip(1, len(self._sorted) - 1)
        below, above = self._sorted[place - 1], self._sorted[place]
        return np.where(x - below < above - x, below, above)
