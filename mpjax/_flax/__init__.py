"""What concerns Linen and NNX together."""
