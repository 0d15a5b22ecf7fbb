"""Lightning, with each batch split to fit in memory. `fit(ckpt_path=...)` brings the ledger back."""

import lightning
import torch
import torch.nn.functional as F
from digits import TRAIN, accuracy
from torch import nn
from torch.utils.data import DataLoader

from privacy import DiSK, PrivacyEngine

EPOCHS = 6


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
        self.engine = PrivacyEngine()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        _, optimizer, self.loader = self.engine.make_private_with_epsilon(
            module=self.model,
            optimizer=torch.optim.Adam(self.model.parameters(), lr=0.03),
            data_loader=DataLoader(TRAIN, batch_size=150),
            target_epsilon=3,
            target_delta=1e-5,
            epochs=EPOCHS,
            max_grad_norm=1.0,
            denoiser=DiSK(),
        )
        return optimizer

    def train_dataloader(self) -> DataLoader:
        return self.loader.split(100)  # in place of accumulate_grad_batches

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])


classifier = Classifier()
lightning.Trainer(max_epochs=EPOCHS, devices=1, barebones=True).fit(classifier)
print(f"accuracy {accuracy(classifier.model):.3f} at ε = {classifier.engine.get_epsilon(1e-5):.3f}")
