"""Prompts, answers and solutions, wherever a dataset keeps them."""

import json

import datasets
import pandas as pd
import pytest

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.jobs import job
from trl_ext.recipe import loader


def says(role, content):
    return {"role": role, "content": content}


VERL = [
    {
        "prompt": [says("user", f"{i}+{i}=")],
        "reward_model": {"style": "rule", "ground_truth": f"00{2 * i}"},
        "extra_info": {"question": f"Twice {i}?", "answer": f"Doubled. #### {2 * i}"},
    }
    for i in range(4)
]
GOLDS = ["000", "002", "004", "006"]
CHATS = [{"messages": [says("user", f"{i}+{i}="), says("assistant", f"It is {2 * i}.")]} for i in range(4)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def prepare(rows=None, **keys):
    """A job on these rows, with its data loaded and no model."""
    if rows is not None:
        with open("rows.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    base = {"model_name_or_path": "none", "dataset_name": "rows.jsonl", "reward_funcs": ["answer_format"]}
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 1, "bf16": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job.sources, "needs_download", lambda *_: False)
        return job.prepare_job(base | sizes | keys, offline=True)


def column(dataset, name):
    return [row[name] for row in dataset]


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset_name": "verl/train.parquet"},
        {"dataset_name": "verl"},
        {"dataset_name": "verl", "dataset_streaming": True},
        {"datasets": [{"path": "parquet", "data_files": "verl/train.parquet"}]},
        {"dataset_name": "json.csv"},
        {"dataset_name": "pandas.csv"},
        {"dataset_name": "flat.parquet"},
    ],
    ids=str,
)
def test_dotted_names_reach_into_structs(tmp_path, keys):
    (tmp_path / "verl").mkdir()
    pd.DataFrame(VERL).to_parquet("verl/train.parquet")
    pd.DataFrame(VERL).to_csv("pandas.csv", index=False)
    pd.DataFrame(VERL).map(json.dumps).to_csv("json.csv", index=False)
    pd.json_normalize(VERL).to_parquet("flat.parquet")
    names = {"answer_column": "reward_model.ground_truth", "solution_column": "extra_info.answer"}
    ready = prepare(**keys, **names, eval_dataset_name="verl/train.parquet", eval_accuracy=True)
    for dataset in (ready.train_set, ready.held_out):
        assert column(dataset, "prompt") == column(VERL, "prompt")
        assert column(dataset, "answer") == GOLDS
        assert column(dataset, "solution")[3] == "Doubled. #### 6"
    assert column(prepare(**keys, prompt_column="extra_info.question").train_set, "prompt")[1] == "Twice 1?"


def test_a_column_with_a_dot_in_its_name_comes_before_a_field():
    rows = [{"prompt": "a", "x": {"y": "field"}, "x.y": "column", "v1.0": {"z": "deep"}}]
    first = prepare(rows, answer_column="x.y", solution_column="v1.0.z").train_set[0]
    assert (first["answer"], first["solution"]) == ("column", "deep")


@pytest.mark.parametrize("old", [1.5, ["a"], {"b": 1}])
def test_the_column_that_is_replaced_does_not_retype_the_answer(old):
    rows = [{"prompt": "a", "answer": old, "x": {"gold": "007"}}]
    assert prepare(rows, answer_column="x.gold").train_set[0]["answer"] == "007"


def test_a_field_may_mix_numbers_with_text_and_start_late():
    golds = [None] * 1100 + [7, "1/2"]
    rows = [{"prompt": "a", "x": {"gold": gold}} for gold in golds]
    assert column(prepare(rows, answer_column="x.gold").train_set, "answer")[-3:] == [None, "7", "1/2"]


@pytest.mark.parametrize(
    ("rows", "keys", "cure"),
    [
        (VERL, {}, "answer_column: reward_model.ground_truth"),
        (VERL, {"answer_column": "reward_model"}, "answer_column: reward_model.ground_truth"),
        (VERL, {"answer_column": "extra_info"}, "answer_column: extra_info.answer"),
        (VERL, {"answer_column": "reward_model.groundtruth"}, "Did you mean 'reward_model.ground_truth'"),
        (VERL, {"reward_funcs": ["accuracy_reward"]}, "solution_column: reward_model.ground_truth"),
        ([{"prompt": "a", "answer": {"unit": "m", "text": "4"}}], {}, "answer_column: answer.text"),
        ([{"prompt": "a", "answer": '{"ground_truth": 4}'}], {}, "answer_column: answer.ground_truth"),
        (VERL, {"answer_column": "prompt"}, "do not end with a reply"),
    ],
)
def test_an_answer_that_would_always_score_0_is_refused_with_the_cure(rows, keys, cure):
    with pytest.raises(UsageError, match=cure):
        prepare(rows, **{"reward_funcs": ["math_answer"]} | keys)


