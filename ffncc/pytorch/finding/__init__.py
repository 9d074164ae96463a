"""Finds the places in a model where a kernel can go, and the graph of each.

It may use `watching`, `weights` and `code`. It builds no kernel, and never changes the model.
"""
