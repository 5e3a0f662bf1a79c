"""scikit-learn's handwritten digits, and a small ResNet for them in Linen and in NNX.

The models know nothing of mixed precision.
"""

import flax.linen as nn
import numpy as np
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

BATCH = 64
STAGES = ((16, 1), (32, 2))  # (features, stride)


def load():
    """Returns (images, labels) for training and for evaluation."""
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    x, test_x, y, test_y = train_test_split(
        images,
        digits.target.astype(np.int32),
        test_size=0.25,
        random_state=0,
        stratify=digits.target,
    )
    return (x, y), (test_x, test_y)


def batches(x, y, seed):
    order = np.random.default_rng(seed).permutation(len(x))
    for start in range(0, len(x) - BATCH + 1, BATCH):
        yield x[order[start : start + BATCH]], y[order[start : start + BATCH]]


class ResNet(nn.Module):
    dtype: object = None  # only for the benchmark's comparison with converting by hand

    @nn.compact
    def __call__(self, x, train=False):
        def conv_norm(x, features, size=3, stride=1):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=self.dtype)(x)

        x = nn.relu(conv_norm(x, 16))
        for features, stride in STAGES:
            y = conv_norm(nn.relu(conv_norm(x, features, 3, stride)), features)
            x = nn.relu(y + (x if stride == 1 else conv_norm(x, features, 1, stride)))
        return nn.Dense(10, dtype=self.dtype, name="head")(x.mean((1, 2)))


def _conv_norm(inputs, features, size, stride, rngs):
    return nnx.Sequential(
        nnx.Conv(inputs, features, (size, size), stride, use_bias=False, rngs=rngs),
        nnx.BatchNorm(features, momentum=0.9, rngs=rngs),
    )


class NNXBlock(nnx.Module):
    def __init__(self, inputs, features, stride, rngs):
        self.first = _conv_norm(inputs, features, 3, stride, rngs)
        self.second = _conv_norm(features, features, 3, 1, rngs)
        self.skip = nnx.identity if stride == 1 else _conv_norm(inputs, features, 1, stride, rngs)

    def __call__(self, x):
        return nnx.relu(self.second(nnx.relu(self.first(x))) + self.skip(x))


class NNXResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = _conv_norm(1, 16, 3, 1, rngs)
        self.blocks = nnx.Sequential(*(NNXBlock(16, *stage, rngs) for stage in STAGES))
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.blocks(nnx.relu(self.stem(x))).mean((1, 2)))
