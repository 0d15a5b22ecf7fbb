name: one_run
_target_: privarena.attacks.audits.OneRun
significance: 0.05
