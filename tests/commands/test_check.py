"""`trl-ext check` says what a run will do, and the commands say which reward decides."""

import json
from collections import Counter
from pathlib import Path

import peft
import pytest
import transformers

from trl_ext.cli import main
from trl_ext.jobs import job
from trl_ext.recipe import loader
from trl_ext.testing import tiny_model, tiny_tokenizer

REWARDS = """
import json

def style(completions, **_):
    return [1.0] * len(completions)

def partial(completion_ids, **_):
    return [0.25 + ids[0] % 2 / 2 for ids in completion_ids]

def marks(completion_ids, **_):
    return [2 + ids[0] % 2 * 7 for ids in completion_ids]

def silent(completions, **_):
    return [None] * len(completions)

def of_a_rollout(**fields):
    return fields["tool_calls"]

async def judge(prompts, completions, **_):
    with open("calls.jsonl", "a") as file:
        print(json.dumps([prompts, completions]), file=file)
    return [0.7] * len(completions)
"""


@pytest.fixture
def project(recipe, tmp_path):
    """Writes a recipe with these rows, and with these of the rewards above."""

    def write(text="", rows=None, rewards=()):
        (tmp_path / "project" / "graded.py").write_text(REWARDS)
        if rows is not None:
            (tmp_path / "project" / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        names = [f"graded.py:{name}" if f"def {name}(" in REWARDS else name for name in rewards]
        return recipe(f"{text}\nreward_funcs: {json.dumps(names)}" if names else text)

    return write


@pytest.fixture
def check(capsys, monkeypatch):
    """What `check` prints, on one line. It must pass, and load no weights."""

    def run(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a, **k: pytest.fail("weights"))
            assert main(["check", *arguments]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def sums(count):
    return [{"question": f"{i}+{i}=", "answer": 2 * i, "solution": f"#### {2 * i}"} for i in range(count)]


def test_check_shows_the_rewards_and_which_decides(project, check):
    path = project("reward_weights: [0.1, 2]", rewards=["style", "exact_answer"])
    for flags in ([], ["--offline"]):
        words = check(path, *flags)
        assert "style 0.1 exact_answer 2" in words
        assert "correct if 'style' scores at least 1 (correct_threshold)" in words
        assert "first reward, by default: set correctness_reward" in words
    words = check(path, "--correctness_reward", "exact_answer", "--correct_threshold", "0.5")
    assert "correct if 'exact_answer' scores at least 0.5" in words
    assert "by default" not in words


@pytest.mark.parametrize(
    ("size", "text", "visits", "counts"),
    [
        (9, "max_steps: 2", "seen once, and the other 5 never", {1: 4}),
        (4, "max_steps: -1\nnum_train_epochs: 1.3\nfast: false", "seen 1 or 2 times.", {1: 2, 2: 2}),
        (
            7,
            "max_steps: 3\ngradient_accumulation_steps: 2\nsteps_per_generation: 1\nshuffle_dataset: false",
            "seen 1 or 2 times, but the last 1 never",
            {1: 2, 2: 4},
        ),
        (5, "max_steps: -1\nnum_train_epochs: 1.2\nnum_iterations: 2", "up to 2 times, and 1.2 on average", None),
    ],
)
def test_the_steps_and_prompts_are_those_of_the_real_run(project, check, size, text, visits, counts):
    path = project(text, [{"question": f"{i}="} for i in range(size)], ["judge"])
    words = check(path)
    trainer = job.prepare_job(loader.read_recipe(path)).build_trainer()
    trainer.train()
    batches = [json.loads(line)[0] for line in Path("calls.jsonl").read_text().splitlines()]
    drawn = [prompt for prompts in batches for prompt in prompts[::4]]
    assert f"Steps: {trainer.state.global_step}, on {len(batches)} batches" in words
    assert f"Prompts: {len(drawn)} are sampled, for {4 * len(drawn)} rollouts" in words
    assert visits in words
    times = Counter(Counter(drawn).values())
    assert times == counts if counts else max(times) == 2


def test_the_prompt_is_shown_as_the_policy_reads_it_and_stays_text(project, check, tmp_path):
    rows = [{"question": "[red]\x0b1+1\r="}] * 2
    path = project("system_prompt: Add.\nchat_template_kwargs: {mood: calm}", rows)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{{ mood }}"
    tokenizer.save_pretrained(tmp_path / "project" / "model")
    assert r"| s:Add.<eos>u:[red]\x0b1+1\r=<eos>a:calm" in check(path)


def test_a_template_that_refuses_the_prompts_is_named(project, tmp_path, capsys):
    path, tokenizer = project("system_prompt: Add."), tiny_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('System role not supported') }}"
    tokenizer.save_pretrained(tmp_path / "project" / "model")
    assert main(["check", path]) == 2
    assert "System role not supported. Change its messages, system_prompt" in capsys.readouterr().err


