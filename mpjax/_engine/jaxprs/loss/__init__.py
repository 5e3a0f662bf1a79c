"""Following the tokens from an output layer to where its vocabulary is summed away."""
