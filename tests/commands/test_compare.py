"""`trl-ext compare`: its arithmetic on made-up runs, and the command on real ones."""

import subprocess
import sys
from pathlib import Path

import pytest

from trl_ext.cli import main
from trl_ext.experiment.runner import compute_fingerprint
from trl_ext.recipe import loader
from trl_ext.runs import comparison, folder


def made_up(path, seed, plugins, slope, tokens=100, injected=0, seconds=1.0, protocol="same", every=1):
    """Ten steps, over which accuracy rises in a line from a start that depends on the seed."""
    path = path / f"{plugins}{seed}"
    folder.write_records(
        path / folder.RUN_FILE, [{"seed": seed, "plugins": {p: {} for p in plugins}, "recipe": {"plugins": plugins}}]
    )
    costs = {"generated_tokens": tokens, "injected_tokens": injected, "seconds": seconds}
    records = [
        {"step": step, "held_out/pass@1": seed % 3 / 10 + slope * step} | {k: v * step for k, v in costs.items()}
        for step in range(0, 11, every)
    ]
    folder.write_records(path / folder.METRICS_FILE, records)
    folder.write_records(
        path / folder.EVALS_FILE, [{"protocol": protocol, "samples": 10, "overall": {"prompts": 1000}}]
    )
    return str(path)


def test_a_gain_per_step_can_be_a_loss_per_token(tmp_path):
    paths = [made_up(tmp_path, seed, [], 0.02) for seed in range(3)]
    paths += [made_up(tmp_path, seed, ["dear"], 0.04, tokens=400, injected=100, seconds=2) for seed in (2, 0, 1)]
    base, dear = comparison.compare_arms(folder.find_arms(paths))
    assert (base.name, dear.name) == ("plain GRPO", "dear")
    assert [d.mean for d in dear.differences.values()] == pytest.approx([0.2, -0.1, 0])
    assert [comparison.judge_difference(d) for d in dear.differences.values()] == [
        "better",
        "worse",
        "no clear difference",
    ]
    assert (base.tokens_to_match, dear.tokens_to_match) == pytest.approx((1, 2.5))


def test_the_same_gain_is_unclear_without_paired_seeds(tmp_path):
    paths = [made_up(tmp_path, seed, [], 0.02) for seed in range(3)]
    paths += [made_up(tmp_path, seed, ["other"], 0.04) for seed in range(3, 6)]
    change = comparison.compare_arms(folder.find_arms(paths))[1].differences["step"]
    assert (change.mean, comparison.judge_difference(change)) == (pytest.approx(0.2), "no clear difference")


def test_what_the_runs_cannot_show_is_not_claimed(tmp_path):
    paths = [made_up(tmp_path, seed, [], -0.01) for seed in range(3)]
    paths += [made_up(tmp_path, seed, ["sparse"], 0.01, tokens=200, every=10) for seed in range(3)]
    paths += [made_up(tmp_path, seed, ["shifted"], -0.009) for seed in range(1, 4)]
    _, sparse, shifted = comparison.comparison_table(comparison.compare_arms(folder.find_arms(paths)))[1]
    assert (sparse[4], sparse[-1]) == ("n/a\ntoo few evaluations", "n/a")
    assert shifted[3].endswith("no clear difference")  # two seeds are shared, but all three count


def test_runs_on_other_held_out_data_are_not_compared(tmp_path):
    paths = [made_up(tmp_path, 0, [], 0.02), made_up(tmp_path, 0, ["x"], 0.02, protocol="other")]
    assert "held-out data" in comparison.why_incomparable(folder.find_arms(paths))


def test_a_run_is_kept_only_while_all_that_it_rests_on_is_unchanged(recipe):
    path = Path(recipe("plugins: [mine.py:Mine]"))
    path.with_name("mine.py").write_text("")
    seen = [compute_fingerprint(loader.read_recipe(str(path)))]
    assert compute_fingerprint(loader.read_recipe(str(path), ["--seed", "3", "--output_dir", "x"])) == seen[0]
    for name in ("mine.py", "rewards.py", "data.jsonl", "model/config.json", "model/deep/file"):
        (path.parent / name).parent.mkdir(exist_ok=True)
        with (path.parent / name).open("a") as file:
            file.write("\n")
        seen.append(compute_fingerprint(loader.read_recipe(str(path))))
    seen.append(compute_fingerprint(loader.read_recipe(str(path), ["--beta", "1"])))
    assert len(set(seen)) == 7


@pytest.mark.parametrize(
    "source", ["trainer.py", "api/types.py", "training/loss.py", "data/files.py", "utils/packed.py"]
)
def test_a_change_to_our_training_code_is_another_experiment(source, monkeypatch):
    before, read = compute_fingerprint({}), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(f"trl_ext/{source}"))
    assert compute_fingerprint({}) != before


def test_a_recipe_survives_being_written_out(recipe):
    values = loader.read_recipe(
        recipe("run_name: '2e-4'\nbeta: 1e-7"), ["--system_prompt", "null: [", "--a", "1", "off"]
    )
    path, *flags = loader.write_recipe_as_arguments(values, Path("again.yaml"))
    again = loader.read_recipe(path, flags)
    assert {key: (value, type(value)) for key, value in again.items()} == {k: (v, type(v)) for k, v in values.items()}


def messages(process):
    """The lines of its stderr. On some CPUs, bitsandbytes adds that it cannot fetch a kernel."""
    return [line for line in process.stderr.splitlines() if "quantization-bitsandbytes" not in line]


@pytest.mark.long  # the tutorial's test runs a comparison too
def test_compare_runs_what_is_missing_and_no_more(recipe):
    path = recipe(
        "eval_dataset_name: data.jsonl\nuse_cpu: true\nhub_token: hunter2\nmodel_init_kwargs: {token: hunter2}"
    )
    command = [
        sys.executable,
        "-m",
        "trl_ext",
        "compare",
        path,
        "--seeds",
        "2",
        "--against",
        "clip-cov: {lower: 99, upper: 100}",
    ]
    first = subprocess.run(command, capture_output=True, text=True, check=True)
    words = " ".join(first.stdout.split())
    assert words.count("+0.000 ") >= 2  # it drops no token, so paired runs are the same
    assert words.startswith("plain GRPO ties with clip-cov")
    assert "[4/4]" in first.stderr
    plain, other = folder.find_arms(["out"])
    assert [run.seed for run in plain.runs] == [run.seed for run in other.runs] == [42, 43]
    assert plain.runs[0].series["reward"] == other.runs[0].series["reward"] != other.runs[1].series["reward"]
    assert not any(b"hunter2" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    folder.write_records(other.runs[1].path / folder.RUN_FILE, [other.runs[1].metadata | {"finished": False}])
    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert messages(second) == ["[4/4] clip-cov: {lower: 99, upper: 100}, seed 43"]
    refused = subprocess.run([*command, "vade", "clipcov"], capture_output=True, text=True, check=False)
    assert (refused.returncode, len(messages(refused))) == (2, 1)
    assert "Did you mean 'clip-cov'?" in refused.stderr
    assert not list(Path("out").glob("compare/vade*/seed-*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "no plugins to compare"), (["--against", "none"], "would run twice"), (["--seeds", "1"], "from luck")],
)
def test_a_comparison_that_can_show_nothing_is_refused(recipe, capsys, flags, message):
    assert main(["compare", recipe(), *flags]) == 2
    assert message in capsys.readouterr().err
