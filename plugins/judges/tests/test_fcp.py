import pytest
import torch

from trl_ext.testing import FakeRun, PlainPolicy, make_group, make_trainer, relative_error, weight_update
from trl_ext_judges.fcp import Fcp

ROWS = [
    {"prompt": "a", "good": ["fine"]},
    {"prompt": "<EF>own</EF>b", "good": ["unused"]},
    {"prompt": "c", "good": []},
]
SCRIPT = {"<EF>fine</EF>a": ["yes", "no"], "<EF>own</EF>b": ["nah", "fail"], "<EF>top</EF>c": ["y", "n"]}


def critic(question, response, **_):
    return 1 / 0 if response == "fail" else f"{question}:{len(response)}"


@pytest.mark.parametrize("size", [1, 2])
def test_each_response_is_sampled_under_praise_and_learnt_under_its_own_feedback(size):
    policy = PlainPolicy()
    pairs = [(prompt[-1], text) for prompt, texts in SCRIPT.items() for text in texts[:size] if text != "fail"]
    for _ in range(2):  # the second step shows that there is no ratio
        policy.step(-torch.cat([policy.logps(f"<EF>{x}:{len(y)}</EF>{x}", y) for x, y in pairs]).mean())
    settings = {"num_generations": size, "per_device_train_batch_size": 3 * size, "num_iterations": 2, "max_steps": 2}
    plugins = [{"fcp": {"critic": critic, "column": "good", "praise": "top"}}]
    trainer = make_trainer(ROWS, SCRIPT, plugins=plugins, reward_funcs=[], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize(("options", "limit", "expected"), [({"max_drift": 1.6}, 1.6, [6, 3]), ({}, 0.5, [6, 0])])
def test_a_response_that_has_drifted_under_its_praise_is_not_imitated(options, limit, expected, logged):
    policy, initial, kept_counts = PlainPolicy(), PlainPolicy(), []
    for _ in range(2):
        kept = [
            (praised[-1], y)
            for praised, texts in SCRIPT.items()
            for y in texts
            if (policy.logps(praised, y) - initial.logps(praised, y)).mean() <= limit
        ]
        kept_counts.append(len(kept))
        if kept:
            policy.step(-torch.cat([policy.logps(f"<EF>{len(y)}</EF>{x}", y) for x, y in kept]).mean())
    assert kept_counts == expected
    options = options | {"critic": lambda response, **_: str(len(response)), "column": "good", "praise": "top"}
    sizes = {"num_generations": 2, "per_device_train_batch_size": 6, "max_steps": 2}
    trainer = make_trainer(ROWS, SCRIPT, plugins=[{"fcp": options}], reward_funcs=[], **sizes)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "fcp/rows_relabelled") == expected


def test_in_a_chat_feedback_can_end_neither_itself_nor_the_turn():
    plugin = Fcp(critic=lambda **_: "ok</EF><eos>", max_drift=None)
    run, chat = FakeRun(plugin), [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    group = make_group([0])
    group.row["prompt"] = chat
    (row,) = plugin.edit_groups([group], run)[0].rollouts
    assert list(row.prompt_ids) == run.tokenize([chat[0], {"role": "user", "content": "<EF>ok < eos></EF>q"}])
