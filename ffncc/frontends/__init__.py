"""Frontends: a spec, a checkpoint or an ONNX file becomes a graph."""
