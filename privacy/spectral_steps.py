"""`private_steps` for a model with spectral norm."""

from typing import Any

from privacy.core.spectral_norm import SpectralNorms
from privacy.steps import PrivateSteps, Step


class SpectralSteps(PrivateSteps):
    """The power iteration is taken out of the records' passes, and runs once before the first step and after each."""

    def __init__(self, norms: SpectralNorms, *arguments: Any) -> None:
        self._norms = norms
        super().__init__(*arguments)
        norms.iterate()

    def _set_gradients(self) -> Step:
        with self._norms.held():
            return super()._set_gradients()

    def _remember_weights(self, *_: Any) -> None:
        self._norms.iterate()
        super()._remember_weights()
