name: loss
_target_: privarena.attacks.membership.LossAttack
