name: given # the texts of data.anonymized, which another tool made
_target_: privarena.text.defenses.Given
