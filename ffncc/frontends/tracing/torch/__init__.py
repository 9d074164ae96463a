"""The proxy for PyTorch tensors, the tracer for PyTorch code, and its table of operators."""
