name: cnn
_target_: privarena.models.cnn
