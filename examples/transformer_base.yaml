# The base model of Vaswani et al. 2017, arXiv:1706.03762: about 2.1 million weights.
d_model: 512
d_ff: 2048
activation: relu
residual: true
norm: {kind: layer, position: post, eps: 1e-5}
weights: random
