"""transformers' Trainer, with no word of apicheck: 3 steps of 2 micro-batches. It prints the losses."""

import sys

import torch
import transformers

torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_dropout=0.2, **sizes))
arguments = transformers.TrainingArguments(
    sys.argv[1],
    max_steps=3,
    learning_rate=0.01,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    use_cpu=True,
    report_to="none",
    save_strategy="no",
    logging_steps=1,
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 16, (24, 6))]
trainer = transformers.Trainer(model, arguments, train_dataset=data)

if __name__ == "__main__":
    trainer.train()
    print("weights", [weight.double().sum().item() for weight in model.parameters()])
