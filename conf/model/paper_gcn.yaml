name: paper_gcn
_target_: privarena.models.PaperGCN
width: 300
