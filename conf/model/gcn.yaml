name: gcn
_target_: privarena.models.GCN
width: 128
layers: 3
pool: sum # or mean
dropout: 0 # after each layer
