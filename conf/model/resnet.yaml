name: resnet
_target_: privarena.models.resnet
width: 16
blocks: 2
