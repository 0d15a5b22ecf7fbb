name: shadow
_target_: privarena.attacks.synthetic.ShadowAttack
shadows: 8 # generators that the attacker trains
