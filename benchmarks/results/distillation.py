"""Runs the recipe `distil-smollm2`, and measures KL(student ‖ teacher) on held-out prompts before and after.

The measurement uses plain transformers. The student samples one completion of each prompt, and at each of its
positions the KL is exact over the vocabulary.
Run it as `python -m benchmarks.results.distillation [--recipe_key value ...]`.
"""

import sys
import tempfile
import time

import peft
import torch
import transformers

from trl_ext import tasks
from trl_ext.cli import main as trl_ext
from trl_ext.recipe import loader
from trl_ext.utils.text import print_table

RECIPE = "distil-smollm2"
PROMPTS_AT_ONCE = 34


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def distributions(model, ids, mask, length):
    """The log-probs of the whole vocabulary at each of the last `length` tokens."""
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(ids[:, :-1], attention_mask=mask[:, :-1], position_ids=positions[:, :-1], logits_to_keep=length)
    return output.logits.log_softmax(dim=-1)


@torch.no_grad()
def measure(student, teacher, tokenizer, prompts, max_tokens):
    """For each prompt, the KL summed over the student's completion, and that completion's length."""
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": max_tokens}
    sums, lengths = [], []
    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        inputs = tokenizer(prompts[start : start + PROMPTS_AT_ONCE], padding=True, return_tensors="pt")
        ids = student.generate(**inputs, **sampling)
        is_end = ids[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        written = is_end.cumsum(dim=1) - is_end.long() == 0  # up to the first end token, and with it
        mask = torch.cat([inputs["attention_mask"], written], dim=1)
        log_p, log_q = (distributions(model, ids, mask, written.shape[1]) for model in (student, teacher))
        sums.append(((log_p.exp() * (log_p - log_q)).sum(dim=-1) * written).sum(dim=1))
        lengths.append(written.sum(dim=1))
    return torch.cat(sums), torch.cat(lengths).float()


def with_error(values):
    """The mean over prompts, and its standard error."""
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def main(overrides):
    recipe = loader.read_recipe(RECIPE, overrides)
    with tempfile.TemporaryDirectory() as folder:
        started, cpu_started = time.perf_counter(), time.process_time()
        if status := trl_ext(["train", RECIPE, *overrides, "--output_dir", folder]):
            sys.exit(status)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        trained = peft.PeftModel.from_pretrained(load(recipe["model_name_or_path"]), folder).merge_and_unload()

    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model_name_or_path"], padding_side="left")
    teacher = load(recipe["plugins"][0]["on-policy-distillation"]["teacher"])
    prompts = [row["prompt"] for row in tasks.build_splits(recipe["dataset_name"])["test"]]
    figures = {}
    for name, student in {"before": load(recipe["model_name_or_path"]), "after": trained}.items():
        sums, lengths = measure(student, teacher, tokenizer, prompts, int(recipe["max_completion_length"]))
        figures[name] = torch.stack([sums, sums / lengths, lengths])
    figures["change"] = figures["after"] - figures["before"]

    print(f"\nTraining took {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU on {torch.get_num_threads()} threads.")
    print(f"KL(student ‖ teacher) in nats, on {len(prompts)} held-out prompts, with standard errors:")
    rows = [[name, *map(with_error, values)] for name, values in figures.items()]
    print_table(["", "KL of a completion", "KL of a token", "tokens"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
