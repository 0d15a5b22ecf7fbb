name: lira
_target_: privarena.membership.Lira
references: 16
online: true
