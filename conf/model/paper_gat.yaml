name: paper_gat
_target_: privarena.models.PaperGAT
width: 300
