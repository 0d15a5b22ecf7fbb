name: one_run
_target_: privarena.audits.OneRun
significance: 0.05
