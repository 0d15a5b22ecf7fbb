name: nearest
_target_: privarena.attacks.synthetic.NearestAttack
