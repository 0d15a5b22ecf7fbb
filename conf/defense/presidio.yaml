name: presidio
_target_: privarena.defenses.anonymizers.Function
function:
  _target_: privacy.text.presidio.Presidio
  pipeline: en_core_web_sm
  threshold: 0.0
