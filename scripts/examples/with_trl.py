"""Fine-tune SmolLM2-135M-Instruct with no privacy, at ε = 8 and at ε = 3, and audit each. Needs the extra `trl`.

    python scripts/examples/with_trl.py e2e_dev.csv.gz e2e_test.csv.gz --out outputs/e2e

The files are those of the E2E data set (github.com/tuetschek/e2e-dataset): `mr` lists a restaurant's facts, and `ref`
describes it. The sizes suit one CPU core. On a GPU, raise --records and --layers.
"""

import argparse
import math
import re
from pathlib import Path

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, Trainer
from trl import SFTConfig, SFTTrainer

import privarena
from privacy.integrations.trl import PrivateSFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("files", nargs="+")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--records", type=int, default=320, help="to train on; 0.3 times as many are held out")
parser.add_argument("--layers", type=int, default=6, help="how many of the last layers get adapters")
parser.add_argument("--epsilons", type=float, nargs="+", default=[math.inf, 8, 3], help="inf is no privacy")
parser.add_argument("--rate", type=float, help="a learning rate, in place of the search")
options = parser.parse_args()
DELTA = 1e-5


class PlainSFTTrainer(SFTTrainer):
    compute_loss = Trainer.compute_loss  # the same loss as that of TRL's fused head, which is slow on a CPU


def conversations(rows):
    def one(facts, description):
        values = ", ".join(re.findall(r"\[(.*?)\]", facts.replace("[yes]", "[for kids]").replace("[no]", "[no kids]")))
        prompt = [{"role": "system", "content": "Describe the restaurant."}, {"role": "user", "content": values}]
        return {"prompt": prompt, "completion": [{"role": "assistant", "content": description}]}

    return Dataset.from_list([*map(one, rows.mr, rows.ref)])


# One description for each set of facts, so that no two parts share one.
table = pd.concat(map(pd.read_csv, options.files)).sample(frac=1, random_state=0).drop_duplicates("ref")
table = table.drop_duplicates("mr").sample(frac=1, random_state=0)
count = options.records
train, held_out = conversations(table[:count]), conversations(table[count:][: count * 3 // 10])
validation = conversations(table[count + len(held_out) :][: count // 10])


def make_trainer(epsilon, rate):
    depth = AutoConfig.from_pretrained(options.model).num_hidden_layers
    adapters = LoraConfig(r=8, layers_to_transform=[*range(depth - options.layers, depth)], task_type="CAUSAL_LM")
    args = SFTConfig(
        options.out,
        model_init_kwargs={"dtype": "float32"},
        bf16=torch.cuda.is_available(),  # many CPUs are several times slower in bfloat16
        num_train_epochs=1,
        learning_rate=rate,
        per_device_train_batch_size=8 if epsilon is None else max(2, count // 10),  # noise calls for larger batches
        max_grad_norm=1.0 if epsilon is None else 0.1,  # with privacy, of each conversation
        activation_checkpointing=False,  # with the padding, this lets records be computed together
        pad_to_multiple_of=None if epsilon is None else 8,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
    )
    if epsilon is None:
        return PlainSFTTrainer(options.model, args, train_dataset=train, peft_config=adapters)
    privacy = {"target_epsilon": epsilon, "target_delta": DELTA}
    return PrivateSFTTrainer(options.model, args, train_dataset=train, peft_config=adapters, privacy=privacy)


@torch.no_grad()
def loss_on(trainer, records):
    """In nats for each token of the descriptions."""
    total = tokens = 0
    for record in records:
        encode = trainer.processing_class.apply_chat_template
        start = len(encode(record["prompt"], add_generation_prompt=True)["input_ids"])
        ids = encode(record["prompt"] + record["completion"], return_tensors="pt")["input_ids"].to(trainer.args.device)
        logits = trainer.model.eval()(ids, logits_to_keep=ids.shape[1] - start + 1).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.float(), ids[0, start:], reduction="sum").item()
        tokens += len(logits)
    return total / tokens


def tuned(epsilon, rate):
    """With no `rate`, the best of 10^(k/2), going on until there is a worse one on each side. No ε covers a search."""
    tried, waiting = {}, [2 * math.log10(rate)] if rate else [-4, -3] if epsilon else [-4, -5]
    while waiting:
        power = waiting.pop()
        (trainer := make_trainer(epsilon, 10 ** (power / 2))).train()
        tried[power] = loss_on(trainer, validation)
        print(f"ε = {epsilon}, rate {10 ** (power / 2):.2g}: validation loss {tried[power]:.3f}", flush=True)
        if tried[power] == min(tried.values()):
            best, best_power = trainer, power
        if not waiting and not rate:
            waiting = [one for one in (best_power - 1, best_power + 1) if one not in tried]
    return best


def texts(trainer, records):
    encode = trainer.processing_class.apply_chat_template
    return [encode(record["prompt"] + record["completion"], tokenize=False) for record in records]


results = [{"training": "none", "held-out loss": loss_on(make_trainer(None, 0.0), held_out)}]
print(results[0], flush=True)
rates = {}  # one search serves all the private runs
for epsilon in (one if one < math.inf else None for one in options.epsilons):
    name, is_private = f"epsilon-{epsilon:g}" if epsilon else "no-privacy", epsilon is not None
    trainer = tuned(epsilon, options.rate or rates.get(is_private))
    rates[is_private] = trainer.args.learning_rate
    trainer.save_model(options.out / name)
    if epsilon:
        trainer.engine.report(DELTA).save(options.out / name / "privacy.html")
    audit = privarena.audit(
        model=trainer.model,
        tokenizer=trainer.processing_class,
        members=texts(trainer, train.select(range(len(held_out)))),
        non_members=texts(trainer, held_out),
        out=options.out / f"audit-{name}",
    )
    row = {"training": name, "ε": trainer.engine.get_epsilon(DELTA) if epsilon else math.inf}
    row |= {"rate": trainer.args.learning_rate, "held-out loss": loss_on(trainer, held_out)}
    results.append(row | {"attack's AUC": audit.attack["auc"], "verdict": audit.attack["verdict"]})
    print(results[-1], flush=True)
print(pd.DataFrame(results).round(4).to_string(index=False))
