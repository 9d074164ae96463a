"""Kernels for x86-64 and Arm CPUs: `lower` plans them, `codegen` emits them, `runtime` runs them."""
