defaults:
  - none
  - _self_

name: dp_sgd
_target_: privarena.defenses.dp_sgd.PrivateTraining
epsilon: ${epsilon}
delta: ${delta}
noise_multiplier: ${noise_multiplier}
max_grad_norm: ${max_grad_norm}
automatic: null # true lets the engine choose how to train; null is true unless you set one of those choices
clipping: ${oc.select:unset,flat} # or per_layer, automatic, adaptive
bands: ${oc.select:unset,1} # more correlate the noise over that many steps
basis: auto # auto and construction train through private_steps; testing traces an ordinary loop
secure_mode: false
ledger: ${ledger}
budget: ${budget}
insecure_noise_seed: ${insecure_noise_seed}
