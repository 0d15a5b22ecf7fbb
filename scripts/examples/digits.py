"""scikit-learn's digits, which the examples share."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

_images, _labels = load_digits(return_X_y=True)
_images, _labels = torch.tensor(_images / 16).float().view(-1, 1, 8, 8), torch.tensor(_labels)
TRAIN = TensorDataset(_images[:1500], _labels[:1500])


@torch.no_grad()
def accuracy(model: torch.nn.Module) -> float:
    return float((model.eval()(_images[1500:]).argmax(1) == _labels[1500:]).float().mean())
