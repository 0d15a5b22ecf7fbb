name: given # the texts of data.anonymized, which another tool made
_target_: privarena.defenses.anonymizers.Given
