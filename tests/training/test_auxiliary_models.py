"""Frozen models, snapshots and averages, through the real trainer, against plain formulas in float64."""

import copy
import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests.helpers import episode_cases
from tests.helpers.rollout_funcs import encode, memory, with_rollout_func
from tests.helpers.taught_plugins import HINT, Distils, Trails
from trl_ext import Divergence, Frozen, MovingAverage, Needs, Plugin, Rollout, Snapshot, UsageError
from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    Recorder,
    make_trainer,
    relative_error,
    standardise,
    tiny_model,
    tiny_tokenizer,
    weight_update,
    weights,
)

SCRIPT = {"a": ["yes", "yet", "no", "yes"], "bbb": ["n", "no", "nope", "not"]}
"""The second group is flat. Some rows share their first tokens, and two are the same."""
TOKENIZER = tiny_tokenizer()
ROWS = [
    (TOKENIZER.encode(prompt), TOKENIZER.encode(text + "<eos>"), advantage)
    for prompt, texts in SCRIPT.items()
    for text, advantage in zip(texts, standardise([float(text[0] == "y") for text in texts]), strict=True)
]
TOKENS = sum(len(ids) for _, ids, _ in ROWS)
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


def distributions(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1, : len(TOKENIZER)]
    return (logits / temperature).log_softmax(dim=1)


def chosen(logps, ids):
    return logps[torch.arange(len(ids)), list(ids)]


def mixed_divergence(p, q):
    middle = (0.7 * p.exp() + 0.3 * q.exp()).log()
    return (0.7 * p.exp() * (p - middle) + 0.3 * q.exp() * (q - middle)).sum(dim=1)


def distillation(model, teacher, prompt, ids, k=0, temperature=1.0):
    """The loss of `Distils` on each token."""
    p = distributions(model, prompt, ids, temperature)
    q = distributions(teacher, [*HINT, *prompt], ids, temperature).detach()
    if k:
        top = p.topk(k).indices
        return (p.gather(1, top) - q.gather(1, top)).square().sum(dim=1)
    return mixed_divergence(p, q) - 0.1 * chosen(q, ids) * chosen(p, ids)


def distilled(model, teacher, **form):
    return sum(distillation(model, teacher, prompt, ids, **form).sum() for prompt, ids, _ in ROWS) / TOKENS


def grpo(model):
    return -sum(a * chosen(distributions(model, prompt, ids), ids).sum() for prompt, ids, a in ROWS) / TOKENS


def trainer_of(*plugins, **settings):
    return make_trainer(["a", "bbb"], SCRIPT, plugins=list(plugins), **settings)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """The folder of a model of another width, and that model."""
    folder, model = tmp_path_factory.mktemp("teacher"), tiny_model(hidden_size=16)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder), model.double()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("k", [0, 3])
def test_a_frozen_model_is_compared_under_its_context(teacher, k, fast):
    plain = PlainPolicy()
    plain.step(distilled(plain.model, teacher[1], k=k, temperature=0.8))
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer = trainer_of(Distils(model=Frozen(teacher[0]), k=k), fast=fast, temperature=0.8, **sizes)
    assert relative_error(weight_update(trainer), plain.update) < 1e-4


def test_a_frozen_model_takes_the_mixed_precision_that_a_launcher_sets(teacher, monkeypatch):
    expected = weight_update(trainer_of(Distils(model=Frozen(teacher[0])), bf16=True))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert weight_update(trainer_of(Distils(model=Frozen(teacher[0])), bf16=False)).equal(expected)


class Halves(Plugin):
    def token_weights(self, tokens, run):
        run.count("passes", 1)
        return torch.full_like(tokens.logps, 0.5)


def test_an_extra_loss_reaches_flat_groups_and_takes_no_token_weights(teacher):
    plain = PlainPolicy()
    plain.step(0.5 * grpo(plain.model) + distilled(plain.model, teacher[1]))
    trainer = trainer_of(Distils(model=Frozen(teacher[0]), added=True), Halves())
    assert relative_error(weight_update(trainer), plain.update) < 1e-4


@pytest.mark.parametrize("k", [0, 3])
def test_token_weights_reach_a_loss_for_each_row_that_is_made_of_a_comparison(teacher, k):
    plain = PlainPolicy()
    plain.step(0.5 * distilled(plain.model, teacher[1], k=k) * TOKENS / len(ROWS))
    trainer = trainer_of(Distils(model=Frozen(teacher[0]), k=k, per_row=True), Halves())
    assert relative_error(weight_update(trainer), plain.update) < 1e-4


def with_adapter():
    torch.manual_seed(0)
    return get_peft_model(tiny_model(), LoraConfig(**LORA))


