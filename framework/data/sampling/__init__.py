"""The order of the data and its division among ranks, in NumPy only."""
