"""NGN-MD on a small language model under Hugging Face's Trainer: python with_hugging_face.py"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from dinokit.optim import NGNMD, TrainerMixin


class LossAwareTrainer(TrainerMixin, Trainer):
    pass


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes))
counting = [(start + torch.arange(8)) % 20 for start in range(320)]

with tempfile.TemporaryDirectory() as folder:
    trainer = LossAwareTrainer(
        model,
        TrainingArguments(
            folder,
            max_steps=40,
            gradient_accumulation_steps=2,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
        optimizers=(NGNMD(model.parameters(), lr=0.1), None),
    )
    trainer.train()

for entry in trainer.state.log_history[:-1]:
    print(f"step {entry['step']}: loss {entry['loss']:.4f}")
