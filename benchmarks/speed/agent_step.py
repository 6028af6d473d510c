"""A step of episodes with four turns, generation included."""

import io
import random
import tempfile
from contextlib import redirect_stdout
from functools import partial

import datasets
import peft
import transformers
import trl

import trl_ext
from benchmarks.speed.measuring import BF16, DTYPE, GPU, alternate
from benchmarks.speed.workload import ROLLOUTS, Steps, fixed_rewards, questions
from benchmarks.work.dictation import Dictation, with_tool_calls

TURNS = 4
MICRO_BATCH = ROLLOUTS if GPU else 4


def look() -> str:
    """Look at the shelf."""
    return (
        "The shelf holds twelve boxes of pencils, of which three are open. Nothing else has changed since the morning."
    )


def turn_lengths(options, rows):
    """Log-normal. An episode's turns have about `--new-tokens` tokens together, and none has more than half of that."""
    draw, mean = random.Random(0).lognormvariate, options.new_tokens / TURNS
    return [[round(min(max(mean * draw(-0.08, 0.4), 3), 2 * mean)) for _ in range(rows)] for _ in range(TURNS)]


def step(options, trainer_class, seed):
    """The seconds and peak megabytes of one step. No group is flat."""
    count = max(options.prompts // 2, 1)  # an episode costs about as much as two rows of the other benchmarks
    chosen = questions(options)[seed * count : (seed + 1) * count]
    rows = [{"prompt": [{"role": "user", "content": question}], "flat": False} for question in chosen]
    lengths = turn_lengths(options, len(rows) * ROLLOUTS)
    tokenizer = with_tool_calls(transformers.AutoTokenizer.from_pretrained(options.model))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    timer = Steps(float)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        config = trl.GRPOConfig(
            folder,
            seed=seed,
            use_cpu=not GPU,
            bf16=BF16,
            num_generations=ROLLOUTS,
            max_completion_length=2 * options.new_tokens + 50 * TURNS,  # so that no episode is cut
            max_tool_calling_iterations=TURNS - 1,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=len(rows) * ROLLOUTS // MICRO_BATCH,
            activation_checkpointing=False,
            max_steps=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = trainer_class(
            model,
            fixed_rewards,
            config,
            datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=8, task_type="CAUSAL_LM"),
            tools=[look],
            callbacks=[Dictation(model, tokenizer, lengths), timer],
        )
        trainer.train()
    sampled = trainer.state.log_history[0]["completions/mean_length"] * len(rows) * ROLLOUTS
    assert round(sampled) == sum(map(sum, lengths)), "the turns did not go as dictated"
    [(seconds, megabytes, _)] = timer.figures
    return seconds, megabytes


def measure(options):
    """The seconds and peak megabytes of each side."""
    sides = {"TRL": partial(step, options, trl.GRPOTrainer), "trl-ext": partial(step, options, trl_ext.GRPOTrainer)}
    if GPU:
        alternate(sides, 1)  # compiles the kernels
    return alternate(sides, options.repeats)
