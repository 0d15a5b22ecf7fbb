name: nearest
_target_: privarena.membership.NearestAttack
