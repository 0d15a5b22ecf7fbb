name: mlp
_target_: privarena.models.mlp
hidden: [256]
