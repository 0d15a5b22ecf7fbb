name: canary
_target_: privarena.audits.Canary
steps: 600
significance: 0.05
