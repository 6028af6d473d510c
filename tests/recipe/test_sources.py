"""A table reads the same however it is stored and reached."""

import bz2
import datetime
import functools
import gzip
import json
import lzma
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import trl

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.data import sources
from trl_ext.experiment.runner import compute_fingerprint
from trl_ext.recipe import schema
from trl_ext.recipe.loader import read_recipe

ROWS = [{"prompt": f"Café {i}?", "answer": answer} for i, answer in enumerate(["007", "1.50", "1e3", "010"])]
CSV = pd.DataFrame(ROWS).to_csv(index=False)
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def load(name=None, held_out=False, **keys):
    """The rows of the training set, or of the held-out set."""
    values = schema.validate_keys({"dataset_name": name} | keys)
    sections = (
        schema.build_section(kind, values) for kind in (trl.ScriptArguments, trl.DatasetMixtureConfig, schema.ExtraKeys)
    )
    return list(sources.load_datasets(*sections, held_out)[held_out])


def test_compressed_files_and_workbooks(subtests):
    write("a.jsonl.gz", gzip.compress(JSON_LINES.encode()))
    write("a.CSV.GZ", gzip.compress(CSV.encode("utf-16")))
    write("a.csv.bz2", bz2.compress(CSV.encode()))
    write("a.tsv.xz", lzma.compress(CSV.replace(",", "\t").encode()))
    write("a.ndjson.zst", pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True))
    pd.DataFrame(ROWS).to_csv("a.csv.zip", index=False)
    pd.DataFrame(ROWS).to_excel("a.xlsx", index=False, startrow=2, startcol=1)
    names = sorted(str(path) for path in Path().glob("a.*"))
    assert len(names) == 7
    for name in names:
        with subtests.test(name):
            assert load(name) == ROWS


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "xlsx", "jsonl", "parquet"])
def test_every_way_to_a_table_gives_the_same_rows(suffix):
    Path("in").mkdir()
    for name, rows in {"train-1": ROWS[:1], "train-2": ROWS[1:], "test": ROWS[:2]}.items():
        frame, path = pd.DataFrame(rows), f"in/{name}.{suffix}"
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            {"xlsx": frame.to_excel, "parquet": frame.to_parquet}.get(suffix, frame.to_csv)(path, index=False)
    for name in ("in", "~/in", f"in/train-*.{suffix}", "~/**/train-?.*"):
        assert load(name) == ROWS
    assert load("in", dataset_streaming=True) == ROWS
    assert load("in", held_out=True) == ROWS[:2]
    assert load("in", held_out=True, eval_dataset_name="in/te*") == ROWS[:2]
    loader = {"jsonl": "json", "parquet": "parquet"}.get(suffix, "csv")
    entries = [{"path": f"in/train-1.{suffix}"}, {"path": loader, "data_files": f"in/train-2.{suffix}"}]
    assert load(datasets=entries) == ROWS
    assert load(datasets=entries, streaming=True) == ROWS
    assert load(datasets=[{"path": "in", "split": "train[1:]+test[:50%]"}]) == ROWS[1:] + ROWS[:1]


def test_a_folder_keeps_dates_as_text_and_structs_as_they_are():
    rows = [
        {"prompt": "a", "answer": "2024-01-02", "case": {"input": [1, "007"]}, "any": "7"},
        {"prompt": "b", "answer": "2024-01-03", "case": {"limit": 2}, "any": [7]},
    ]
    write("in/train.jsonl", "\n".join(map(json.dumps, rows)))
    assert load("in") == load("in/train.jsonl") == rows


def test_one_answer_beside_lists_of_them_becomes_a_list():
    write("a.jsonl", '{"prompt": "a", "answer": 1.50}\n{"prompt": "b", "answer": ["007", 7]}')
    assert [row["answer"] for row in load("a.jsonl")] == [["1.50"], ["007", "7"]]


def test_a_decimal_comma_is_pointed_out(caplog):
    write("a.csv", "prompt;answer\na;1\nb;12,5")
    assert load("a.csv")[1]["answer"] == "12,5"
    assert "line 3: '12,5' stays as typed" in caplog.text


