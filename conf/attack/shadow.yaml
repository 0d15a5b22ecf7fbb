name: shadow
_target_: privarena.membership.ShadowAttack
shadows: 8 # generators that the attacker trains
