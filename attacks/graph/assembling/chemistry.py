"""What is usual in molecules. The search uses none of it; it only picks among graphs with the same gradient."""

from attacks.graph.assembling.assembly import Prior

MOLECULES = Prior(rings={3: 1.5, 4: 2.0, 5: 0.2, 6: 0.0, 7: 1.5}, other_rings=2.5)
