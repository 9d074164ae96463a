"""The tracer for NumPy code, and its table of operators."""
