"""Memory on each rank of a private step, with a whole copy of the model on each and with FSDP2.

    torchrun --standalone --nproc-per-node=2 scripts/sharding_benchmark.py

The model is a Llama with random weights, in float32 under AdamW. "Held" counts the weights and the optimizer's state
between steps. "Peak" adds the most that was allocated beyond those during the second step, as glibc reports it every
millisecond. Both are the largest over the ranks.
"""

import argparse
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from privacy import PrivacyEngine
from privacy.core.sharding import local


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]  # glibc's mallinfo2, whose fifth and eighth are the bytes in use


def most_allocated(action: Callable[[], Any]) -> int:
    """torch's profiler misses what gloo's threads free."""
    read, finished = ctypes.CDLL("libc.so.6").mallinfo2, threading.Event()
    read.restype = _Heap
    samples = [read()]

    def sample() -> None:
        while not finished.wait(0.001):
            samples.append(read())

    (thread := threading.Thread(target=sample)).start()
    try:
        action()
    finally:
        finished.set()
        thread.join()
    used = [one.counts[4] + one.counts[7] for one in samples]
    return max(used) - used[0]


def measure(options: argparse.Namespace, adapters: bool, sharded: bool) -> list[float]:
    """Megabytes held, megabytes at the peak, and the CPU seconds of a step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "num_attention_heads": 8}
    model: Any = LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=options.layers, **sizes))
    blocks = model.model.layers
    model = get_peft_model(model, LoraConfig(r=8)) if adapters else model
    for layer in (*blocks, model) if sharded else ():
        fully_shard(layer)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    steps = PrivacyEngine().private_steps(
        module=model,
        data_loader=DataLoader([*torch.randint(4096, (options.batch, 32))], options.batch),
        loss=lambda model, ids: model(input_ids=ids, labels=ids, use_cache=False).loss,
        optimizer=optimizer,
        max_grad_norm=1.0,
        noise_multiplier=1.0,
        steps=4,
    )
    next(steps)
    optimizer.zero_grad()
    tensors = [*model.parameters(), *(one for state in optimizer.state.values() for one in state.values())]
    held = sum(local(one).untyped_storage().nbytes() for one in tensors)
    start = time.process_time()
    beyond = most_allocated(lambda: next(steps))
    found = torch.tensor([held / 1e6, (held + beyond) / 1e6, time.process_time() - start])
    distributed.all_reduce(found, distributed.ReduceOp.MAX)
    return found.tolist()


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, default in {"layers": 12, "width": 512, "batch": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    distributed.init_process_group("gloo")
    for adapters in (True, False):
        whole, sharded = (measure(options, adapters, one) for one in (False, True))
        pairs = zip(("held, MB", "peak, MB", "step, CPU s"), whole, sharded, strict=True)
        cells = (f"{name} {before:.1f} → {after:.1f} ({after / before:.2f}×)" for name, before, after in pairs)
        if distributed.get_rank() == 0:
            print("adapters:   " if adapters else "all weights:", "; ".join(cells), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
