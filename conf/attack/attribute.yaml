# @package _global_
defaults:
  - /language_model/settings@attack.model
  - /language_model/settings@attack.judge
  - _self_
  - override /data: authors
  - override /defense: adversarial

attack:
  name: attribute
  _target_: privarena.attacks.attribute.AttributeInference
  embedder: sentence-transformers/all-MiniLM-L6-v2 # null skips embedding similarity
