"""What a checkpoint must notice or keep: damage to its files, other rows, and the types in a plugin's state."""

import enum
import json
import shutil
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

from trl_ext import Plugin, Rollout, UsageError
from trl_ext.checkpoint import manifest
from trl_ext.cli import main
from trl_ext.testing import make_trainer, weights

ROWS = {"prompt": ["a", "b", "c", "d"], "answer": ["1", "2", "3", "4"], "note": [1, 2, 3, 4]}
Point = namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "EARLY LATE")
Level = enum.IntEnum("Level", "LOW HIGH")


def run(folder, resume=None, rows=ROWS, **settings):
    defaults = {"plugins": ["vade"], "max_steps": 2, "max_completion_length": 3, "optim": "adamw_torch"}
    trainer = make_trainer(
        datasets.Dataset.from_dict(rows),
        reward_funcs=lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids],
        **({"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1} | defaults | settings),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, weights(run(folder).model)


def overwrite(path, new):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2 : len(contents) // 2 + len(new)] = new
    path.write_bytes(contents)


@pytest.mark.parametrize(("name", "new"), [("model.safetensors", bytes(4096)), ("trainer_state.json", b"\xff")])
def test_a_damaged_file_leads_to_the_checkpoint_before(tmp_path, caplog, unbroken, name, new):
    folder = shutil.copytree(unbroken[0], tmp_path / "copy")
    overwrite(folder / "checkpoint-2" / name, new)
    assert torch.equal(weights(run(folder, True).model), unbroken[1])
    assert f"{name} is damaged" in caplog.text
    assert "Resuming from checkpoint-1" in caplog.text


def test_a_damaged_checkpoint_is_deleted_before_an_older_good_one(tmp_path, unbroken):
    folder = shutil.copytree(unbroken[0], tmp_path / "copy")
    overwrite(folder / "checkpoint-2" / "model.safetensors", bytes(4096))
    state = folder / "checkpoint-1" / "trainer_state.json"  # whose save_steps would have step 2 saved again
    state.write_text(json.dumps(json.loads(state.read_text()) | {"save_steps": 3}))
    manifest.write_manifest(state.parent)
    run(folder, True, max_steps=3, save_steps=3, save_total_limit=2)
    assert [path.name for path in manifest.list_checkpoints(folder)] == ["checkpoint-3", "checkpoint-1"]


def test_a_changed_byte_in_any_file_is_found_by_exactly_one_of_three_ranks(tmp_path, unbroken):
    folder = shutil.copytree(unbroken[0] / "checkpoint-2", tmp_path / "copy")
    for name in json.loads((folder / manifest.MANIFEST_NAME).read_text())["files"]:
        before = (folder / name).read_bytes()
        overwrite(folder / name, bytes([before[len(before) // 2] ^ 1]))
        assert name in str(manifest.verify_checkpoint(folder))
        assert sum(bool(manifest.verify_checkpoint(folder, slice(rank, None, 3))) for rank in range(3)) == 1
        (folder / name).write_bytes(before)


def test_a_resume_reads_each_checksum_once(recipe, monkeypatch):
    path = recipe("save_strategy: steps\nmax_steps: 1")
    assert main(["train", path]) == 0
    read, checksums = [], manifest._compute_checksums
    monkeypatch.setattr(
        manifest, "_compute_checksums", lambda folder, names: read.extend(names) or checksums(folder, names)
    )
    assert main(["train", path, "--resume_from_checkpoint"]) == 0
    assert sorted(read) == sorted(json.loads(Path("out/checkpoint-1", manifest.MANIFEST_NAME).read_text())["files"])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("trainer_state.json", b'"global_step":', b'"global_step"!'),
        ("trainer_state.json", b"global_step", b"global_stop"),
        ("trainer_state.json", b"TrainerControl", b"TrainerContrel"),
        ("trl_ext/state.json", b'"cursor"', b'"cursed"'),
        ("model.safetensors", b'{"', b"{!"),
    ],
)
def test_damage_to_a_checkpoint_without_checksums_gets_a_message(tmp_path, monkeypatch, capsys, name, old, new):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "frozen" / "0.1", tmp_path / "copy"))
    path = Path("tba/checkpoint-5", name)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert main(["train", "tba.yaml", "--resume_from_checkpoint"]) == 2
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"prompt": ["a", "c", "b", "d"]}, {"answer": ["1", "2", "3", "5"]}])
def test_other_rows_are_refused_where_a_plugin_knows_them_by_position(tmp_path, unbroken, change):
    with pytest.raises(UsageError, match=r"another order.*'vade' knows prompts by position"):
        run(tmp_path, unbroken[0] / "checkpoint-1", ROWS | change)


