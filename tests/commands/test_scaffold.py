"""`trl-ext new`"""

import json
import shutil
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.scaffold import KINDS

EXAMPLES = [project.parent for project in Path(__file__).parents[2].glob("examples/*/pyproject.toml")]
TRAIN = """
from trl_ext.cli import main
for name in {names}:
    flags = ["--plugins", "vade", name, "--max_steps", "3", "--eval_every", "null"]
    assert main(["train", f"{{name}}/recipe.yaml", *flags]) == 0
"""


@pytest.mark.slow
def test_each_kind_installs_passes_its_tests_is_listed_and_trains_beside_a_bundled_plugin(shell, tmp_path, request):
    names = [f"my-{kind}" for kind in KINDS]
    shell("\n".join(f"trl-ext new my-{kind} --kind {kind}" for kind in KINDS))
    for example in EXAMPLES:  # they share the environment, to save starting another
        shutil.copytree(example, tmp_path / f"my-example-{example.name}")
    shell("ruff check --no-cache --select B,E,F,I,UP my-* && ruff format --no-cache --check my-* && pip install ./my-*")
    tested = names if request.config.getoption("all") else names[:1]
    assert f"{3 * len(tested) + 8} passed" in shell(f"pytest my-example-* {' '.join(tested)}")
    listed = {entry["name"]: entry for entry in json.loads(shell("trl-ext plugins --json"))}
    assert all(listed[name]["options"] for name in names)
    if not request.config.getoption("all"):
        names.remove("my-turn-credit")  # its recipe's model takes a minute to build
    (tmp_path / "train.py").write_text(TRAIN.format(names=names))
    summaries = [line.split()[:2] for line in shell("python train.py").splitlines() if line.strip().startswith("my-")]
    assert [name for name, effect in summaries if effect != "none:"] == names


@pytest.mark.parametrize(
    ("name", "message"),
    [("2fast", "cannot name"), ("my method", "cannot name"), ("vade", "taken by trl-ext"), ("edge", "trl_ext_edge")],
)
def test_a_name_that_cannot_work_is_refused(name, message, tmp_path, capsys):
    assert main(["new", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_folder_with_files_is_left_alone(tmp_path, capsys):
    assert main(["new", str(tmp_path / "My_Idea")]) == 0
    (source := tmp_path / "my-idea" / "trl_ext_my_idea" / "__init__.py").write_text("mine")
    assert main(["new", str(tmp_path / "my-idea")]) == 2
    assert "already exists" in capsys.readouterr().err
    assert source.read_text() == "mine"
