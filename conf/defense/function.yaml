name: function
_target_: privarena.text.defenses.Function
function:
  _target_: builtins.str # yours: it takes one text and returns one
  _partial_: true
