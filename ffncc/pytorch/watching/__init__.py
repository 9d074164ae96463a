"""Notices when the Python state that a block's code read has changed.

It may use `code`. It only reads the model, and leaves the values of tensors to `weights`.
"""
