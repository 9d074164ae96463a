"""Copies and traces the model's own code, and patches a stand-in over it.

This is the lowest layer. It knows modules and tensors, and nothing of graphs or kernels.
"""
