"""The code that the two hosts, PyTorch and ONNX Runtime, share to accelerate a whole model."""
