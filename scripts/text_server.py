"""`transformers serve`, made fast enough on a CPU for the server part of text_benchmark.py.

    python scripts/text_server.py MODEL [--port 8000 and other options of `transformers serve`]

It needs `pip install "transformers[serving]"`. The HTTP side, the chat template, batching and decoding are the
library's. Two things differ: the linear layers are integers, and attention is computed for one request at a time,
where the library would compute it for the whole batch and mask most of it out.
"""

import sys
import tempfile
from itertools import pairwise

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.transformers import main as transformers_main
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from privacy.text.integers import has_fast_integers, quicken
from privacy.text.local import cpu_dtype


def attend_by_request(module, query, key, value, mask, scaling=None, **more):
    if "cu_seq_lens_q" not in more:
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **more)
    outputs, heads, groups = [], query.shape[1], query.shape[1] // key.shape[1]
    for (a, b), (c, d) in zip(*(pairwise(more[f"cu_seq_lens_{side}"].tolist()) for side in "qk"), strict=True):
        causal = torch.ones(b - a, d - c, dtype=torch.bool).tril_(d - c - (b - a)).repeat(groups, 1)
        grouped = query[:, :, a:b].reshape(1, key.shape[1], -1, query.shape[-1])  # heads that share their keys
        own = torch.nn.functional.scaled_dot_product_attention(
            grouped, key[:, :, c:d], value[:, :, c:d], causal, scale=scaling
        )
        outputs.append(own.reshape(1, heads, b - a, -1))
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def load_in_integers(*arguments, load=ModelLoader._load_model, **options):
    model = load(*arguments, **options)
    if has_fast_integers():
        quicken(model)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(cpu_dtype())
        for layer in (one for one in model.modules() if hasattr(one, "_integers")):
            with tempfile.TemporaryFile() as file:  # with no gradients, few rows of this copy are ever read
                layer._integers.numpy().tofile(file)
                mapped = np.memmap(file, np.int8, "r+", shape=tuple(layer._integers.shape))
            layer._integers = torch.from_numpy(mapped)
    return model


# The model runs in a process of its own, which imports this file and doesn't call `main`.
ModelLoader._load_model = load_in_integers
AttentionInterface.register("sdpa", attend_by_request)


def main():
    options = "--continuous-batching --device cpu --dtype bfloat16 --host 127.0.0.1 --max-model-len 2048"
    cache = "--cb-block-size 16 --cb-num-blocks 800 --cb-max-batch-tokens 256"
    sys.argv[1:1] = ["serve", *options.split(), *cache.split()]
    transformers_main()


if __name__ == "__main__":
    main()
