"""The runtime, which loads and runs compiled code. Nothing here imports more than NumPy."""
