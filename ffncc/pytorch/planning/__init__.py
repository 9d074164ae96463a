"""Chooses and checks the kernels for the places that were found, which may take runs of the model.

It may use `finding`, `running` and what lies below them. It takes off every patch that it puts on.
"""
