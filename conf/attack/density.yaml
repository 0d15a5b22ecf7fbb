name: density
_target_: privarena.attacks.synthetic.DensityAttack
