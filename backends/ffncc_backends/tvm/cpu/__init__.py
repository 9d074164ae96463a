"""Kernels for x86-64 and Arm CPUs: `lower` plans them, `codegen` emits them, `ffncc.runtime` runs them."""
