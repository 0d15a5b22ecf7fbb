defaults:
  - _self_
  - model: mlp
  - data: digits # each data set brings a model, epochs and a batch size that suit it
  - defense: disk
  - attack: loss
  - preset: null # data.task=nodes chooses its own
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

epsilon: 3
delta: 1.0e-5
noise_multiplier: null # a number replaces epsilon, which is then whatever that noise gives
seed: 0 # published: it sets the split and the initial weights, never the noise
epochs: 30
batch_size: 256
# ${oc.select:unset,X} is X, marked as a default. While none of these is set, private training chooses its own.
lr: ${oc.select:unset,0.01}
max_grad_norm: ${oc.select:unset,1.0}
kappa: ${oc.select:unset,0.7}
trial: 0 # another number trains again with the same settings
ledger: null # a file that every private run on this data set is charged to
budget: null # that ledger's total ε, at delta
tuning_runs: null # in a sweep: run a random number of its jobs, this many on average, and release the best
tuning_distribution: logarithmic
sweeps: null # in an experiment: several grids, each a line of overrides
baseline: true # also train a strong model with no privacy, to measure the cost against
about: { dataset: null, owner: null, purpose: null, date: null } # for the head of the privacy report
device: cpu
offline: false # true forbids downloads
out: outputs/${now:%Y-%m-%d_%H-%M-%S}
insecure_noise_seed: null # for tests: it voids the guarantee against anyone who knows it

hydra:
  output_subdir: null
  job:
    chdir: false