@pytest.mark.parametrize(
    ("kind", "moves_after", "build"),
    [
        (MovingAverage(0.4), (2,), tiny_model),
        (MovingAverage(0.4, per="step"), (1, 2, 3), tiny_model),
        (MovingAverage(0.4), (2,), with_adapter),
        (Snapshot(), (), tiny_model),
        (Frozen(), (), lambda: None),
    ],
)
def test_a_copy_of_the_policy_moves_when_it_should(kind, moves_after, build):
    plain = PlainPolicy(build())
    average = copy.deepcopy(plain.model)
    for step in (1, 2, 3, 4):
        plain.step(distilled(plain.model, average))
        if step in moves_after:
            for mine, policys in zip(average.parameters(), plain.model.parameters(), strict=True):
                mine.data = 0.6 * mine.data + 0.4 * policys.data
    trainer = trainer_of(Distils(model=kind), model=build(), num_iterations=2, max_steps=4)
    assert relative_error(weight_update(trainer), plain.update) < 1e-4


@pytest.mark.parametrize("every", [1, 2])
def test_a_snapshot_in_the_references_place_is_read_afresh_after_it_moves(every):
    plain = PlainPolicy()
    reference = copy.deepcopy(plain.model)
    for step in (1, 2, 3, 4):
        loss = 0
        for prompt, ids, _ in ROWS:
            logps = chosen(distributions(plain.model, prompt, ids), ids)
            gap = chosen(distributions(reference, prompt, ids), ids).detach() - logps
            loss += 0.5 * (gap.exp() - gap - 1).sum() / TOKENS - logps.sum() / TOKENS
        if step % every == 0:
            reference = copy.deepcopy(plain.model)
        plain.step(loss)

    class Imitates(Plugin):
        def setup(self, run):
            return Needs(all_rows=True)

        def objective(self, tokens):
            return -tokens.logps

    settings = {"beta": 0.5, "use_bias_correction_kl": False, "num_iterations": 4, "max_steps": 4}
    trainer = trainer_of(Trails(every=every), Imitates(), **settings)
    assert trainer.ref_model is None
    assert relative_error(weight_update(trainer), plain.update) < 1e-4
    assert "eval_reward" in trainer.evaluate(trainer.train_dataset)


def test_under_lora_a_copy_is_the_adapter_alone_and_a_resumed_run_has_it(tmp_path):
    build = functools.partial(trainer_of, num_iterations=2, max_steps=5, output_dir=tmp_path)
    whole = build(Distils(model=MovingAverage(0.4)), model=with_adapter(), save_strategy="steps", save_steps=3)
    whole.train()
    (file,) = (tmp_path / "checkpoint-3" / "trl_ext").glob("model-*")
    assert set(load_file(file)) == {name for name, _ in whole.model.named_parameters() if "lora_" in name}
    resumed = build(Distils(model=MovingAverage(0.4)), model=with_adapter())
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-3")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_an_average_of_half_precision_weights_keeps_its_small_moves(tmp_path):
    model, settings = tiny_model().bfloat16(), {"save_strategy": "steps", "save_steps": 1, "output_dir": tmp_path}
    before = model.lm_head.weight.detach().double()
    trainer_of(Distils(model=MovingAverage(0.001)), model=model, learning_rate=1.0, **settings).train()
    (file,) = (tmp_path / "checkpoint-1" / "trl_ext").glob("model-*")
    moved = load_file(file)["lm_head.weight"].double() - before
    assert relative_error(moved, 0.001 * (model.lm_head.weight.detach().double() - before)) < 0.01


class Reads(Plugin):
    models: dict

    def setup(self, run):
        return Needs(models=self.models)


def test_the_services_read_a_model_an_adapter_and_a_snapshot(teacher, tmp_path):
    base = tiny_model(hidden_size=16)
    base.name_or_path = teacher[0]
    adapted = get_peft_model(base, LoraConfig(**LORA))
    adapted.save_pretrained(tmp_path)
    run = FakeRun(Reads(models={"model": Frozen(teacher[0]), "adapter": Frozen(str(tmp_path)), "old": Snapshot()}))
    rows = [Rollout(tuple(prompt), tuple(ids)) for prompt, ids, _ in ROWS]
    contexts = [HINT if i % 2 else None for i in range(len(rows))]

    def assert_reads_as(name, model):
        results = run.logprobs(rows, 0.5, model=name, contexts=contexts)
        for row, context, result in zip(rows, contexts, results, strict=True):
            expected = distributions(model, context or row.prompt_ids, row.completion_ids, 0.5)
            assert result.logps == pytest.approx(chosen(expected, row.completion_ids).tolist(), abs=1e-4)

    assert_reads_as("model", teacher[1])
    assert_reads_as("adapter", adapted)
    assert_reads_as("old", tiny_model())
    run._trainer.model.load_state_dict(tiny_model(initializer_range=0.3).state_dict())
    assert_reads_as("old", tiny_model())
    assert_reads_as(None, tiny_model(initializer_range=0.3))
    for row, result in zip(rows, run.divergences(rows, Divergence("model", 0.3)), strict=True):
        p, q = (
            distributions(m, row.prompt_ids, row.completion_ids)
            for m in (tiny_model(initializer_range=0.3), teacher[1])
        )
        assert result == pytest.approx(mixed_divergence(p, q).tolist(), abs=1e-5)
    run.snapshot("old")
    assert_reads_as("old", tiny_model(initializer_range=0.3))
    with pytest.raises(UsageError, match="only a Snapshot"):
        run.snapshot("model")


