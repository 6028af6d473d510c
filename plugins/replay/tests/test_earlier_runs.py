import shutil

import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    Tally,
    call,
    make_trainer,
    relative_error,
    standardise,
    tiny_image,
    tiny_tokenizer,
    weight_update,
)

EARLIER = {"a": ["yes", "no", "nah", "n"], "bb": ["yo", "nope", "yep", "nix"]}
SAVED = {"save_strategy": "steps", "save_steps": 1}


def replay(source, **options):
    return {"replay": {"earlier_runs": source, "min_cache_to_replay": 4} | options}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    make_trainer(EARLIER, plugins=["replay"], output_dir=str(folder), **SAVED).train()
    return folder


def test_rows_join_the_prompt_with_their_text_and_are_scored_again_and_weighed_against_their_writer(
    earlier, surrogate, caplog
):
    """Here "bb" is the first row and has another answer, and the policy has moved from the one that wrote them."""
    fresh, writer = ["n", "y", "ya", "yes"], PlainPolicy()
    first = make_trainer({"bb": EARLIER["bb"]}, learning_rate=0.01)
    first.train()
    policy, terms = PlainPolicy(first.model), []
    for texts in (fresh, EARLIER["bb"]):
        for text, advantage in zip(texts, standardise([float(text[0] == "n") for text in texts]), strict=True):
            old = (policy if texts is fresh else writer).logps("bb", text).detach()
            terms.append(surrogate(policy.logps("bb", text) - old, advantage))
    policy.step(torch.cat(terms).mean())

    rows = [{"prompt": "bb", "answer": "n"}]
    trainer = make_trainer(rows, {"bb": fresh}, model=first.model, plugins=[replay(str(earlier))])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert f"loaded 4 rollouts of 1 prompts from {earlier / 'checkpoint-1'}" in caplog.text
    assert "Left out: 4 whose prompt is not in the training set" in caplog.text


def test_another_plugin_can_start_from_them_and_a_resumed_run_does_not_load_them_again(earlier, tmp_path, caplog):
    def trainer(recorder):
        tba = {"tba": {"earlier_runs": [earlier / "checkpoint-1"], "recent_share": 0, "initial_beta": 8}}
        settings = {"output_dir": str(tmp_path), "max_steps": 2} | SAVED
        return make_trainer(["bb", "a"], lambda *_: "new", plugins=[tba, recorder], **settings)

    recorder = Recorder()
    trainer(recorder).train()
    trained = {group.prompt: sorted(row.text for row in group.rollouts) for group in recorder.trained[0]}
    assert trained == {prompt: sorted(texts) for prompt, texts in EARLIER.items()}
    caplog.clear()
    trainer(Recorder()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert "loaded" not in caplog.text


def test_another_vocabulary_is_refused(earlier, tmp_path):
    copy = shutil.copytree(earlier / "checkpoint-1" / "trl_ext", tmp_path / "trl_ext").parent
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(copy)
    with pytest.raises(UsageError, match="a different vocabulary: 1 of its tokens, such as '<think>'"):
        make_trainer(EARLIER, plugins=[replay(str(copy))]).train()


def test_damage_to_the_rollouts_is_refused_and_weights_may_be_missing(earlier, tmp_path):
    copy = shutil.copytree(earlier / "checkpoint-1", tmp_path / "copy", ignore=shutil.ignore_patterns("model.*"))
    state = copy / "trl_ext" / "state.json"
    state.write_text(state.read_text().replace('"yes"', '"yet"'))
    with pytest.raises(UsageError, match=r"state\.json is damaged"):
        make_trainer(EARLIER, plugins=[replay(str(copy))]).train()


@pytest.mark.parametrize(("name", "message"), [("nowhere", "is not a folder"), ("", "holds no trl-ext checkpoint")])
def test_a_source_without_a_checkpoint_is_refused_at_once(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(EARLIER, plugins=[replay(str(tmp_path / name))])


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ({"plugins": ["rloo"]}, {}, "no plugin that stores them"),
        ({}, {"max_completion_length": 1}, "4 longer than max_completion_length"),
        ({}, {"reward_funcs": lambda completions, **_: [None] * len(completions)}, "4 that no reward could score"),
        pytest.param({"image": tiny_image(0)}, {}, "4 with images", marks=pytest.mark.long),
    ],
    ids=["no buffer", "too long", "unscorable", "images"],
)
def test_a_source_that_gives_nothing_is_refused_with_the_reason(tmp_path, before, now, message):
    row = {"prompt": "a"} | {key: before[key] for key in before.keys() & {"image"}}
    plugins = before.get("plugins", ["replay"])
    make_trainer([row], EARLIER, plugins=plugins, output_dir=str(tmp_path), **SAVED).train()
    with pytest.raises(UsageError, match=message):
        make_trainer([row], EARLIER, plugins=[replay(str(tmp_path))], **now).train()


def test_an_episode_keeps_its_turns_and_the_reward_of_its_environment_unless_the_rewards_have_changed(tmp_path):
    script = {"q": [[call("add", n=1), call("add", n=2), "ok"], ["no"], ["n"], ["nah"]]}
    playing, before, now = {"environment_factory": Tally}, Recorder(), Recorder()
    make_trainer(script, plugins=["replay", before], output_dir=str(tmp_path), **playing, **SAVED).train()
    make_trainer(script, plugins=[replay(str(tmp_path)), now], **playing).train()

    def facts(group):
        return [(row.completion_ids, row.mask, row.turns, row.reward) for row in group.rollouts]

    assert facts(now.trained[0][1]) == facts(before.drawn[0][0])
    with pytest.raises(UsageError, match="4 episodes that were scored with other reward_funcs"):
        make_trainer(script, plugins=[replay(str(tmp_path))], reward_funcs=None, **playing).train()