def test_a_change_to_another_column_warns_and_a_new_column_does_not(tmp_path, caplog, unbroken):
    run(tmp_path, unbroken[0] / "checkpoint-2", ROWS | {"new": [0] * 4})
    assert "another order" not in caplog.text
    run(tmp_path / "again", unbroken[0] / "checkpoint-2", ROWS | {"note": [0] * 4})
    assert "another order (note)" in caplog.text


@pytest.mark.parametrize("fast", [True, False])
def test_without_such_a_plugin_other_rows_get_a_warning(tmp_path, caplog, fast):
    run(tmp_path, plugins=[], fast=fast, max_steps=1)
    run(tmp_path, True, ROWS | {"prompt": ["d", "c", "b", "a"]}, plugins=[], fast=fast, max_steps=1)
    assert "another order (prompt)" in caplog.text


def test_the_digest_of_rows_rests_on_their_values_alone(tmp_path):
    from trl_ext.checkpoint.changes import compute_column_digests

    chats = [[{"role": "user", "content": f"é{i}"}] * (i % 3) for i in range(6)]
    table = {"prompt": chats, "answer": ["a", None, "", "b", "c", "d"], "level": [0, 1, None, 3, 4, 5]}
    plain = datasets.Dataset.from_dict(table)
    text = datasets.Value("large_string")
    wide = {"prompt": datasets.LargeList({"content": text, "role": text}), "answer": text}
    plain.to_parquet(tmp_path / "rows.parquet")
    alike = [
        datasets.Dataset.from_dict(table, datasets.Features(wide | {"level": datasets.Value("int8")})),
        datasets.concatenate_datasets([plain.select(range(2)), plain.select(range(2, 6))]),
        datasets.Dataset.from_dict(plain[::-1]).select([5, 4, 3, 2, 1, 0]),
        datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=str(tmp_path)),
        plain.with_transform(lambda rows: {"prompt": np.random.rand(len(rows["prompt"]))}),
    ]
    assert all(compute_column_digests(dataset) == compute_column_digests(plain) for dataset in alike)
    swapped = compute_column_digests(plain.select([0, 2, 1, 3, 4, 5]))
    assert all(swapped[column] != compute_column_digests(plain)[column] for column in table)
    turns = [[{"a": "x", "b": "y"}, {"a": "", "b": ""}], [{"a": "", "b": ""}, {"a": "x", "b": "y"}]]
    turns.append([{"a": "y", "b": "x"}, {"a": "", "b": ""}])
    assert len({compute_column_digests(datasets.Dataset.from_dict({"p": [chat]}))["p"] for chat in turns}) == 3


def round_trip(folder, state, between=lambda: None):
    loaded = []

    class Keeper(Plugin):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            loaded.append(state)

    run(folder, plugins=[Keeper()])
    between()
    run(folder, True, plugins=[Keeper()])
    return loaded[0]


@pytest.fixture
def importable(monkeypatch):
    """pytest need not list this module, where a plugin's would be listed."""
    monkeypatch.setitem(sys.modules, __name__, type(sys)(__name__))
    vars(sys.modules[__name__]).update(Point=Point, Phase=Phase, Level=Level)
    return sys.modules[__name__]


def test_state_comes_back_with_its_types(tmp_path, caplog, importable):
    state = [defaultdict(list, {1: [2]}), defaultdict(Counter), Counter("aab"), OrderedDict(b=1, a=2), deque([1], 4)]
    state += [Point(1, Point(2, 3)), {Phase.LATE: Level.HIGH}, np.float32(0.1), np.float64("inf"), np.bool_(True)]
    state += [{np.int16(3): np.str_("x")}, [np.uint64(2**63)] * 20]
    assert repr(round_trip(tmp_path, state)) == repr(state)
    assert "comes back" not in caplog.text


def test_a_type_that_cannot_come_back_is_named_once(tmp_path, caplog, importable):
    text, number, row = type("Text", (str,), {}), type("Number", (int,), {}), type("Row", (Rollout,), {})
    state = [defaultdict(lambda: 1, a=2), text("x"), number(3), row((1,), (2,), "t"), namedtuple("Local", "a")(1)]
    state += [enum.StrEnum("Inner", "A").A, Point(1, 2)]

    def after_saving():
        for name in ("defaultdict with a factory of its own", "Text", "Number", "Row", "Local", "Inner"):
            assert caplog.text.count(f"keeper: in its saved state, the {name} comes back as a plain") == 1
        del importable.Point

    loaded = round_trip(tmp_path, state, after_saving)
    assert repr(loaded) == repr([{"a": 2}, "x", 3, Rollout((1,), (2,), "t"), (1,), "a", (1, 2)])
    assert "the Point comes back as a plain tuple" in caplog.text
