name: node_gcn
_target_: privarena.models.nodes.gcn
width: 32
layers: 2
dropout: 0.5
