"""Real text with no download: the pages of Python's language reference that ship with it."""

from pydoc_data.topics import topics

import numpy as np


def load():
    # Some topics repeat others' paragraphs, which would leak into the held-out part.
    paragraphs = (" ".join(p.split()) for page in topics.values() for p in page.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def characters():
    """ASCII codes for training and for evaluation."""
    codes = np.frombuffer(load().encode("ascii", "ignore"), np.uint8).astype(np.int32)
    return np.split(codes, [len(codes) * 9 // 10])


def batch(tokens, rng, size, length):
    """Random windows, and the tokens that follow each position."""
    windows = tokens[rng.integers(0, len(tokens) - length, (size, 1)) + np.arange(length + 1)]
    return windows[:, :-1], windows[:, 1:]
