"""The runs of a kernel that one attention takes: one, unless a mask covers some rows whole.

Such a row attends to keys that the kernel would skip. Mostly it gives the mean of the values. The
others take another run without the window, but only in a step that has them, and in the backward
pass only if the loss reads them.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mpjax._dtypes import FLOAT32
from mpjax._engine.primitives.attention import unfused
from mpjax._engine.primitives.attention.kernels import Kernel
from mpjax._engine.primitives.attention.operands import (
    LEFT_OUT,
    Attention,
    KernelMask,
    Scores,
    Window,
    for_each_query,
)
from mpjax._engine.primitives.define import to


class _Rerun(NamedTuple):
    rows: Array
    attention: Attention
    mask: KernelMask


def _reruns(attention: Attention, mask: KernelMask) -> Iterator[_Rerun]:
    unlimited = dataclasses.replace(attention, window=Window())
    if mask.strays is not None:
        yield _Rerun(mask.strays, unlimited, mask._replace(strays=None))
    if mask.empty is not None and attention.when_empty is not Scores.REPLACED:
        lost = mask.empty if attention.when_empty is Scores.LOST else None
        yield _Rerun(mask.empty, unlimited, KernelMask(lost=lost))


def _lost_in_first_run(mask: KernelMask) -> Array | None:
    return None if mask.lost is None or mask.strays is not None else for_each_query(mask.lost)


def forward(
    kernel: Kernel,
    attention: Attention,
    saves: bool,
    query: Array,
    key: Array,
    value: Array,
    mask: KernelMask,
) -> list[Array]:
    """Only if it `saves` is the second result a logsumexp, and then only for `backward` to read."""
    lost = _lost_in_first_run(mask)
    seen = query if lost is None else jnp.where(lost, 0, query)
    result, logsumexp = kernel.forward(attention, saves, seen, key, value, mask)

    def again(rerun: _Rerun, result: Array) -> Array:
        more, _ = forward(kernel, rerun.attention, False, query, key, value, rerun.mask)
        return jnp.where(for_each_query(rerun.rows), more, result)

    is_even = attention.when_empty is not Scores.SHIFTED
    for rerun in _reruns(attention, mask._replace(empty=None) if is_even else mask):
        result = lax.cond(rerun.rows.any(), functools.partial(again, rerun), lambda x: x, result)
    if mask.empty is not None and is_even:
        mean = to(value.mean(-3, FLOAT32, keepdims=True), value.dtype)
        result = jnp.where(for_each_query(mask.empty), mean[..., None, :], result)
    for rows in (mask.empty, mask.strays):
        logsumexp = logsumexp if rows is None else jnp.where(rows[..., 0], LEFT_OUT, logsumexp)
    return [result, logsumexp]


def backward(
    kernel: Kernel, attention: Attention, of_bias: bool, mask: KernelMask, *arrays: Array
) -> list[Array]:
    query, key, value, *_, cotangent = arrays
    if of_bias and mask.dense is not None and math.prod(mask.dense.shape[:-4]) > 1:
        return unfused.backward(attention, of_bias, mask, *arrays)  # cuDNN may not have it
    lost = _lost_in_first_run(mask)
    seen = query if lost is None else jnp.where(lost, 0, query)
    gradients = kernel.backward(attention, of_bias, mask, seen, *arrays[1:])

    def of_lost_rows(rows: Array, of_keys: Array) -> Array:
        """Of the gradients, only the keys' notices a query of zero. This run has keys of zero."""
        inputs, rest = (query, jnp.zeros_like(key), value), mask._replace(lost=None)
        saved = forward(kernel, attention, True, *inputs, rest)
        own = jnp.where(rows, cotangent, 0)
        return of_keys + kernel.backward(attention, False, rest, *inputs, *saved, own)[1]

    def again(rerun: _Rerun, gradients: list[Array]) -> list[Array]:
        saved = forward(kernel, rerun.attention, True, query, key, value, rerun.mask)
        own = jnp.where(for_each_query(rerun.rows), cotangent, 0)
        more = backward(kernel, rerun.attention, of_bias, rerun.mask, *arrays[:3], *saved, own)
        return [total + part for total, part in zip(gradients, more, strict=True)]

    def are_read(rows: Array) -> Array:
        return (rows & (cotangent != 0)).any()

    if lost is not None:
        add = functools.partial(of_lost_rows, lost)
        gradients[1] = lax.cond(are_read(lost), add, lambda x: x, gradients[1])
    for rerun in _reruns(attention, mask):
        is_needed = are_read(for_each_query(rerun.rows))
        gradients = lax.cond(is_needed, functools.partial(again, rerun), lambda x: x, gradients)
    if mask.empty is not None and attention.when_empty is Scores.REPLACED:
        total = jnp.where(for_each_query(mask.empty), cotangent, 0).sum((-4, -2), FLOAT32)
        share = total[..., None, :, :] / value.shape[-3]
        gradients[2] = to(to(gradients[2], FLOAT32) + share, value.dtype)
    return gradients
