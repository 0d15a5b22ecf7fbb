name: lira
_target_: privarena.attacks.membership.Lira
references: 16
online: true
