"""Rows keep their images wherever plugins take them, and hold no pixels that the training set has."""

import datasets
import pytest
import torch
import trl

from tests.helpers.episode_cases import Nothing, trainer_for
from tests.helpers.inline_plugins import each_rollout, plugin
from trl_ext import Buffer, Request, Rollout, UsageError, prompts
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    call,
    make_trainer,
    relative_error,
    tiny_image,
    weight_update,
    weights,
)
from trl_ext.testing.agents import script_agent, script_by_question, tiny_processor, tiny_vision_model
from trl_ext.trainer import get_session

SCRIPT = {"q": ["yes", "no", "nope", "y"], "r": ["n", "yep", "nay", "x"]}


def look() -> list:
    """Take a picture."""
    return [{"type": "image", "image": tiny_image(7)}, {"type": "text", "text": "here"}]


def chat(*parts):
    return [
        {"role": "user", "content": [{"type": "image"} if p is None else {"type": "text", "text": p} for p in parts]}
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "q", "images": [tiny_image(0), tiny_image(1)]}, {"prompt": "r", "images": [tiny_image(2)]}],
        [
            {"prompt": "q", "images": [tiny_image(0).convert("RGBA")]},
            {"prompt": "r", "images": [tiny_image(2).convert("L")]},
        ],
        [{"prompt": chat("q", None, "?"), "image": tiny_image(0)}, {"prompt": chat(None, "r"), "image": tiny_image(1)}],
    ],
    ids=["several", "not RGB", "placeholders"],
)
def test_any_layout_of_images_gives_trls_update(rows):
    expected = weight_update(make_trainer(rows, SCRIPT, trainer_class=trl.GRPOTrainer))
    assert relative_error(weight_update(make_trainer(rows, SCRIPT, plugins=[Nothing()])), expected) < 1e-4


def test_a_tools_image_gives_trls_update_and_is_stored_with_its_row(tmp_path):
    script = {"q": [[call("look"), "yes"], ["no"], [call("look"), call("look"), "no"], ["y"]]}
    settings = {"tools": [look], "num_iterations": 2, "max_steps": 2}

    def trainer(**more):
        return make_trainer([{"prompt": "q", "image": tiny_image(0)}], script, **settings, **more)

    recorder = Recorder()
    whole = trainer(plugins=[recorder], save_strategy="steps", save_steps=1, output_dir=tmp_path)
    assert relative_error(weight_update(whole), weight_update(trainer(trainer_class=trl.GRPOTrainer))) < 1e-4
    row = recorder.drawn[0][0].rollouts[0]
    assert row.images == ((0, 0),)
    assert row.episode.images[0].startswith(b"\x89PNG")
    assert row.messages[1]["content"][0] == {"type": "image"}
    buffer = Buffer(10**6, state={0: [row]})
    assert buffer.tokens > len(row.prompt_ids) + len(row.completion_ids)

    resumed = trainer(plugins=[Recorder()])
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_images_that_the_training_set_cannot_give_again_travel_with_their_rows():
    rows = [{"prompt": chat(None, question), "answer": "y", "image": tiny_image(i)} for i, question in enumerate("qr")]
    dataset, recorder = datasets.Dataset.from_list(rows), Recorder()
    expected = weight_update(make_trainer(dataset, SCRIPT, plugins=[Nothing()]))
    seeing = {"model": tiny_vision_model(), "processing_class": tiny_processor(), "plugins": [recorder]}
    script_agent(seeing["model"], script_by_question(SCRIPT))
    streamed = make_trainer(dataset.to_iterable_dataset(), accelerator_config={"dispatch_batches": False}, **seeing)
    assert relative_error(weight_update(streamed), expected) < 1e-6
    assert isinstance(recorder.drawn[0][0].rollouts[0].images[0], bytes)


def test_a_request_is_sampled_and_a_written_row_is_read_with_its_image():
    rows, results = [], []

    def end_step(self, drawn, run):
        asked = [prompts.with_question(group.prompt, "what?") for group in drawn]
        rows.extend([*run.generate([Request(prompt) for prompt in asked]), run.rollout_from_text(asked[1], "that")])
        results.extend(run.logprobs(rows))

    data = [{"prompt": "q", "image": tiny_image(i)} for i in range(2)]
    greedy = {"generation_kwargs": {"do_sample": False}, "max_completion_length": 6}
    make_trainer(data, plugins=[plugin(end_step=end_step)], **greedy).train()
    assert [row.images for row in rows] == [((0, 0),), ((1, 0),), ((1, 0),)]
    model, processor = tiny_vision_model(), tiny_processor()
    for i, row in enumerate(rows[:2]):
        inputs = processor(images=[tiny_image(i)], text=["u:<image>what?<eos>a:"], return_tensors="pt")
        assert row.prompt_ids + row.completion_ids == tuple(model.generate(**inputs, max_new_tokens=6)[0].tolist())
    assert rows[0].completion_ids != rows[1].completion_ids
    (expected,) = PlainPolicy(model).turn_logps("what?", ["that"], tiny_image(1))
    assert results[2].logps == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_row_built_by_hand_gets_its_prompts_image_or_is_refused():
    def by_hand(row):
        return Rollout(row.prompt_ids, row.completion_ids, row.text)

    expected = weight_update(trainer_for("images", plugins=[Nothing()]))
    rebuilt = trainer_for("images", plugins=[plugin(edit_groups=each_rollout(by_hand))])
    assert relative_error(weight_update(rebuilt), expected) < 1e-6
    blind = plugin(end_step=lambda self, drawn, run: run.logprobs([by_hand(drawn[0].rollouts[0])]))
    with pytest.raises(UsageError, match="the rollout has no image"):
        trainer_for("images", plugins=[blind]).train()


def in_trls_loop(**settings):
    """Each batch is trained on for two steps, so the checkpoint after the first holds it."""
    rows = [{"prompt": "q", "images": [tiny_image(0), tiny_image(1)]}, {"prompt": "r", "images": [tiny_image(2)]}]
    return make_trainer(rows, SCRIPT, num_iterations=2, max_steps=2, save_strategy="steps", save_steps=1, **settings)


def test_trls_loop_resumes_in_the_middle_of_a_batch_with_its_images(tmp_path):
    whole, resumed = in_trls_loop(output_dir=tmp_path), in_trls_loop()
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_saved_batch_of_pixel_values_is_generated_again_and_not_trained_on_without_them(tmp_path, caplog):
    """That is how TRL 1.20 held a batch's images."""
    first, resumed = in_trls_loop(output_dir=tmp_path), in_trls_loop()
    loop = get_session(first).backend.loop
    get_state = loop.trl_loop_state

    def state_with_pixel_values():
        state = get_state()
        for micro_batch in state["batches"][0]:
            micro_batch["pixel_values"] = torch.zeros(len(micro_batch.pop("images")))
        return state

    loop.trl_loop_state = state_with_pixel_values
    first.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert "holds its images as an older TRL did" in caplog.text
    assert all(all(micro_batch["images"]) for micro_batch in resumed._buffered_inputs)


def test_a_tools_image_is_told_from_the_prompts_images():
    script = {"q": [[call("look"), "yes"], ["no"], [call("look"), call("look"), "no"], ["y"]]}
    recorder, row = Recorder(), {"prompt": "q", "images": [tiny_image(0), tiny_image(1)]}
    make_trainer([row], script, tools=[look], plugins=[recorder]).train()
    counts = [(len(row.images), len(row.episode.images)) for row in recorder.drawn[0][0].rollouts]
    assert counts == [(2, 1), (2, 0), (2, 2), (2, 0)]
