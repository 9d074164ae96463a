# Mixtral's form in miniature: each token uses 2 of 8 experts.
d_model: 128
d_ff: 256
activation: swiglu
bias: false
residual: true
norm: {kind: rms, position: pre, eps: 1e-5}
experts: {count: 8, top_k: 2, score: softmax, normalize: true}
weights: random
