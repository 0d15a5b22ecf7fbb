name: presidio
_target_: privarena.text.defenses.Function
function:
  _target_: privacy.text.presidio.Presidio
  pipeline: en_core_web_sm
  threshold: 0.0
