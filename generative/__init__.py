"""Private and fair synthetic images and tables."""

from generative.metrics import disparities, evenness, frechet_distance
from generative.pfguard import Images, PFGuard
from generative.schema import ImageSchema, TableSchema

__all__ = ["ImageSchema", "Images", "PFGuard", "TableSchema", "disparities", "evenness", "frechet_distance"]
