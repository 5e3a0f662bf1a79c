"""The machinery that applies passes to jaxprs. The passes themselves are elsewhere.

- `editor` runs a list of passes, and collects each one's changes and notes.
- `replacement` builds the equations of one change, and checks that no rule is broken.
- `eager` runs the result outside any transformation.
"""
