name: function
_target_: privarena.defenses.anonymizers.Function
function:
  _target_: builtins.str # yours: it takes one text and returns one
  _partial_: true
