"""Tiny language models and data for TRL's trainers, and each trainer's loss written out from its paper."""

import datasets
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from peft import LoraConfig

from privacy.integrations.trl import PrivateDPOTrainer, PrivateRewardTrainer, PrivateSFTTrainer

COUNT = 6
KINDS = {
    "sft": (PrivateSFTTrainer, trl.SFTConfig),
    "dpo": (PrivateDPOTrainer, trl.DPOConfig),
    "reward": (PrivateRewardTrainer, trl.RewardConfig),
}
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": float(COUNT), "max_grad_norm": 0.1}
datasets.disable_progress_bars()


def save_base(folder, **config):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index:02}": index for index in range(30)}, "w02"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w00", eos_token="w01")
    tokenizer.chat_template = "{% for one in messages %}{{ one.content }} w01 {% endfor %}"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"vocab_size": 30, "eos_token_id": 1, "pad_token_id": 0, "attention_bias": True, "initializer_range": 0.1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **more, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def rows(kind):
    generator = torch.Generator().manual_seed(0)

    def turn(role, length):
        words = torch.randint(3, 30, (length,), generator=generator).tolist()
        return [{"role": role, "content": " ".join(f"w{one:02}" for one in words)}]

    answers = ["completion"] if kind == "sft" else ["chosen", "rejected"]
    return [
        {"prompt": turn("user", 2), "author": f"user {index // 2}"}
        | {name: turn("assistant", 2 + (index + place) % 2) for place, name in enumerate(answers)}
        for index in range(COUNT)
    ]


def adapters(kind):
    return LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS" if kind == "reward" else "CAUSAL_LM")


def trainer(kind, model, folder, *, privacy=None, records=None, given=None, cls=None, **settings):
    """By default, every batch is the whole data set and there is no noise."""
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "per_device_train_batch_size": COUNT}
    args = KINDS[kind][1](str(folder), **quiet | settings)
    records = records if isinstance(records, datasets.Dataset) else datasets.Dataset.from_list(records or rows(kind))
    privacy = {"noise_multiplier": 0.0} | (privacy or {})
    return (cls or KINDS[kind][0])(model, args=args, train_dataset=records, privacy=privacy, **given or {})


def tokens(row, answer):
    text = " w01 ".join(one["content"] for one in row["prompt"] + row[answer]) + " w01"
    return torch.tensor([[int(word[1:]) for word in text.split()]])


def log_probabilities(model, row, answer):
    ids = tokens(row, answer)
    return model(input_ids=ids).logits[0, 2:-1].float().log_softmax(1).gather(1, ids[0, 3:, None])[:, 0]


def loss_of(kind, reference):
    """Of one unit, which is a list of rows."""

    def margin(model, row):
        return log_probabilities(model, row, "chosen").sum() - log_probabilities(model, row, "rejected").sum()

    def of_pair(model, row):
        if kind == "dpo":
            return -F.logsigmoid(0.1 * (margin(model, row) - margin(reference, row).detach()))
        chosen, rejected = (model(input_ids=tokens(row, answer)).logits.sum() for answer in ("chosen", "rejected"))
        return -F.logsigmoid(chosen - rejected)

    def loss(model, unit):
        if kind == "sft":
            return -torch.cat([log_probabilities(model, row, "completion") for row in unit]).mean()
        return torch.stack([of_pair(model, row) for row in unit]).mean()

    return loss
