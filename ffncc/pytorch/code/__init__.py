"""The model's own code: copying it, tracing it, and patching a stand-in over it.

This is the lowest layer. It knows modules and tensors, and nothing of graphs or kernels.
"""
