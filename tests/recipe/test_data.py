"""Local data files, as people save them."""

import json

import pandas as pd
import pytest
import trl

from trl_ext import UsageError
from trl_ext.data import sources
from trl_ext.recipe.schema import ExtraKeys

ROWS = [{"prompt": "Café, 1+1?", "answer": "007"}, {"prompt": 'Say "NA"\nnow', "answer": "1,50"}]
CSV = 'prompt,answer\n"Café, 1+1?",007\n"Say ""NA""\nnow","1,50"\n'
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(path, **extras):
    train, _ = sources.load_datasets(
        trl.ScriptArguments(str(path)), trl.DatasetMixtureConfig(), ExtraKeys(**extras), held_out=False
    )
    return [{"prompt": row["prompt"], "answer": row["answer"]} for row in train]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV.encode()),
        ("excel.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("titled.csv", ("My questions\n\n" + CSV.replace("prompt,answer", " Prompt ,ANSWER") + ",\n\n").encode()),
        ("semicolons.csv", 'prompt;answer\nCafé, 1+1?;007\n"Say ""NA""\nnow";1,50\n'.encode()),
        ("unicode.tsv", 'prompt\tanswer\nCafé, 1+1?\t007\n"Say ""NA""\nnow"\t1,50\n'.encode("utf-16")),
        ("spaced.csv", 'prompt, answer\n"Café, 1+1?", 007\n"Say ""NA""\nnow", "1,50"\n'.encode()),
        ("plain.jsonl", JSON_LINES.encode()),
        ("spaced.jsonl", JSON_LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("list.json", json.dumps(ROWS, indent=2).encode()),
        ("table.parquet", pd.DataFrame(ROWS).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}', "a.jsonl, line 2: this is not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"answer": 1}', "line 3: 'prompt' is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": " "}]}', "line 1: 'prompt' is empty"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "User", "content": "a"}]}',
            "line 1: 'prompt' has a message with the role 'User'",
        ),
        ("a.jsonl", '{"prompt": [{"role": "system", "content": "a"}, {"role": "user"}]}', "message without `content`"),
        ("a.csv", "prompt,answer\na,1\nb,1,50", "line 3: 3 values under 2 columns"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3', "line 3: .*Close the quote"),
        ("a.csv", "question,answer\na,1", "only 'question', 'answer'.*prompt_column"),
        ("a.csv", "prompt,answer\n", "no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / name)


def test_columns_are_mapped_and_a_system_prompt_makes_a_chat(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"prompt": "old", "q": "Why?", "a": 7}\n{"prompt": "old", "q": "So?", "a": "1/2"}'
    )
    first = load(tmp_path / "a.jsonl", prompt_column="q", answer_column="a", system_prompt="Be brief.")[0]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert first == {"prompt": messages, "answer": "7"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "```csv\nprompt,answer\na,1e3\nb,007\n```\n"),
        ("a.csv", "prompt,answer\na,1e3\nb,007\nTotal,1007\n"),
        ("a.jsonl", '```json\n{"prompt": "a", "answer": 1e3}\n{"prompt": "b", "answer": "007"}\n```'),
    ],
)
def test_fences_and_totals_are_not_rows_and_numbers_beside_text_stay_as_typed(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert load(tmp_path / name) == [{"prompt": "a", "answer": "1e3"}, {"prompt": "b", "answer": "007"}]


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt\n{}\n"), ("a.jsonl", '\n{{"prompt": "{}"}}')])
def test_a_row_past_the_limit_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text.format("x" * 10_000_001))
    with pytest.raises(UsageError, match="line 2: the row has over 10,000,000"):
        load(tmp_path / name)


def test_a_slice_in_the_name_of_a_split_is_refused_and_not_ignored(tmp_path):
    (tmp_path / "rows.csv").write_text(CSV, encoding="utf-8")
    script = trl.ScriptArguments(str(tmp_path / "rows.csv"), dataset_train_split="train[:1]")
    with pytest.raises(UsageError, match="takes no slice"):
        sources.load_datasets(script, trl.DatasetMixtureConfig(), ExtraKeys(), held_out=False)
