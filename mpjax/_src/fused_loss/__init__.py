"""`loss=fused`: running an output layer and its loss in chunks of tokens.

The full array of logits then never exists. The pass has no list of known losses. Any equations
qualify that treat each token independently, up to the reduction over the vocabulary.

- `tokens` says which dimensions of an array index tokens, and which primitives do not mix tokens.
- `following` turns equations on all tokens into a function of one token.
- `logsumexp` gives that function both reductions of a softmax in one pass.
- `matching` finds output layers, and decides which later equations go into that function.
- `rewrite` is the pass.
- `chunks` is the primitive that runs the output layers and the per-token function in a loop.
"""
