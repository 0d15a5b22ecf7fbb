"""A plain loop with DiSK and weight averaging. Kill it at any point and run it again: it goes on where it was.

python scripts/examples/plain_loop.py outputs/plain
torchrun --standalone --nproc-per-node 2 scripts/examples/plain_loop.py outputs/two
"""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import TRAIN, accuracy
from torch import distributed, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from privacy import DiSK, PrivacyEngine

out, is_first = Path(sys.argv[1]), os.environ.get("RANK", "0") == "0"
if "RANK" in os.environ:
    distributed.init_process_group("gloo")

model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
engine = PrivacyEngine(ledger=out / "ledger.json")  # it also counts the steps since the last checkpoint
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.02),
    data_loader=DataLoader(TRAIN, batch_size=150),  # the same on every rank, which gets its share of each batch
    target_epsilon=3,
    target_delta=1e-5,
    epochs=10,
    max_grad_norm=1.0,
    denoiser=DiSK(),
)
for finding in engine.validate(model, loader, F.cross_entropy):
    print(finding)
averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
run = {"path": out / "run.pt", "module": model, "optimizer": optimizer}
if run["path"].exists():
    averaged.load_state_dict(engine.load_checkpoint(**run)["averaged"])

for step, (x, y) in enumerate(loader.remaining()):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    averaged.update_parameters(model)
    if step % 5 == 0 and is_first:
        engine.save_checkpoint(**run, checkpoint_dict={"averaged": averaged.state_dict()})

if is_first:
    engine.save_checkpoint(**run, checkpoint_dict={"averaged": averaged.state_dict()})
    engine.report(1e-5).save(out / "privacy.html")
    print(f"accuracy {accuracy(averaged):.3f} at ε = {engine.get_epsilon(1e-5):.3f}")
if distributed.is_initialized():
    distributed.destroy_process_group()
