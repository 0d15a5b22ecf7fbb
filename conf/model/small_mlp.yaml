name: small_mlp
_target_: privarena.models.mlp
hidden: [64]
