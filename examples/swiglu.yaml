# LLaMA's form, at the size of SmolLM2-135M.
d_model: 576
d_ff: 1536
activation: swiglu
bias: false
residual: true
norm: {kind: rms, position: pre, eps: 1e-5}
weights: random
