"""Emits a program as TIR, which TVM compiles to machine code. It is imported only on a cache miss."""
