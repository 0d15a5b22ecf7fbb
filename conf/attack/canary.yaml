name: canary
_target_: privarena.attacks.audits.Canary
steps: 600
significance: 0.05
