import pytest
import torch

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update

SCRIPT = {"a": ["no", "nah", "n", "never"], "bb": ["y", "nope", "n", "nix"]}


def test_solutions_are_appended_scored_and_trained_like_sampled_rows(with_columns):
    solutions = {"a": ["yes", "not so"], "bb": ["yonder"]}
    policy, terms = PlainPolicy(), []
    for prompt, texts in SCRIPT.items():
        rows = texts + solutions[prompt]
        advantages = standardise([float(text[0] == "y") for text in rows])
        terms += [a * policy.logps(prompt, text) for a, text in zip(advantages, rows, strict=True)]
    policy.step(-torch.cat(terms).mean())
    trainer = make_trainer(with_columns(SCRIPT, solution=[*solutions.values()]), SCRIPT, plugins=["rlep"])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_each_visit_draws_afresh_without_replacement(with_columns, shown):
    recorder, data = Recorder(), with_columns(SCRIPT, solution=[["y1", "y2", "y3"], []])
    make_trainer(data, SCRIPT, plugins=["rlep", recorder], max_steps=12).train()
    assert {tuple(shown(batch)[0][4:]) for batch in recorder.trained} == {("y1", "y2"), ("y1", "y3"), ("y2", "y3")}
    assert all(shown(batch)[1] == SCRIPT["bb"] for batch in recorder.trained)


@pytest.mark.vectors("rlep")
def test_the_authors_advantages(case, with_columns):
    options, rewards, recorder = case["options"], case["inputs"]["rewards"], Recorder()
    size = options["num_generations"]
    whole = size + options["num_replays"]
    starts = range(0, len(rewards), whole)
    data = with_columns([*map(str, starts)], solution=[[*map(str, range(s + size, s + whole))] for s in starts])
    make_trainer(
        data,
        lambda prompt, sample, _: str(int(prompt) + sample),
        reward_funcs=lambda completions, **_: [rewards[int(text)] for text in completions],
        plugins=[{"rlep": {"num_replays": options["num_replays"]}}, recorder],
        num_generations=size,
        per_device_train_batch_size=size * len(starts),
    ).train()
    advantages = [row.advantage for group in recorder.trained[0] for row in group.rollouts]
    assert advantages == pytest.approx(case["outputs"]["advantages"], rel=5e-4)  # TRL adds 1e-4 to the std, not 1e-6