def test_a_policy_whose_head_is_padded_further_than_the_teachers_may_sample_the_padding(teacher):
    padded = tiny_model(vocab_size=len(TOKENIZER) + 5)
    run = FakeRun(Reads(models={"model": Frozen(teacher[0])}), model=padded)
    row, ending = Rollout((5,), (6, len(TOKENIZER) + 2, 7)), [6, TOKENIZER.eos_token_id, 7]
    (result,) = run.logprobs([row], model="model")
    assert result.logps == pytest.approx(chosen(distributions(teacher[1], [5], ending), ending).tolist(), abs=1e-5)


@pytest.mark.parametrize("case", ["environment", "images and tools", "turn prompts"])
def test_on_episodes_a_comparison_covers_the_policys_tokens(case):
    """A model's top 1 is at least as likely as its sampled token, and its own log-probs are the policy's."""
    seen = []

    class Watches(Distils):
        def objective(self, tokens):
            seen.append([values[tokens.mask].detach() for values in (tokens.logps, tokens.other_logps)])
            seen[-1] += [tokens.top_logps[tokens.mask].detach(), tokens.other_top_logps[tokens.mask]]
            seen[-1] += [tokens.entropy[tokens.mask]]
            return -tokens.top_logps[:, :, 0]

    recorder = Recorder()
    plugins = [Watches(model=Snapshot(), k=10_000, hinted=False), recorder]
    if case == "turn prompts":
        with_rollout_func(*plugins, turn_prompt_ids=lambda own: [encode(prompt) for prompt in memory(own)]).train()
    else:
        episode_cases.trainer_for(case, plugins=plugins).train()
    logps, other_logps, top, other_top, entropy = map(torch.cat, zip(*seen, strict=True))
    assert len(logps) == sum(row.length for group in recorder.trained[0] for row in group.rollouts)
    torch.testing.assert_close(other_logps, logps)
    torch.testing.assert_close(other_top, top)
    torch.testing.assert_close(-(top.exp() * top).sum(dim=1), entropy)


def test_named_values_arrive_padded_and_survive_a_checkpoint(tmp_path):
    class Scales(Plugin):
        def setup(self, run):
            return Needs(all_rows=True, token_scope="row")

        def shape_advantages(self, groups):
            rows = [row.replace(values={"scale": range(len(row.completion_ids))}) for row in groups[0].rollouts]
            return [groups[0].with_rollouts(rows), groups[1]]

        def objective(self, tokens):
            return -tokens.values("scale", missing=0.5) * tokens.logps

    plain = PlainPolicy()
    for _ in range(2):
        scales = [torch.arange(len(ids)) if i < 4 else 0.5 for i, (_, ids, _) in enumerate(ROWS)]
        logps = [chosen(distributions(plain.model, prompt, ids), ids) for prompt, ids, _ in ROWS]
        plain.step(-sum((scale * of_row).sum() for scale, of_row in zip(scales, logps, strict=True)) / TOKENS)
    build = functools.partial(trainer_of, Scales(), num_iterations=2, max_steps=2, output_dir=tmp_path)
    build(save_strategy="steps", save_steps=1).train()
    update = weight_update(build(), resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert relative_error(update, plain.update) < 1e-4


@pytest.mark.parametrize(
    ("plugins", "settings", "message"),
    [
        (
            [Trails(every=1), Reads(models={"r": Snapshot(reference=True)})],
            {},
            "only one plugin can replace the reference",
        ),
        ([Trails(every=1)], {"beta": 0.1, "sync_ref_model": True}, "Switch sync_ref_model off"),
        ([Distils(model=Frozen())], {"entropy_coef": 0.1}, "the entropy bonus would be lost"),
        ([Distils(model=Frozen("http://localhost:1"))], {}, "needs whole distributions"),
    ],
)
def test_what_cannot_work_is_refused(plugins, settings, message):
    with pytest.raises(UsageError, match=message):
        trainer_of(*plugins, **settings)
