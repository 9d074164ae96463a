"""Reads a model's parameters, keeps their values once they are packed, and notices writes to them.

All that looks into a tensor's storage or the process's memory belongs here. It may use `code`.
"""
