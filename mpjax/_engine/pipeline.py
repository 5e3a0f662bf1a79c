"""The passes, in order. Each sees a jaxpr with its calls inlined and its spellings normal."""

from mpjax._engine.passes import (
    attention,
    bodies,
    boundaries,
    caches,
    cotangents,
    loop_weights,
    loss,
    masks_in_calls,
    matmuls,
    pools,
    precision,
    quantize,
    remat,
    repeats,
    selections,
    softmax,
    stacks,
    streams,
    sums,
)
from mpjax._engine.walk import Pass

PASSES: tuple[Pass, ...] = (
    precision.run,  # fp32 matmuls ask for real fp32
    masks_in_calls.run,  # a mask is made where attention reads it
    attention.run,  # attention runs as one kernel, if the policy asks for that
    loss.run,  # an output layer and its loss run in chunks, if the policy asks for that
    caches.run,  # half state is updated in half
    sums.run,  # the cotangents of half weights are summed in fp32
    stacks.run,  # a stack of half weights is widened one layer at a time
    repeats.run,  # nearest-neighbour resizing is a broadcast
    boundaries.run,  # activations cross loops and checkpoints in half
    streams.run,  # activations wait for their skip connections in half
    selections.run,  # ReLU works on half values
    pools.run,  # a max pool is written so that it can be recomputed
    softmax.run,  # attention keeps its weights, and not its scores
    cotangents.run,  # the cotangent before an activation function is stored in half
    bodies.run,  # all of these passes, on each nested jaxpr and derivative rule
    quantize.run,  # wide layers run in fp8, if the policy asks for that
    matmuls.run,  # matmuls read and write half values
    loop_weights.run,  # a recurrent weight's gradient is one matmul after the loop
    remat.run,  # the arithmetic between matmuls is recomputed, and not saved
)
