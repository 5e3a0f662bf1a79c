"""JAX's common primitives in NumPy. Each takes an equation's operands and parameters."""

import numpy as np
from scipy import special


def _broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot_general(lhs, rhs, *, dimension_numbers, **_):
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    left = list(range(lhs.ndim))
    right = [shared.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim)]
    free = [axis for axis in left + right if axis not in shared.values()]
    return np.einsum(lhs, left, rhs, right, [*lhs_batch, *free])


def _iota(*, shape, dimension, **_):
    return np.indices(shape)[dimension]


def _reshape(x, *, new_sizes, dimensions, **_):
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x, *, start_indices, limit_indices, strides, **_):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x, value, *, padding_config, **_):
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (interior + 1)
        size = low + high + len(x) + interior * max(len(x) - 1, 0)
        kept = (places >= 0) & (places < size)
        padded = np.full((size, *x.shape[1:]), value)
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


def _convolution(lhs, rhs, *, dimension_numbers, feature_group_count, batch_group_count, **window):
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    lhs, rhs = lhs.transpose(lhs_spec), rhs.transpose(rhs_spec)  # (n, i, ...), (o, i, ...)
    edges = zip(window["padding"], window["lhs_dilation"], strict=True)
    config = [(0, 0, 0)] * 2 + [(low, high, gap - 1) for (low, high), gap in edges]
    lhs = _pad(lhs, lhs.dtype.type(0), padding_config=config)
    spans = (np.array(rhs.shape[2:]) - 1) * window["rhs_dilation"] + 1
    patches = np.lib.stride_tricks.sliding_window_view(lhs, spans, range(2, lhs.ndim))
    steps = (1, 1, *window["window_strides"], *window["rhs_dilation"])
    patches = patches[tuple(slice(None, None, step) for step in steps)]
    groups = feature_group_count * batch_group_count
    parts = np.split(patches, groups, 1 if feature_group_count > 1 else 0)
    summed = [1, *range(lhs.ndim, patches.ndim)], range(1, rhs.ndim)
    results = [
        np.tensordot(*pair, summed) for pair in zip(parts, np.split(rhs, groups), strict=True)
    ]
    return np.moveaxis(np.concatenate(results, -1), -1, 1).transpose(np.argsort(out_spec))


def _reduce_precision(x, *, exponent_bits, mantissa_bits):
    fraction, exponent = np.frexp(x)
    x = np.ldexp(np.round(np.ldexp(fraction, mantissa_bits + 1)), exponent - mantissa_bits - 1)
    largest = 2 ** (exponent_bits - 1)
    size = np.abs(x, dtype=np.float64)
    return np.where(size >= 2.0**largest, x * np.inf, x * (size >= 2.0 ** (2 - largest)))


def _divide(x, y):
    return x / y if x.dtype.kind == "f" else np.trunc(x / y)


def _elementwise(function):
    return lambda *operands, **_: function(*operands)


def _reduction(function, **options):
    return lambda x, *, axes, **_: function(x, tuple(axes), **options)


_ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert_element_type": np.asarray,  # every result is cast to its declared type
    "cos": np.cos,
    "div": _divide,
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "name": np.asarray,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "or": np.bitwise_or,
    "pvary": np.asarray,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
    "view": np.asarray,  # a stored fp16 value is held as a plain one
}
IN_NUMPY = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "integer_pow": lambda x, *, y, **_: x**y,
    "iota": _iota,
    "optimization_barrier": lambda *xs, **_: xs,
    "pad": _pad,
    "psum_invariant": lambda x, **_: x,  # only a mesh of one device is interpreted
    "pmax": lambda x, **_: x,
    "reduce_and": _reduction(np.all),
    "reduce_max": _reduction(np.max),
    "reduce_or": _reduction(np.any),
    "reduce_precision": _reduce_precision,
    "reduce_sum": _reduction(np.sum),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions, **_: x.squeeze(dimensions),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
