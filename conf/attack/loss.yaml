name: loss
_target_: privarena.membership.LossAttack