def test_a_card_decides_a_folders_splits():
    write("in/a.csv", CSV)
    write("in/b.csv", "prompt,answer\nother,1")
    write("in/README.md", "---\nconfigs:\n- config_name: main\n  data_files: a.csv\n---\n")
    assert load("in") == ROWS


def test_formats_side_by_side(caplog):
    write("in/train.csv", CSV.replace("prompt,answer", "Prompt,ANSWER"))
    write("in/test.jsonl", '{"prompt": "a", "answer": 1.50}')
    assert load("in", held_out=True) == [{"prompt": "a", "answer": 1.5}]
    assert load("in/*") == [{"prompt": "a", "answer": "1.50"}, *ROWS]
    assert load(datasets=[{"path": "in/test.jsonl"}, {"path": "in/train.csv"}])[1]["answer"] == "007"
    write("both/a.csv", "prompt\nb")
    write("both/b.jsonl", JSON_LINES)
    assert load("both") == ROWS
    assert "Left out: a.csv" in caplog.text
    assert len(load("both/*")) == 5
    assert "a.csv has no column 'answer'" in caplog.text


def test_folders_of_save_to_disk_are_read_without_their_cache_files():
    whole = datasets.Dataset.from_list(ROWS)
    whole.with_format("numpy").save_to_disk("one")
    datasets.DatasetDict(train=whole, test=whole.select([3])).save_to_disk("two")
    whole.save_to_disk("apart/train")
    before = compute_fingerprint({"dataset_name": "two"})
    datasets.load_from_disk("two").map(lambda row: {"answer": "cached"})
    files = sorted(Path("two").rglob("*"))
    assert any(file.name.startswith("cache-") for file in files)
    for name in ("one", "two", "two/train", "~/two", "apart"):
        assert load(name) == load(datasets=[{"path": name}]) == ROWS
    assert load("two", held_out=True, solution_column="answer") == [ROWS[3] | {"solution": "010"}]
    assert sorted(Path("two").rglob("*")) == files
    assert compute_fingerprint({"dataset_name": "two"}) == before


def test_a_parquet_file_keeps_its_types():
    counts = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    level = pyarrow.array(["easy"]).dictionary_encode()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "counts": counts, "level": level}), "a.parquet")
    assert load("a.parquet") == [{"prompt": "a", "counts": {"a": 1}, "level": "easy"}]


def test_a_mixture_has_the_rows_that_trl_gives_it():
    for name, size in {"a": 7, "b": 20}.items():
        write(f"{name}.jsonl", "".join(json.dumps({"prompt": f"{name}{i}", "x": i}) + "\n" for i in range(size)))
    entries = [
        {"path": "json", "data_files": "a.jsonl", "fraction": 1, "columns": ["prompt"]},
        {"path": "json", "data_files": {"dev": ["b.jsonl"]}, "fraction": 2, "split": "dev[10%:-7]"},
    ]
    assert load(datasets=entries) == list(trl.get_dataset(trl.DatasetMixtureConfig(list(entries)))["train"])
    train, held_out = (load(datasets=entries, test_split_size=0.5, held_out=part) for part in (False, True))
    assert sorted(row["prompt"] for row in train + held_out) == sorted(row["prompt"] for row in load(datasets=entries))


def test_only_a_late_part_of_a_mixture_needs_to_have_the_solutions():
    write("a.csv", "prompt\n" + "a\n" * 1100)
    write("b.jsonl", '{"prompt": "b", "info": {"trace": "So."}}')
    rows = load(datasets=[{"path": "a.csv"}, {"path": "b.jsonl"}], solution_column="info.trace")
    assert [row["solution"] for row in rows[-2:]] == [None, "So."]


