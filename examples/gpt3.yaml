# The size of GPT-3 175B (Brown et al. 2020, arXiv:2005.14165), in GPT-2's form.
# Its weights are not public. These random ones take 4.8 GB.
d_model: 12288
d_ff: 49152
activation: gelu_tanh
residual: true
norm: {kind: layer, position: pre, eps: 1e-5}
weights: random
