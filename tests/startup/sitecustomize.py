"""`make test` has every Python process load this. Collecting cycles less often takes a third off importing torch."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
