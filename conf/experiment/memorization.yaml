# @package _global_
# A tiny GPT-2 memorizes planted sequences. Unlearning and private training are compared. It needs the extra text.
defaults:
  - override /attack: extraction

out: outputs/memorization
sweeps:
  - defense=none
  - defense=unlearn defense.method=balanced_subnet,subnet,greedy,fine_tune
  - defense=dp_sgd,disk lr=0.012 epochs=12 batch_size=256 defense.average=0.1 attack.lr=0.003
