name: cnn
_target_: privarena.models.cnn
standardise: false # each image, by its own mean and deviation
gains: null # factors on the four layers' initial weights
edges: false # true starts the first layer as edge detectors
