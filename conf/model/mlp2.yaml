name: mlp2
_target_: privarena.models.mlp
hidden: [128, 64]
