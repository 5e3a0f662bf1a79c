"""`loss=fused`: running an output layer and its loss in chunks of tokens.

The full array of logits then never exists. The pass has no list of known losses. Any equations
qualify that treat each token independently, up to the reduction over the vocabulary.

- `tokens` says which dimensions of an array index tokens, and which primitives do not mix tokens.
- `following` turns equations on all tokens into a function of one token.
- `logsumexp` gives that function both reductions of a softmax in one pass.
- `matching` finds output layers, and decides which later equations go into that function.
- `rewrite` is the pass.
- `chunks` is the primitive that runs the output layers and the per-token function in a loop.

Inside a chunk everything is fp32 but the matmul's operands, so a model's cast of its logits to half
is left out. The layer's gradient is summed over the chunks in fp32.

A layer that does not qualify runs exactly as it does without the option. The reasons are in
`rewrite._obstacle`, `rewrite._no_gain` and each `Declined`. The layer and its loss may be inside
one loop, branch or checkpoint, but not on two sides of one. The exception is a checkpoint that
takes the logits and gives a result for each token.
"""