def test_the_rewards_score_a_few_of_the_solutions_and_cannot_fail_check(project, check, caplog):
    text = "system_prompt: Add.\nreward_model_name_or_path: org/critic\ncorrectness_reward: exact_answer"
    words = check(project(text, sums(300), ["exact_answer", "of_a_rollout", "judge"]))
    assert "exact_answer 1 1 1 0 judge 0.7 0.7 0.7 0" in words
    assert "'exact_answer' finds 32 of the 32 correct" in words
    assert "'of_a_rollout' gave no scores: KeyError: 'tool_calls'" in words
    assert "'critic' gave no scores: it is a model" in words
    assert "The correctness reward" not in caplog.text
    ((prompts, completions),) = map(json.loads, Path("calls.jsonl").read_text().splitlines())
    due = [[{"role": "assistant", "content": f"#### {2 * int(p[-1]['content'].split('+')[0])}"}] for p in prompts]
    assert completions == due
    assert len(due) == 32


@pytest.mark.parametrize(
    ("text", "reward", "warning"),
    [
        ("answer_column: question", "exact_answer", "finds 4 of 4 of the dataset's own 'solution' wrong"),
        ("", "judge", "scores 0.7, below correct_threshold (1)"),
        ("", "silent", "cannot score 4 of 4"),
        ("correct_threshold: 0.7", "judge", None),
    ],
)
def test_a_deciding_reward_that_rejects_the_solutions_is_a_warning(project, check, caplog, text, reward, warning):
    check(project(text, sums(4), [reward]))
    assert warning in caplog.text if warning else "The correctness reward" not in caplog.text


def test_solutions_are_scored_as_in_a_run_when_the_template_opens_the_reasoning(project, check, tmp_path):
    rows = [{"question": "1+1=", "solution": "<think>One more.</think> 2"}] * 2
    path, tokenizer = project("system_prompt: Add.", rows, ["think_format_reward"]), tiny_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    tokenizer.save_pretrained(tmp_path / "project" / "model")
    assert "'think_format_reward' finds 2 of the 2 correct" in check(path)


def test_check_copes_with_a_stream_an_adapter_and_a_tasks_model(project, check, tmp_path, monkeypatch):
    path = project()
    Path("stream").mkdir()
    Path("stream/train.jsonl").write_text("\n".join(map(json.dumps, sums(1100))))
    words = check(path, "--dataset_name", "stream", "--dataset_streaming", "--max_completion_length", "7")
    assert "Steps: 3, on 3 batches Prompts: 6 are sampled" in words
    assert "too short for 995 of the first 1,000 solutions (99.5%)" in words

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "project" / "model")
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained("adapter")
    assert "| 0+0=" in check(path, "--model_name_or_path", "adapter")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "'exact_answer' finds 32 of the 32 correct" in check("proving-ground")
    assert not (tmp_path / "cache" / "trl-ext").exists()


def test_a_multimodal_model_is_read_through_its_processor(project, check, tmp_path):
    path, tokenizer = project("system_prompt: Add.\nmodel_name_or_path: ./seeing"), tiny_tokenizer()
    tokenizer.chat_template = None
    template = "{% for message in messages %}{{ message.content[0].text }}/{% endfor %}"
    images = transformers.CLIPImageProcessorPil()
    transformers.LlavaProcessor(images, tokenizer, chat_template=template).save_pretrained("seeing")
    config = transformers.LlavaConfig(text_config=tiny_model(max_position_embeddings=99).config)
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained("seeing")
    words = check(path)
    assert "| Add./0+0=/" in words
    assert "context of 99 tokens" in words


def sampling(command, path):
    flags = ["--eval_dataset_name", "project/data.jsonl", "--json"] if command == "eval" else ["-o", "found.jsonl"]
    return main([command, "project/model", "--recipe", path, *flags])


@pytest.mark.parametrize("command", ["eval", "collect"])
def test_eval_and_collect_name_the_deciding_reward(project, capsys, caplog, command):
    assert sampling(command, project(rewards=["style", "exact_answer"])) == 0
    out, err = capsys.readouterr()
    assert "correct if 'style' scores at least 1" in out + err
    assert "set correctness_reward" in out + err
    assert "correct_threshold" not in caplog.text  # a verdict that always passes is no graded score
    if command == "eval":
        assert json.loads(out)["correctness_reward"] == "style"


@pytest.mark.parametrize(
    ("command", "reward", "seen"),
    [("eval", "partial", "0.25 to 0.75"), ("collect", "marks", "2 to 9"), ("train", "marks", "2 to 9")],
)
def test_graded_scores_all_on_one_side_of_the_threshold_are_named(project, caplog, command, reward, seen):
    path = project("eval_dataset_name: data.jsonl\neval_every: 1\nmax_steps: 1", rewards=[reward])
    assert (main(["train", path]) if command == "train" else sampling(command, path)) == 0
    which = "collected" if command == "collect" else "held-out"
    (warning,) = [message for message in caplog.messages if which in message]
    assert seen in warning
    assert "correct_threshold" in warning
