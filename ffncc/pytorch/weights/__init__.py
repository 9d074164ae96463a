"""Reading a model's parameters, keeping their values once they are packed, and noticing writes to them.

All that looks into a tensor's storage or the process's memory belongs here. It may use `code`.
"""
