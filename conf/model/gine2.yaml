name: gine2
_target_: privarena.models.GINE
width: 300
layers: 2
pool: mean # or sum
edge_dim: 7 # as data.bonds=true gives
encoder: true # a linear layer before the first convolution
dropout: 0 # after each layer
