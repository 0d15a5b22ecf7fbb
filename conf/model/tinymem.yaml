name: tinymem
_target_: privarena.models.language.tinymem
layers: 2
width: 64
heads: 4
