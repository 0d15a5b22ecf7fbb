name: rmia
_target_: privarena.attacks.membership.Rmia
references: 2
online: false
slope: null # of p in against p out; null fits it to the reference models
