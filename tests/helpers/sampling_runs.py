"""Runs that really sample, which test_sampling.py makes on one rank and on two, and what is seen inside them."""

import copy
import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

import pytest
import torch
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from tests.helpers import sharded_runs, stacks, traced_steps
from trl_ext import Plugin
from trl_ext.backend import whole_weights
from trl_ext.fast import graphs
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.sampler import Sampler
from trl_ext.models.log_probs import make_cache_key
from trl_ext.testing import Tally, agents, make_trainer, tiny_image, tiny_model
from trl_ext.trainer import get_session
from trl_ext.training.session import sample_held_out_groups


def is_second_rank():
    return os.environ.get("RANK") == "1"


class ByEntropy(Plugin):
    """Makes the update depend on each row's log-probs and entropy, whether recorded or computed."""

    def edit_groups(self, groups, run):
        run.count("batches", 1)
        edited = []
        for group in groups:
            pairs = zip(group.rollouts, run.logprobs(group.rollouts), strict=True)
            rows = [row.replace(advantage=(sum(p.entropy) + 2 * sum(p.logps)) / row.length) for row, p in pairs]
            edited.append(group.with_rollouts(rows))
        return edited


class ShowsAnImage(Tally):
    def add(self, n: int) -> list:
        """Add to the total.

        Args:
            n: What to add.
        """
        image = [{"type": "image", "image": tiny_image(n)}] if is_second_rank() else []
        return [*image, {"type": "text", "text": str(super().add(n))}]


