name: canary_edges
_target_: privarena.attacks.links.CanaryEdgeAudit
significance: 0.05
