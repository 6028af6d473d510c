"""A step of episodes with four turns, generation included."""

import copy
import random
from functools import partial

import transformers
import trl

import trl_ext
from benchmarks.speed.measuring import DTYPE, GPU, alternate
from benchmarks.speed.workload import ROLLOUTS, train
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
    options = copy.copy(options)
    options.prompts = max(options.prompts // 2, 1)  # an episode costs about as much as two rows of the other benchmarks
    episodes = options.prompts * ROLLOUTS
    lengths = turn_lengths(options, episodes)
    tokenizer = with_tool_calls(transformers.AutoTokenizer.from_pretrained(options.model))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    trainer, [(seconds, megabytes, _)] = train(
        options,
        trainer_class,
        seed,
        MICRO_BATCH,
        model=model,
        processing_class=tokenizer,
        tools=[look],
        callbacks=[Dictation(model, tokenizer, lengths)],
        max_completion_length=2 * options.new_tokens + 50 * TURNS,  # so that no episode is cut
        max_tool_calling_iterations=TURNS - 1,
    )
    sampled = trainer.state.log_history[0]["completions/mean_length"] * episodes
    assert round(sampled) == sum(map(sum, lengths)), "the turns did not go as dictated"
    return seconds, megabytes


def measure(options):
    """The seconds and peak megabytes of each side."""
    sides = {"TRL": partial(step, options, trl.GRPOTrainer), "trl-ext": partial(step, options, trl_ext.GRPOTrainer)}
    if GPU:
        alternate(sides, 1)  # compiles the kernels
    return alternate(sides, options.repeats)
