name: pyg_gcn
_target_: privarena.models.StockGNN
width: 300
layers: 2
pool: mean # or sum
dropout: 0 # between the layers
