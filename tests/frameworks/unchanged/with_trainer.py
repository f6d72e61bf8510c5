import shards
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def as_tokens(rows):
    tokens = (4 * torch.stack(rows).abs()).long()
    return {"input_ids": tokens, "labels": tokens}


set_seed(0)
sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=1,
    per_device_train_batch_size=shards.BATCH,
    save_steps=10,
    report_to="none",
)
Trainer(model, arguments, data_collator=as_tokens, train_dataset=shards.Shards()).train()
shards.report(model.parameters())
