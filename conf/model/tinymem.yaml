name: tinymem
_target_: privarena.language.models.tinymem
layers: 2
width: 64
heads: 4
