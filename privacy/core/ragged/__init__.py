"""Graphs of unequal sizes under `vmap`, which by itself takes only tensors of one shape.

The loss still sees one unit. Its node and edge tensors are `Ragged`: handles on every unit's rows, laid end to end.
Only the operations in `operations` accept them, and each keeps a unit's rows to themselves. Any other makes the loss
run on one unit at a time.
"""
