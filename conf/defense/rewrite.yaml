defaults:
  - /language_model/settings@model
  - _self_

name: rewrite
_target_: privarena.defenses.anonymizers.Rewrite
only_labelled: false # true hides only the attributes that are scored, as the paper does
mask: false # true masks direct identifiers first, as `privarena anonymize` does
