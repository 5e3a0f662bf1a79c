"""What is known of each value: where it comes from, and where it goes."""

import enum
import functools
import operator
from collections.abc import Iterable
from typing import TypeVar

from mpjax._dtypes import BFLOAT16, FLOAT16


class Role(enum.Flag):
    """Where a value comes from. `roles.py` works it out, from the inputs forwards."""

    CONSTANT = 0
    # Its ancestors, of any size.
    PARAMETERS = enum.auto()
    DATA = enum.auto()  # an input that is not known to be a parameter
    LAYERS = enum.auto()  # a matmul, or a look-up in a table
    # What its elements hold.
    COMBINED = enum.auto()  # arithmetic on several arrays, since the last layer
    STATISTIC = enum.auto()  # a reduction's result
    ROUNDED = enum.auto()  # a half matmul's result, and so its rounding error
    EMBEDDED = enum.auto()  # rows of a table that is known to be a parameter
    UNFIT = enum.auto()  # an input as it came, or a constant that fp16 cannot hold: a mask's fill
    WIDE = enum.auto()  # a result of an fp32 rule or island
    HELD_IN_BFLOAT16 = enum.auto()  # elements of half state, which have only been moved
    HELD_IN_FLOAT16 = enum.auto()
    # It is no constant of a scan around it. JAX hoists what is computed from such constants alone,
    # and a second derivative then sums its cotangent over the turns. So that must be fp32.
    PER_TURN = enum.auto()

    @property
    def ancestry(self) -> "Role":
        return self & (Role.PARAMETERS | Role.DATA | Role.LAYERS)

    @property
    def is_parameter(self) -> bool:
        """Computed from parameters alone."""
        return Role.PARAMETERS in self and Role.DATA not in self

    @property
    def is_activation(self) -> bool:
        return Role.DATA in self and Role.LAYERS in self

    @property
    def is_shared(self) -> bool:
        """Whether its cotangent is a sum over all examples, or over the turns of a scan."""
        return self.is_parameter or (Role.DATA in self and Role.PER_TURN not in self)


INPUT = Role.DATA | Role.PER_TURN
HELD_IN = {BFLOAT16: Role.HELD_IN_BFLOAT16, FLOAT16: Role.HELD_IN_FLOAT16}
FROM_STATE = Role.HELD_IN_BFLOAT16 | Role.HELD_IN_FLOAT16


class Use(enum.Flag):
    """Where a value goes. `uses.py` works it out, from the outputs backwards."""

    NONE = 0
    # How it is read, after any change of layout.
    AS_BFLOAT16 = enum.auto()
    AS_FLOAT16 = enum.auto()
    AS_FLOAT32 = enum.auto()
    BY_FLOAT32_REGION = enum.auto()
    # The state or output that it becomes, by moves alone.
    STORED_IN_BFLOAT16 = enum.auto()
    STORED_IN_FLOAT16 = enum.auto()
    # What it becomes in a loop, by moves alone.
    CARRY = enum.auto()
    RUNNING_SUM = enum.auto()  # by arithmetic too, a carry whose cotangent sums over the turns
    # What it reaches before any matmul.
    DECISION = enum.auto()  # a top_k, argmax or sort
    INDEX = enum.auto()  # a cast to an integer
    PHASE = enum.auto()  # a sine or cosine
    LOGITS = enum.auto()  # a softmax, for which it may hold a mask
    SOFTMAX = enum.auto()  # a softmax, after any steps on each element, such as a cap
    SCALED = enum.auto()  # a factor that is the same along its rows, and not close to 1
    UNSCALED = enum.auto()  # anything else, before such a factor
    # What it reaches in the end.
    MATMUL = enum.auto()
    LAYER = enum.auto()  # a matmul that does more than sum it with some weights


READINGS = Use.AS_BFLOAT16 | Use.AS_FLOAT16 | Use.AS_FLOAT32
STORED_IN = {BFLOAT16: Use.STORED_IN_BFLOAT16, FLOAT16: Use.STORED_IN_FLOAT16}
STORES = Use.STORED_IN_BFLOAT16 | Use.STORED_IN_FLOAT16
OUTPUT = Use.AS_FLOAT32 | Use.UNSCALED


Flags = TypeVar("Flags", Role, Use)


def union(some: Iterable[Flags], start: Flags) -> Flags:
    return functools.reduce(operator.or_, some, start)
