"""`trl-ext train` takes the arguments of `trl grpo`."""

import json
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.recipe import launch, loader


def weights_in(folder):
    return Path(folder, "model.safetensors").read_bytes()


def as_flags(values):
    lists = {key: value if isinstance(value, list) else [value] for key, value in values.items()}
    return [word for key, value in lists.items() for word in (f"--{key}", *map(str, value))]


def test_a_config_file_and_flags_alone_train_as_a_recipe_does(recipe):
    file = recipe("plugins: [rloo]")
    assert main(["train", file, "--seed", "3"]) == 0
    assert main(["train", "--seed", "3", "--config", file, "--output_dir", "config"]) == 0
    values = loader.read_recipe(file) | {"output_dir": "flags", "seed": 3}
    assert main(["train", *as_flags(values)]) == 0
    assert weights_in("out") == weights_in("config") == weights_in("flags")
    assert json.loads(Path("flags/run.json").read_text())["plugins"].keys() == {"rloo"}


@pytest.mark.parametrize("uses_file", [True, False])
def test_a_launcher_passes_them_on(recipe, monkeypatch, uses_file):
    def run(_, arguments):
        launched.append(loader.read_recipe(*([arguments[1], arguments[2:]] if uses_file else [None, arguments[1:]])))
        raise SystemExit

    launched, values = [], loader.read_recipe(recipe())
    monkeypatch.setattr(launch.Launcher, "run", run)
    flags = ["--config", recipe()] if uses_file else as_flags(values)
    with pytest.raises(SystemExit):
        main(["train", *flags, "--nproc_per_node", "2", "--use_cpu"])
    assert launched[0].keys() == values.keys() | {"nproc_per_node", "use_cpu"}


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Name a recipe"), (["a.yaml", "--config", "b.yaml"], "Keep one"), (["--seed", "1"], "names no model")],
)
def test_no_recipe_or_two_get_a_message(capsys, words, message):
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err
