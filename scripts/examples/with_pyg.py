"""A PyG graph classifier, where the unit of privacy is one graph. Needs the extra `graph`.

It learns whether a random graph is sparse or dense.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GINConv, global_mean_pool

from privacy import DiSK, PrivacyEngine


def graph(label: int) -> Data:
    nodes = int(torch.randint(8, 16, ()))
    edge_index = torch.randint(nodes, (2, nodes * (1 + 2 * label)))
    return Data(x=torch.rand(nodes, 4), edge_index=edge_index, y=torch.tensor([label]))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GINConv(nn.Linear(4, 16)), GATConv(16, 2)

    def forward(self, batch: Data) -> torch.Tensor:
        x = self.first(batch.x, batch.edge_index).relu()
        return global_mean_pool(self.second(x, batch.edge_index), batch.batch)


torch.manual_seed(0)
graphs, model, engine = [graph(number % 2) for number in range(1200)], Classifier(), PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.03),
    data_loader=DataLoader(graphs[:1000], batch_size=100),
    target_epsilon=3,
    target_delta=1e-5,
    epochs=5,
    max_grad_norm=1.0,
    denoiser=DiSK(),
)
for finding in engine.validate(model, loader, lambda model, batch: F.cross_entropy(model(batch), batch.y)):
    print(finding)

for batch in loader.remaining():
    optimizer.zero_grad()
    F.cross_entropy(model(batch), batch.y).backward()
    optimizer.step()

with torch.no_grad():
    test = next(iter(DataLoader(graphs[1000:], batch_size=200)))
    right = (model.eval()(test).argmax(1) == test.y).float().mean()
print(f"accuracy {right:.3f} at ε = {engine.get_epsilon(1e-5):.3f}")
