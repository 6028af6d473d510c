"""What becomes of requests, rows and groups that a plugin changes."""

from tests.helpers.inline_plugins import ROLLOUTS, plugin
from trl_ext import Group, Needs, Request, Rollout
from trl_ext.testing import Recorder, make_trainer, relative_error, tiny_tokenizer, weight_update

SCRIPT = {"a": ["hello", "no", "y", "n"], "b": ["n"] * 4}


def test_a_shaped_request_is_sampled_its_way_and_trained_under_the_groups_prompt():
    def shape_requests(self, requests):
        return [Request("bb?", max_tokens=2, meta={"note": "cut"}), *requests[1:]]

    recorder = Recorder()
    make_trainer(
        ["a?"], ROLLOUTS | {"bb?": ["yonder"]}, plugins=[plugin(shape_requests=shape_requests), recorder]
    ).train()
    first, second, *_ = recorder.drawn[0][0].rollouts
    assert (first.text, first.correct, first.fresh, first.meta) == ("yo", True, True, {"note": "cut"})
    assert first.prompt_ids == second.prompt_ids


def test_a_surplus_prompt_takes_its_siblings_along_but_not_a_stored_group():
    def edit_groups(self, groups, run):
        old = [rollout.replace(origin="mine", step=-1) for rollout in groups[-1].rollouts]
        return [*groups, groups[-1].sibling(old[:2]), run.group(2, old[:3])]

    hooks = {"setup": lambda self: Needs(prompts_per_round=3), "keep_group": lambda self: True}
    recorder = Recorder()
    make_trainer(ROLLOUTS | {"c": ["y"] * 4}, plugins=[plugin(edit_groups=edit_groups, **hooks), recorder]).train()
    assert [(group.prompt_id, len(group.rollouts)) for group in recorder.trained[0]] == [(0, 4), (1, 4), (2, 3)]


def test_new_tokens_clear_what_was_known_of_the_old_ones():
    row = Rollout((1,), (2, 3), rewards={"r": 1.0}, reward=1.0, correct=True, behaviour_logps=(-1, -1), advantage=0.5)
    assert row.replace(prompt_ids=(9,)) == Rollout((9,), (2, 3))
    assert row.replace(completion_ids=(4,), text="x") == Rollout((1,), (4,), "x")
    assert row.replace(completion_ids=[2, 3]) == row


def test_ids_that_would_encode_otherwise_survive_replay_and_use_as_a_prefix():
    recorder, letters = Recorder(), tuple(tiny_tokenizer()("hello")["input_ids"])
    correction = {"reflect": 1, "inject": 0, "replace": 0, "interjection": "!"}
    plugins = [{"replay": {"min_cache_to_replay": 4}}, {"edge-correction": correction}, recorder]
    trainer = make_trainer(list(SCRIPT), lambda p, i, _: SCRIPT.get(p, "nnnn")[i % 4], plugins=plugins, max_steps=2)
    trainer.processing_class.add_tokens(["hello"])
    assert len(trainer.processing_class("hello")["input_ids"]) == 1
    trainer.train()
    rows = [row for group in recorder.trained[1] for row in group.rollouts if row.text.startswith("hello")]
    assert {(row.origin, row.completion_ids[:5]) for row in rows} == {("replay", letters), ("edge-correction", letters)}


def test_the_texts_of_chats_are_their_last_replies():
    def chat(content):
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": content}]

    parts = [{"type": "text", "text": "a"}, {"type": "image", "text": None}, {"type": "text", "text": "b"}]
    cells = {"plain": chat("x"), "parts": chat(parts), "several": [chat("x"), chat(parts)], "empty": chat(None)}
    assert [Group(0, cells, ()).texts(column) for column in cells] == [["x"], ["ab"], ["x", "ab"], []]


def test_the_off_policy_mask_reaches_a_stale_row_that_the_sampler_never_reported_on():
    def update(**changes):
        def edit_groups(self, groups, run):
            stale = run.rollout_from_text("a", "no").replace(advantage=-1.0, behaviour_logps=(-4.0,) * 3, **changes)
            return [*groups, groups[0].sibling([stale])]

        def rollout_func(prompts, _):
            ids = [tiny_tokenizer()(text + "<eos>")["input_ids"] for text in SCRIPT["a"]]
            logprobs = [[-9.0] * len(row) for row in ids]
            return {"prompt_ids": tiny_tokenizer()(prompts)["input_ids"], "completion_ids": ids, "logprobs": logprobs}

        settings = {"rollout_func": rollout_func, "off_policy_mask_threshold": 0.1, "epsilon": 1.0}
        return weight_update(make_trainer(["a"], plugins=[plugin(edit_groups=edit_groups)], **settings))

    assert relative_error(update(), update(weight=0.0)) < 1e-5
