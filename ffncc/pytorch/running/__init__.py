"""Runs each call of a replaced block, from the patched method to the kernel.

It may use `watching`, `weights` and `code`. Each line here costs time for every generated token.
"""
