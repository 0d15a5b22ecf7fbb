name: quantile
_target_: privarena.attacks.membership.QuantileAttack
