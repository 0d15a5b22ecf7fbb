name: column
_target_: privarena.attacks.column.ColumnInference
sensitive: null # the column to guess
