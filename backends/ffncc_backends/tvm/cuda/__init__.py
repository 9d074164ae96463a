"""Kernels for NVIDIA GPUs. Only `codegen` imports TVM; the rest runs wherever nvcc and a driver are."""
