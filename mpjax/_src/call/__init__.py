"""What happens to arguments, mutable state and results where a policy begins and ends.

- `tracing`: traces the outermost call, has it converted, and writes its changes back.
- `arguments`: runs a function in a policy's region, on upcast copies of its arguments.
- `upcasting`: decides which half arrays a model sees as fp32, and retries a trace that fails.
- `callables`: checks the functions that users pass, and wraps them and callable pytrees.
- `whole_loss`: traces a loss function with its model, for the options that must see both.
"""
