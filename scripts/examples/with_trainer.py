"""Hugging Face's Trainer, with LoRA adapters. Needs the extra `trainer`.

    python scripts/examples/with_trainer.py outputs/lora

The model is a tiny GPT-2 that learns to count. Put `AutoModelForCausalLM.from_pretrained` and your texts in its place.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from privacy import DiSK
from privacy.integrations.trainer import PrivateTrainer

torch.manual_seed(0)
texts = (torch.randint(8, (1000, 1)) + torch.arange(8)) % 8
config = GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
adapters = LoraConfig(r=8, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(GPT2LMHeadModel(config), adapters)

trainer = PrivateTrainer(
    model=model,
    args=TrainingArguments(
        sys.argv[1],
        per_device_train_batch_size=100,
        gradient_accumulation_steps=2,
        num_train_epochs=6,
        learning_rate=0.05,
        max_grad_norm=1.0,  # of each example
        dataloader_pin_memory=False,
    ),
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in texts],
    privacy={"target_epsilon": 3, "target_delta": 1e-5, "denoiser": DiSK()},
)
trainer.train()

with torch.no_grad():
    guesses = model.eval()(texts.to(model.device)).logits.argmax(2).cpu()
right = (guesses[:, :-1] == texts[:, 1:]).float().mean()
print(f"accuracy {right:.3f} at ε = {trainer.engine.get_epsilon(1e-5):.3f}")
