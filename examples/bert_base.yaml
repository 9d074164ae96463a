# The form and size of BERT-base. For its trained weights, load google-bert/bert-base-uncased.
d_model: 768
d_ff: 3072
activation: gelu
residual: true
norm: {kind: layer, position: post, eps: 1e-12}
weights: random
