import numpy as np
import pytest
import torch

from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    Tally,
    call,
    make_trainer,
    relative_error,
    standardise,
    tiny_image,
    weight_update,
)

VISITS = [["no", "yes", "nah", "n"], ["nix", "nope", "non", "never"]]


def test_a_failed_group_gets_an_earlier_success_with_a_ratio_of_one():
    policy = PlainPolicy()
    for texts in (VISITS[0], ["yes", *VISITS[1][1:]]):
        advantages = standardise([float(text == "yes") for text in texts])
        policy.step(-torch.cat([a * policy.logps("a", t) for a, t in zip(advantages, texts, strict=True)]).mean())
    settings = {"plugins": ["arpo"], "max_steps": 2, "per_device_train_batch_size": 4}
    trainer = make_trainer(["a"], lambda _, sample, visit: VISITS[visit][sample], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize("image", [None, tiny_image(0)], ids=["text", "with an image"])
def test_an_episode_comes_back_with_the_reward_of_its_environment_and_its_image(image):
    won, lost = [call("add", n=1), "1", call("add", n=2), "3", "ok"], [call("add", n=2), "2", "hm"]
    visits = [[lost, won, ["no"], ["n"]], [["nix"], lost, ["non"], ["never"]]]
    row = {"prompt": "q"} if image is None else {"prompt": "q", "image": image}
    settings = {"plugins": ["arpo"], "max_steps": 2, "environment_factory": Tally, "reward_funcs": None}
    trainer = make_trainer([row], lambda _, sample, visit: visits[visit][sample][::2], **settings)
    policy = PlainPolicy(trainer.model)
    for episodes in (visits[0], [won, *visits[1][1:]]):
        pairs = zip(standardise([float(texts is won) for texts in episodes]), episodes, strict=True)
        policy.step(-torch.cat([a * torch.cat(policy.turn_logps("q", texts, image)) for a, texts in pairs]).mean())
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.vectors("arpo-replay")
def test_the_authors_buffer(case):
    scores, expected, recorder = np.array(case["inputs"]["task_scores"]), case["outputs"], Recorder()
    steps, tasks, size = scores.shape
    trainer = make_trainer(
        [*map(str, range(tasks))],
        lambda prompt, sample, visit: str((visit * tasks + int(prompt)) * size + sample),
        reward_funcs=[
            lambda completions, **_: [scores.flat[int(text)] for text in completions],
            lambda completions, **_: [int(text) % 2 for text in completions],  # which it must not judge by
        ],
        plugins=[{"arpo": {k: v for k, v in case["options"].items() if k != "num_generations"}}, recorder],
        num_generations=size,
        per_device_train_batch_size=size * tasks,
        max_steps=steps,
    )
    trainer.train()
    for step, groups in enumerate(recorder.trained):
        for task, group in enumerate(groups):
            first, *rest = (int(row.text) for row in group.rollouts)
            replaced, ids = expected["replaced"][step][task], expected["row_ids"][step][task]
            assert (not group.rollouts[0].fresh, rest) == (replaced, ids[1:])
            assert first in (expected["buffer_after"][step - 1][task] if replaced else ids[:1])
    stored = trainer.plugins["arpo"].state_dict()
    assert [[int(row.text) for row in stored.get(task, [])] for task in range(tasks)] == expected["buffer_after"][-1]
