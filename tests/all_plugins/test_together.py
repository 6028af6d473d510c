"""Pairs of plugins in which one could quietly undo the other."""

import pytest

from trl_ext import UsageError
from trl_ext.prompts import with_question
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, weight_update

REPLACE = {"edge-correction": {"reflect": 0, "inject": 0, "replace": 1}}


def train(with_columns, prompts, plugins, steps=1):
    """A prompt has as many correct rollouts, of four, as it has letters y."""
    recorder, data = Recorder(), with_columns(prompts, solution=["yes"] * len(prompts))
    script = lambda prompt, sample, _: "y" if sample < prompt.count("y") else "n"  # noqa: E731
    trainer = make_trainer(data, script, plugins=[*plugins, recorder], max_steps=steps)
    trainer.train()
    return trainer, [[(group.prompt, len(group.rollouts)) for group in batch] for batch in recorder.trained]


def test_gates_and_rates_rest_on_what_the_policy_drew(with_columns, logged):
    trainer, batches = train(with_columns, ["none", "yy"], [REPLACE, "ahpo", "rlep", "dcpo"])
    assert batches == [[("none", 5), ("yy", 5), ("none", 1)]]
    assert logged(trainer, "dcpo/alpha") == pytest.approx([0.1 / (0.1 + 2 / 8)])


def test_an_added_group_does_not_fill_its_prompts_place(with_columns):
    _, batches = train(with_columns, ["a", "b", "yy", "yyy"], ["ahpo", "dynamic-sampling"])
    assert batches == [[("yy", 4), ("yyy", 4)]]


def test_a_refill_from_a_bank_does_and_later_editors_see_it(with_columns):
    _, batches = train(with_columns, ["Ayy", "Byy", "a", "b", "Cyy", "Dyy"], ["vcrl", "rlep", "dynamic-sampling"], 2)
    assert batches == [[("Ayy", 5), ("Byy", 5)]] * 2


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["edge-correction", "rltf"], "List 'rltf' first"),
        (["luffy", "vcrl"], "List 'vcrl' first"),
        (["luffy", {"reflect-retry": {"train_attempts": False}}], "train_attempts"),
    ],
)
def test_a_plugin_that_would_be_undone_is_refused(with_columns, plugins, message):
    with pytest.raises(UsageError, match=message):
        train(with_columns, ["a", "b"], plugins)


@pytest.mark.parametrize(
    "plugins",
    [
        *(["tba", other] for other in ("d3s", "text2grad", "remix", "dynamic-sampling")),
        ["a-star-po", "d3s"],
        ["nft", "text2grad"],
        ["d3s", "text2grad"],
        ["clpo", "expo"],
    ],
    ids="+".join,
)
def test_plugins_that_would_undo_each_other_are_refused(plugins):
    with pytest.raises(UsageError, match=f"{plugins[1]!r}"):
        make_trainer(["a", "b"], plugins=plugins)


def test_spear_replays_by_the_rewards_as_drawn():
    def replayed(*others):
        recorder, spear = Recorder(), {"spear": {"replay_size": 1, "warmup_batches": 0}}
        script = {prompt: ["yes", "no", "nah", "n"] for prompt in "ab"}
        make_trainer(script, plugins=[*others, spear, recorder], max_steps=2).train()
        return [row.advantage for group in recorder.trained[1] for row in group.rollouts if row.origin == "spear"]

    assert replayed("max-at-k") == replayed() == pytest.approx([1.5], abs=1e-4)


def test_a_new_task_does_not_take_the_value_of_its_prompt():
    recorder, plugins = Recorder(), [{"a-star-po": {"column": "v"}}, {"rise": {"template": "{response}?"}}]
    make_trainer([{"prompt": "a", "v": 9}], lambda *_: "no", plugins=[*plugins, recorder]).train()
    assert [group.rollouts[0].advantage for group in recorder.trained[0]] == pytest.approx([-9, 0])


def test_a_begun_reply_is_kept_in_a_changed_prompt():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "So"}]
    assert with_question(chat, "b") == [{"role": "user", "content": "b"}, chat[1]]


def all_wrong(plugins, prompts=2, script=lambda prompt, sample, _: "n" * (sample % 4 + 1), **settings):
    recorder, rows = Recorder(), [{"prompt": f"p{i}", "solution": "yes"} for i in range(prompts)]
    trainer = make_trainer(rows, script, plugins=[*plugins, recorder], **settings)
    return weight_update(trainer), recorder.trained[0], trainer


@pytest.mark.parametrize("rescuer", ["luffy", "rlep", "tempsamp"])
def test_vcrl_leaves_failed_groups_to_a_plugin_that_rescues_them(rescuer):
    assert relative_error(all_wrong(["vcrl", rescuer])[0], all_wrong([rescuer])[0]) < 1e-4


def test_vcrl_drops_the_failed_groups_that_no_plugin_has_changed():
    assert [len(group.rollouts) for group in all_wrong(["vcrl", "ahpo"])[1]] == [1, 1]
    script = {"a": ["y", "n", "n", "y"], "b": ["n", "nn", "nnn", "no"]}
    update = weight_update(make_trainer(script, plugins=["vcrl", "arpo"]))
    assert relative_error(update, weight_update(make_trainer({"a": script["a"]}))) < 1e-4


def test_an_editor_that_got_no_group_does_not_blame_its_column():
    trainer = make_trainer([{"prompt": "a", "solution": "yes"}], lambda *_: "y", plugins=["vcrl", "luffy"])
    trainer.train()
    assert trainer.outcomes[1].idle_reason == "the plugins before it dropped every sampled group"


@pytest.mark.parametrize("adder", ["ahpo", {"expo": {"answer_template": "{answer}"}}], ids=str)
def test_the_rows_of_dropped_prompts_fill_no_more_than_the_empty_places(adder):
    _, trained, _ = all_wrong([adder, "dynamic-sampling"], prompts=18)
    assert [(group.prompt, len(group.rollouts)) for group in trained] == [("p0", 1), ("p1", 1)]


def test_the_dead_rows_of_dropped_prompts_do_not_share_the_normaliser():
    def script(prompt, sample, _):
        return "y" if prompt in ("p16", "p17") and sample == 0 else "no"

    rltf = {"rltf": {"critic": "template"}}
    update, trained, _ = all_wrong([rltf, "dynamic-sampling"], prompts=18, script=script)
    assert {group.prompt for group in trained} == {"p16", "p17"}
    unfiltered = make_trainer(["p16", "p17"], script, plugins=[rltf])
    assert relative_error(update, weight_update(unfiltered)) < 0.5  # less the flat second turns, which the filter drops


@pytest.mark.parametrize(
    ("plugin", "gain"),
    [
        ({"tba": {"recent_share": 1}}, 2 / 0.012),
        ({"a-star-po": {"column": "value", "kl_temperature": 0.5}}, 1),
        ({"nft": {"level": "sequence"}}, 1),
        ({"rec": {"regularizer": "sequence-k2"}}, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_an_expert_counts_as_one_more_sequence_beside_a_loss_of_sequences(plugin, gain, loss_type):
    def update(*plugins):
        rows, script = [{"prompt": "a", "solution": "yellow", "value": 0.5}], {"a": ["yes", "no", "nah", "n"]}
        return weight_update(make_trainer(rows, script, plugins=plugins, loss_type=loss_type))

    expert = PlainPolicy()
    expert.step(-gain * expert.logps("a", "yellow").sum() / 4)
    order = ("ahpo", plugin) if "nft" in plugin else (plugin, "ahpo")
    assert relative_error(update(*order), update(plugin) + expert.update) < 1e-4
