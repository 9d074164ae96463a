// Generated kernels include this. What they use from it is in cuda.h.