def test_patterns_and_mixtures_are_found_beside_their_recipe():
    write("my [work]/parts/a.csv", CSV)
    write("my [work]/a.yaml", "dataset_name: parts/*.csv\neval_dataset_name: ~/my [work]/parts/a.csv")
    write("my [work]/b.yaml", "datasets: [{path: csv, data_files: [parts/a.csv]}, {path: parts}]")
    first, second = read_recipe("my [work]/a.yaml"), read_recipe("my [work]/b.yaml")
    assert load(**first) == load(**first, held_out=True) == ROWS
    before = compute_fingerprint({"dataset_name": first["eval_dataset_name"]})
    write("my [work]/parts/a.csv", CSV + "more,1\n")
    assert compute_fingerprint({"dataset_name": first["eval_dataset_name"]}) != before
    assert Path(second["datasets"][0]["data_files"][0]).parent == Path(second["datasets"][1]["path"])


def test_a_run_on_a_mixture_can_be_evaluated(recipe, capsys):
    mixture = "datasets: [{path: data.jsonl}, {path: json, data_files: data.jsonl}]\ntest_split_size: 0.25"
    assert main(["train", recipe(f"{mixture}\nmax_steps: 1")]) == 0
    capsys.readouterr()
    assert main(["eval", "out", "--eval_samples", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["overall"]["prompts"] == 2  # a quarter of twice four rows


def test_a_sheets_numbers_read_as_they_were_typed(caplog):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Questions")
    sheet.append(["Prompt", "Answer"])
    cells = [(7, "000"), (12.0, "General"), (0.1 + 0.2, "0.0"), (2e-5, "General"), (0.125, "0%"), (True, "General")]
    for value, number_format in [*cells, (datetime.datetime(2024, 1, 2), "d-mmm")]:
        sheet.append(["a", value])
        sheet.cell(sheet.max_row, 2).number_format = number_format
    book.copy_worksheet(sheet)
    book.save("a.xlsx")
    assert [row["answer"] for row in load("a.xlsx")] == ["007", "12", "0.3", "0.00002", "12.5%", "TRUE", "2024-01-02"]
    assert "cell B8: a date" in caplog.text
    assert "only the sheet 'Questions' is read" in caplog.text
    sheet.append(["a", "=1+1"])
    book.save("a.xlsx")
    with pytest.raises(UsageError, match="cell B9: the formula has no stored result"):
        load("a.xlsx")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in/*.tsv", "matches no data file"),
        ("./nowhere", "no such file or folder"),
        ("in/*.csv", r"b.csv, line 3: 'prompt' is empty"),
        ("in", r"b.csv, line 3: 'prompt' is empty"),
        ("cut.jsonl.gz", "Cannot decompress cut.jsonl.gz"),
        ("long.jsonl", "row 1: 'x' holds a number too long"),
        ("broken.jsonl", "row 1: 'prompt' holds .* a broken character"),
        ("text.xlsx", "Cannot read text.xlsx as a workbook"),
    ],
)
def test_what_cannot_be_read_is_named(name, message):
    write("in/a.csv", CSV)
    write("in/b.csv", "prompt,answer\na,1\n,2")
    write("cut.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-9])
    write("long.jsonl", json.dumps({"prompt": "a", "x": [10**30]}))
    write("broken.jsonl", '{"prompt": "half an emoji: \\ud83d"}')
    write("text.xlsx", CSV)
    with pytest.raises(UsageError, match=message):
        load(name)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_without_a_word(caplog, encoding, mark):
    for prompt in ("a", "Café", "Сколько будет 2+2?", "你好", "\x1b[0m"):
        write("a.csv", f"{mark}prompt,answer\n{prompt},1\n".encode(encoding))
        assert load("a.csv")[0]["prompt"] == prompt
    assert not caplog.text


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("prompt", "encoding"), [("Qual è?", "cp1252"), ("£5", "cp1252"), ("да", "cp1251")])
def test_text_that_is_not_unicode_is_refused_with_its_line_and_the_key_to_set(prompt, encoding, ending):
    for name, lines in {
        "a.csv": ["prompt", "a", prompt],
        "a.jsonl": ["", '{"prompt": "a"}', f'{{"prompt": "{prompt}"}}'],
    }.items():
        write(name, ending.join(lines).encode(encoding))
        with pytest.raises(UsageError, match=rf"{name}, line 3: .*`dataset_encoding: cp1252`"):
            load(name)
        assert load(name, dataset_encoding=encoding)[-1]["prompt"] == prompt


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\x92"), ("utf-8-sig", b"\x92"), ("utf-16", b"\xdc\xdc")])
def test_a_damaged_byte_is_refused_with_its_line(encoding, damage):
    write("a.csv", ("prompt\n" + "Сколько будет 6 ÷ 2? Ċ\n" * 500).encode(encoding) + damage)
    for stated in [None] if encoding == "utf-8" else [None, "latin-1"]:  # a byte-order mark leaves no doubt
        with pytest.raises(UsageError, match="line 502: the text is not valid utf-"):
            load("a.csv", dataset_encoding=stated)


def test_a_recipe_that_is_not_unicode_is_refused_with_its_line():
    write("recipe.yaml", "seed: 1\nsystem_prompt: Qual è?\n".encode("cp1252"))
    with pytest.raises(UsageError, match=r"recipe\.yaml, line 2: .*save it as UTF-8"):
        read_recipe("recipe.yaml")


def test_a_folder_that_the_library_reads_must_be_utf_8():
    write("in/README.md", "---\ndataset_info:\n  features:\n  - {name: prompt, dtype: string}\n---\n")
    write("in/train.csv", "prompt\nQual è?\n".encode("cp1252"))
    with pytest.raises(UsageError, match=r"can't decode byte 0xe8.*Save it as UTF-8"):
        load("in")


def test_a_text_that_spells_a_deep_struct_stays_text():
    row = {"prompt": "a", "x": '{"k":' * 700 + "1" + "}" * 700}
    write("a.jsonl", json.dumps(row))
    assert load("a.jsonl") == [row]


@pytest.mark.parametrize("keys", [{}, {"system_prompt": "Be brief."}])
def test_a_message_gains_no_field_that_only_other_messages_have(keys):
    chats = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "Ann"}]]
    write("a.jsonl", "".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    assert [row["prompt"][-1:] for row in load("a.jsonl", **keys)] == chats


def nested(levels, wrap):
    return functools.reduce(lambda value, _: wrap(value), range(levels), 1)


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"k": value}], ids=["lists", "structs"])
def test_a_value_is_read_whole_up_to_32_levels_and_refused_past_them(wrap):
    write("a.jsonl", json.dumps({"question": "a", "x": nested(32, wrap)}))
    assert load("a.jsonl", prompt_column="question")[0]["x"] == nested(32, wrap)
    for levels in (33, 100, 500):
        write("a.jsonl", '{"prompt": "a"}\n' + json.dumps({"prompt": "a", "x": nested(levels, wrap)}))
        chat = json.dumps([{"role": "user", "content": "a", "x": nested(levels, wrap)}])
        write("a.csv", pd.DataFrame([{"prompt": chat}]).to_csv(index=False))
        for name in ("a.jsonl", "a.csv"):
            with pytest.raises(UsageError, match=r"line 2: '\w+' is nested over 32 levels"):
                load(name)
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "x": [nested(40, wrap)]}), "a.parquet")
    with pytest.raises(UsageError, match="row 1: 'x' is nested over 32 levels"):
        load("a.parquet")


@pytest.mark.parametrize(("prompt", "encoding"), [("你好吗", "gbk"), ("Zażółć", "windows-1250"), ("3 ÷ 4", "cp1252")])
def test_a_stated_encoding_leaves_unicode_alone(caplog, prompt, encoding):
    write("in/a.csv", f"prompt\n{prompt}\n".encode(encoding))
    write("in/b.csv", f"prompt\n{prompt}\n")
    assert load("in", dataset_encoding=encoding) == [{"prompt": prompt}] * 2
    assert not caplog.text
    with pytest.raises(UsageError, match=r"a\.csv, line 2: the text is not valid utf-8"):
        load("in", dataset_encoding="utf-8")
    with pytest.raises(UsageError, match="dataset_encoding: 'ansi-ish' is unknown"):
        load("in", dataset_encoding="ansi-ish")
