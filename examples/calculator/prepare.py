"""Writes the data, and a SmolLM2 that can call a tool, into runs/calculator-start.

SmolLM2's chat template has no tools, so it gets Qwen2.5's, which has the same turn markers. A short warm start then
shows it the form of a call. The teacher guesses as often as it calls, so GRPO is left to find out which pays.
"""

import random
from pathlib import Path

import datasets
import trl
from calculator import multiply
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen2_5_chat_template

MODEL, HOME = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("runs/calculator-start")


def question(a, b):
    return f"What is {a} times {b}?"


def lesson(a, b, chance):
    messages = [{"role": "user", "content": question(a, b)}]
    if chance.random() < 0.5:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(a * b)})
        messages.append({"role": "assistant", "content": str(a * b)})
    else:
        messages.append({"role": "assistant", "content": str(round(a * b, -2))})
    return {"messages": messages, "tools": [get_json_schema(multiply)]}


def main():
    chance = random.Random(0)
    pairs = chance.sample([(a, b) for a in range(101, 1000) for b in range(11, 100)], 208)
    for split, part in {"train": pairs[:96], "test": pairs[96:128]}.items():
        rows = [{"prompt": question(a, b), "answer": str(a * b)} for a, b in part]
        datasets.Dataset.from_list(rows).to_json(HOME / "data" / f"{split}.jsonl")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = qwen2_5_chat_template
    lessons = datasets.Dataset.from_list([lesson(a, b, chance) for a, b in pairs[128:]])
    settings = trl.SFTConfig(
        output_dir=str(HOME / "model"),
        model_init_kwargs={"dtype": "float32"},
        assistant_only_loss=True,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=2e-4,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(MODEL, args=settings, train_dataset=lessons, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
