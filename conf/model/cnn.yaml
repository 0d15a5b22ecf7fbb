name: cnn
_target_: privarena.models.cnn
standardise: false # each image, by its own mean and deviation