@pytest.mark.parametrize("answer", [{"target": 24}, [says("assistant", "24")]])
def test_a_reward_of_the_users_own_still_gets_the_whole_answer(tmp_path, answer):
    (tmp_path / "own.py").write_text("def reward(answer, **_): ...")
    ready = prepare([{"prompt": "a", "answer": answer}], reward_funcs=["own.py:reward"])
    assert ready.train_set[0]["answer"] == answer


def test_a_verl_file_trains_on_its_ground_truth(recipe, tmp_path):
    pd.DataFrame(VERL).to_parquet("verl.parquet")
    (tmp_path / "seen.py").write_text(
        "def reward(answer, **_):\n print(*answer, file=open('seen', 'a'))\n return [0.0] * len(answer)"
    )
    keys = "dataset_name: verl.parquet\nprompt_column: prompt\nanswer_column: reward_model.ground_truth\nmax_steps: 2"
    assert main(["train", recipe(f"{keys}\nreward_funcs: seen.py:reward")]) == 0
    assert set((tmp_path / "seen").read_text().split()) == set(GOLDS)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_reply_that_ends_a_chat_leaves_the_prompt_and_can_be_the_solution(tmp_path, caplog, streamed):
    (tmp_path / "chats").mkdir()
    pd.DataFrame(CHATS).to_parquet("chats/train.parquet")
    names = dict.fromkeys(("prompt_column", "answer_column", "solution_column"), "messages")
    last = list(prepare(dataset_name="chats", dataset_streaming=streamed, **names).train_set)[3]
    assert last == CHATS[3] | {"prompt": [says("user", "3+3=")], "answer": "It is 6.", "solution": "It is 6."}
    assert "4 rows, 'messages' ends with the assistant's reply, which is dropped" in caplog.text


def test_only_the_last_turn_is_dropped_and_in_any_row():
    earlier = [says("user", "a"), says("assistant", "b"), says("user", "c")]
    with_tool = [*earlier, says("assistant", ""), says("tool", "5"), says("assistant", "5")]
    rows = [{"messages": earlier}] * 150 + [{"messages": with_tool}]
    assert column(prepare(rows, prompt_column="messages").train_set, "prompt") == [earlier] * 151


@pytest.mark.parametrize(
    ("name", "reply", "drop_last_reply", "stays"),
    [
        ("prompt", "Let me think.", None, True),
        ("prompt", "It is \\boxed{2}.", None, False),
        ("prompt", "It is 2.", True, False),
        ("prompt", "I will end with \\boxed{answer}. <think>", None, True),
        ("messages", "<think>\n", None, True),
        ("messages", "Well. <think>\nFirst,", None, True),
        ("messages", "[THINK]First,", None, True),
        ("messages", "Let me think.", False, True),
    ],
)
def test_a_begun_reply_stays(caplog, name, reply, drop_last_reply, stays):
    chat = [says("user", "1+1="), says("assistant", reply)]
    keys = {} if drop_last_reply is None else {"drop_last_reply": drop_last_reply}
    assert prepare([{name: chat}], prompt_column=name, **keys).train_set[0]["prompt"] == (chat if stays else chat[:1])
    assert ("drop_last_reply" in caplog.text) == (drop_last_reply is not False)


def test_an_answer_and_solutions_that_are_chats_become_text():
    chat = CHATS[1]["messages"]
    rows = [{"prompt": "a", "answer": chat[1:], "solution": [chat, chat]}]
    first = prepare(rows, reward_funcs=["math_answer"], plugins=["luffy"]).train_set[0]
    assert (first["answer"], first["solution"]) == ("It is 2.", ["It is 2.", "It is 2."])


def test_the_held_out_set_can_have_columns_of_its_own(recipe, tmp_path, capsys):
    (tmp_path / "exam.csv").write_text("task,gold\n5+5=,10\n")
    path = recipe("solution_column: answer\neval_dataset_name: exam.csv\neval_accuracy: true")
    ready = job.prepare_job(loader.read_recipe(path, ["--eval_columns", "{prompt: task, answer: gold}"]))
    assert (ready.held_out[0]["prompt"], ready.held_out[0]["answer"]) == ("5+5=", "10")
    assert (ready.train_set[1]["prompt"], ready.train_set[1]["solution"]) == ("1+1=", 2)
    assert main(["check", path, "--eval_columns", "{prompt: task, answer: golden}"]) == 2
    assert "In the held-out set, whose columns eval_columns names" in capsys.readouterr().err
    assert main(["check", path, "--eval_columns", "{question: task}"]) == 2
    assert "'prompt', 'answer' or 'solution'" in capsys.readouterr().err
