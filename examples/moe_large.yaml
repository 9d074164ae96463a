# 64 experts and a shared one, routed by DeepSeek-V3's rule: 571 million weights in 1.1 GB.
d_model: 2048
d_ff: 1408
activation: swiglu
bias: false
residual: true
norm: {kind: rms, position: pre, eps: 1e-6}
experts:
  count: 64
  top_k: 6
  score: sigmoid
  normalize: true
  scale: 2.5
  groups: 8
  top_groups: 4
  group_top: 2
  choice_bias: true
  shared_d_ff: 2816
weights: random
dtype: bfloat16
