"""Does a causal language model repeat what it was trained on?"""

from attacks.extraction.secrets import Exposure, Secrets, exposure
from attacks.extraction.verbatim import Extraction, extract

__all__ = ["Exposure", "Extraction", "Secrets", "exposure", "extract"]
