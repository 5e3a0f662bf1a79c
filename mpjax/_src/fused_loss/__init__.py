"""`loss=fused`: running an output layer and its loss in chunks of tokens.

The logits then never exist whole. No loss is known here: any equations qualify that treat each
token by itself, up to where the vocabulary is summed away.

- `tokens` says where an array has its tokens, and which primitives keep tokens apart.
- `following` iterations equations on all tokens into a function of one token.
- `matching` finds output layers, and how far after them that function reaches.
- `rewrite` is the pass.
- `chunks` is the primitive that runs the output layers and that function in a loop.
"""
