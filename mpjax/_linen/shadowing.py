"""Changing a bound module or its scope, which `apply` made, for the length of one call."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def shadowing(bound: object, **attributes: object) -> Iterator[None]:
    own = vars(bound)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