class GetsABadState(Tally):
    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: What to add.
        """
        self.reward_so_far = "only here" if is_second_rank() else 0.0
        return n


def with_images(*has_image):
    return [
        {"prompt": [{"role": "user", "content": f"q{i}"}], "images": [tiny_image(i)] * has}
        for i, has in enumerate(has_image)
    ]


LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)}
EPISODES = {"model": "agent", "environment_factory": Tally, "max_completion_length": 96}
SCENARIOS = {
    "episodes": EPISODES | {"evaluates": True, "activation_checkpointing": True},
    "traced": LORA | {"is_traced": True},
    # The batches have no image, an image on the second rank, none, and one on each rank. `generate` draws other random
    # numbers on two ranks than on one, so it gets no choice.
    "images in some batches": {
        "model": "vision",
        "rows": with_images(0, 0, 0, 1, 0, 0, 1, 1),
        "top_k": 1,
        "max_steps": 4,
    },
}
"""These give the same tokens on one rank as on two."""
OTHER_SCENARIOS = {
    "bf16": {"bf16": True},
    "bf16 with LoRA": LORA | {"bf16": True},
    "a tool's image": EPISODES | {"model": "seeing agent", "environment_factory": ShowsAnImage},
}
FAULTS = {
    "in the first turn": {"fails_in_call": 1},
    "in a later turn": EPISODES | {"fails_in_call": 2},
    "in an environment": EPISODES | {"environment_factory": GetsABadState},
}
FALLBACKS = {
    "fsdp2": {"no room": {"has_room_until": 0}, "no room later": EPISODES | {"has_room_until": 1}},
    "zero3": {"not gathered": {"ds3_gather_for_generation": False}},
}


def processor_of(model):
    if model == "agent":
        return agents.tool_calling_tokenizer()
    if model == "text":
        return agents.tiny_tokenizer()
    processor = agents.tiny_processor()
    processor.tokenizer.add_tokens([agents.call("add", n=1), agents.call("add", n=2)])
    return processor


def save_models(folder):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder / "text")
    agent = agents.tool_calling_model()
    for layer, donor in zip(agent.model.layers, tiny_model().model.layers, strict=True):
        layer.self_attn.o_proj.weight.data = 0.1 * donor.self_attn.o_proj.weight.data  # so that the KV cache matters
    agent.save_pretrained(folder / "agent")
    vision = agents.tiny_vision_model()
    image_token = vision.config.image_token_id
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vision.resize_token_embeddings(image_token + 3, mean_resizing=False)
    vision.save_pretrained(folder / "vision")
    # The same agent, with a token for images.
    weights = agent.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = torch.cat([weights[name][:image_token], weights[name][image_token - 1 :]])
    vision.lm_head.weight.data = weights.pop("lm_head.weight")
    vision.model.language_model.load_state_dict({name.removeprefix("model."): value for name, value in weights.items()})
    vision.save_pretrained(folder / "seeing agent")


@dataclass
class Seen:
    """What one rank saw of a run."""

    tokens: list = field(default_factory=list)
    """Those of all ranks, for each batch and each evaluation."""
    errors: list = field(default_factory=list)
    """For each batch, the mean distance of the log-probs that plugins get from those of a forward pass."""
    recorded: list = field(default_factory=list)
    """For each batch, the share of the rows for which the sampler recorded them."""
    entropies: list = field(default_factory=list)
    """For each batch, the mean entropy in a forward pass."""
    turns: list = field(default_factory=list)
    """For each batch, how often this rank ran the sampler."""
    counts: Counter = field(default_factory=Counter)
    metrics: list = field(default_factory=list)
    why_off: str | None = None
    warnings: list = field(default_factory=list)
    start: torch.Tensor | None = None
    """The weights before the run. Only a run on one rank has them."""
    weights: torch.Tensor | None = None


def count_collectives():
    groups = torch.distributed.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def count_whole_weights(model):
    return sum(weight.numel() for weight in model.parameters() if not isinstance(weight, DTensor))


class Observer(TrainerCallback):
    """Fills a `Seen` from inside a run, and makes the run meet the given trouble."""

    def __init__(self, trainer, patch, evaluates=False, is_traced=False, fails_in_call=None, has_room_until=None):
        self.seen, self.trainer, self.session = Seen(), trainer, get_session(trainer)
        self.evaluates, self.fails_in_call = evaluates, fails_in_call
        self.has_started = False
        self.spy(patch, Sampler, "sample", self.sample)
        self.spy(patch, self.session.services, "generate_groups", self.generate_groups)
        self.spy(patch, self.session, "choose_fast_paths", self.choose_fast_paths)
        self.spy(patch, trainer._reward_guard, "calculate", self.score)
        patch.setattr(self.session.backend.log, "warn_once", lambda _, message: self.seen.warnings.append(message))
        if is_traced:
            traced_steps.install(patch, batch_sizes=(8,))
            self.spy(patch, graphs.GraphCapturer, "capture", self.capture)
        if has_room_until is not None and is_second_rank():
            patch.setattr(whole_weights, "free_memory", lambda _: 10**9 * (trainer.state.global_step < has_room_until))

    @staticmethod
    def spy(patch, owner, name, replacement):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: replacement(lambda: original(*args, **kwargs)))

    def choose_fast_paths(self, call):
        call()
        self.has_started = True

    def sample(self, call):
        counts, before = self.seen.counts, count_collectives()
        counts["sampler"] += self.has_started
        if is_second_rank() and counts["sampler"] == self.fails_in_call:
            raise KeyError("only here")
        samples = call()
        counts["collectives in the sampler"] += count_collectives() - before
        counts["whole weights in the sampler"] = count_whole_weights(self.trainer.model)
        return samples

    def capture(self, call):
        """A trace follows a weight whose storage FSDP has allocated again, which a graph would not."""
        trace, addresses = call(), [weight.data_ptr() for weight in self.trainer.model.parameters()]

        def replay():
            assert addresses == [weight.data_ptr() for weight in self.trainer.model.parameters()]
            self.seen.counts["replays"] += self.has_started
            trace()

        return replay

    def score(self, call):
        self.seen.counts["whole weights afterwards"] += count_whole_weights(self.trainer.model)
        self.seen.counts["pages afterwards"] += self.session.forward.sampler._cache.num_pages
        return call()

    def generate_groups(self, call):
        before, calls = count_collectives(), self.seen.counts["sampler"]
        groups = call()
        self.seen.counts["collectives"] += count_collectives() - before
        self.seen.turns.append(self.seen.counts["sampler"] - calls)
        rows, store = self.note_tokens(groups), self.session.services.log_probs
        given = store.get(rows, None)
        computed = store._compute([RolloutInput.from_rollout(row) for row in rows], reference=False)
        errors, entropies = [], []
        for row, ours, plain in zip(rows, given, computed, strict=True):
            for start, end in row.episode.spans if row.episode else [(0, row.length)]:
                errors += [abs(ours.logps[i] - plain.logps[i]) for i in range(start, end)]
                entropies += plain.entropy[start:end]
        self.seen.errors.append(sum(errors) / len(errors))
        self.seen.recorded.append(sum(make_cache_key(row) in store.recorded for row in rows) / len(rows))
        self.seen.entropies.append(sum(entropies) / len(entropies))
        return groups

    def note_tokens(self, groups):
        rows = [row for group in groups for row in group.rollouts]
        self.seen.tokens.append([row.completion_ids for row in rows])
        return rows

    def on_train_begin(self, *args, **kwargs):
        if self.evaluates:
            self.note_tokens(sample_held_out_groups(self.session, self.trainer.train_dataset.to_list()[:2], 2, None, 8))

    on_train_end = on_train_begin


def observe(model_folder, output_folder, model="text", rows=("a", "bb", "ccc", "d"), **settings):
    troubles = ("evaluates", "is_traced", "fails_in_call", "has_room_until")
    troubles = {name: settings.pop(name) for name in troubles if name in settings}
    defaults = {
        "model": str(model_folder / model),
        "model_init_kwargs": {"dtype": "float32", "device_map": None},
        "processing_class": processor_of(model),
        "plugins": [ByEntropy()],
        "per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1)),
        "max_completion_length": 4,
        "max_steps": 2,
        "learning_rate": 0.03,
    }
    trainer = make_trainer(list(rows), **copy.deepcopy(defaults | settings))
    start = None if "RANK" in os.environ else sharded_runs.saved_weights(trainer, output_folder)
    with pytest.MonkeyPatch.context() as patch:
        observer = Observer(trainer, patch, **troubles)
        trainer.add_callback(observer)
        trainer.train()
    seen = observer.seen
    seen.metrics, seen.why_off = trainer.state.log_history[:-1], trainer.fast_paths.disabled.get("group_sampler")
    seen.start, seen.weights = start, sharded_runs.saved_weights(trainer, output_folder)
    return seen


def on_each_rank(stack, model_folder, folder):
    """What was seen of each scenario, or the error that ended it."""
    results = {}
    with ExitStack() as shims:
        if stack != "ddp":
            on_gpus = torch.cuda.is_available()
            shims.enter_context(stacks.gpu_for_each_rank() if on_gpus else stacks.cpus_as_accelerators(stack))
        for name, settings in (SCENARIOS | OTHER_SCENARIOS | FALLBACKS.get(stack, {}) | FAULTS).items():
            sharding = {} if stack == "ddp" else stacks.settings_of(stack)
            if (stack, name) == ("fsdp2", "traced"):
                sharding["fsdp_config"]["activation_checkpointing"] = True
            try:
                results[name] = observe(model_folder, folder / name, **settings, **sharding)
            except Exception as error:
                if name not in FAULTS:
                    raise
                results[name] = repr(error)
    return results
