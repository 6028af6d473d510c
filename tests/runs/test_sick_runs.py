"""Real runs, each made sick in one way. It must get that finding, and lose it under the cure.

Two findings need dictated rows: `sampler-mismatch` is in test_vllm.py, and `unused-tools` in test_diagnose.py.
"""

import json
from pathlib import Path

import pytest
import yaml

from trl_ext import tasks
from trl_ext.cli import main

pytestmark = pytest.mark.long
ARRIVES, SICK = "trl_ext.tasks.routes_text:arrives", "tests.helpers.sicknesses"
SUMS = {"extends": "proving-ground", "max_steps": 24, "eval_every": 24}
WALKS = {"extends": "routes-text", "max_steps": 30, "eval_every": 30, "eval_samples": 2}
AGENT = {"extends": "routes", "max_steps": 3, "eval_every": None}
FOUR_PROMPTS = {"per_device_train_batch_size": 32, "max_steps": 60, "eval_every": 60}
OFFERED = None
"""As a cure: the value that the finding names."""


def levels(*wanted, each=32):
    return {"levels": wanted, "each": each}


CASES = {  # the finding, whether it is grave, the sick recipe, and the cure
    "truncation": (True, SUMS | {"max_completion_length": 4}, OFFERED),
    "constant-reward": (True, SUMS | {"reward_funcs": ["answer_format"]}, {"reward_funcs": ["exact_answer"]}),
    "swamping-reward": (True, SUMS | {"reward_funcs": ["exact_answer", f"{SICK}:points"]}, OFFERED),
    "all-wrong": (True, SUMS | levels(7, 8) | {"max_steps": 64}, {"plugins": ["ahpo"]}),
    "all-wrong, in small groups": (False, WALKS | levels(4, 5, 6) | {"num_generations": 2}, OFFERED),
    "all-right": (True, SUMS | levels(1, 2) | {"learning_rate": 1e-4}, levels(3, 4)),
    "flat-groups": (
        False,
        SUMS | {"fast": False, "reward_funcs": [f"{SICK}:signed"]},
        {"fast": True, "plugins": [{"dynamic-sampling": {"metric": "reward"}}]},
    ),
    "falling-reward": (True, SUMS | {"learning_rate": 8e-3}, OFFERED),
    "overfitting": (True, WALKS | levels(2, 3, 4, 5, each=1) | FOUR_PROMPTS, levels(2, 3, 4, 5)),
    "reward-hacking": (True, WALKS | {"reward_funcs": [ARRIVES, f"{SICK}:brevity"]}, OFFERED),
    "runaway-length": (True, WALKS | {"reward_funcs": [ARRIVES, f"{SICK}:length"]}, {"reward_funcs": [ARRIVES]}),
    "entropy-collapse": (False, SUMS | {"max_steps": 100, "eval_every": 100}, OFFERED),
    "entropy-explosion": (True, WALKS | {"entropy_coef": 0.3}, OFFERED),
    "heavy-clipping": (False, WALKS | {"num_iterations": 6, "learning_rate": 2e-3}, OFFERED),
    "failing-tools": (
        True,
        AGENT | {"environment_factory": f"{SICK}:Flaky"},
        {"environment_factory": "trl_ext.tasks.routes:Routes"},
    ),
    "idle-plugin": (False, SUMS | {"plugins": ["replay"], "max_steps": 16}, {"max_steps": 64}),
    "costly-plugin": (False, SUMS | {"plugins": ["reflect-retry"]}, {"plugins": []}),
    "narrow-window": (
        False,
        WALKS | {"plugins": [{"clip-cov": {"ratio": 0.02, "lower": 4}}]},
        {"plugins": [{"clip-cov": {"ratio": 0.02, "lower": 0.4}}]},
    ),
}
HEALTHY = [
    *({"extends": "proving-ground", "eval_every": 32, "seed": seed} for seed in (1, 2)),
    *({"extends": "routes-text", "eval_every": 40, "eval_samples": 2, "seed": seed} for seed in (1, 2)),
    {"extends": "best-combination", "eval_every": 32},
    {"extends": "proving-ground", "eval_every": 32, "fast": False, "logging_steps": 10},
    {
        "extends": "proving-ground",
        "max_steps": 200,
        "per_device_train_batch_size": 8,
        "learning_rate": 2e-4,
        "eval_every": 100,
    },
    WALKS | {"extends": "routes-graded"},
    WALKS | {"extends": "routes-taught"},
    WALKS | {"plugins": ["vade", "edge-advantage"], "num_iterations": 2},
    AGENT | {"max_steps": 12},
]


@pytest.fixture
def diagnosed(tmp_path, monkeypatch, capsys):
    """Trains a recipe, and gives the findings by name."""
    monkeypatch.chdir(tmp_path)

    def run(values):
        values = values | {"output_dir": "out", "overwrite_output_dir": True}
        if "levels" in values:
            task = "running-sums" if values["extends"] == "proving-ground" else "routes-text"
            wanted, each, splits = values.pop("levels"), values.pop("each"), tasks.build_splits(task)
            for name, rows in splits.items():
                chosen = [[row for row in rows if row["level"] == level] for level in wanted]
                kept = [row for part in chosen for row in (part[:each] if name == "train" else part)]
                Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, kept)))
            values |= {"dataset_name": "train.jsonl", "eval_dataset_name": "test.jsonl"}
        Path("recipe.yaml").write_text(yaml.safe_dump(values))
        assert main(["train", "recipe.yaml"]) == 0
        capsys.readouterr()
        assert main(["diagnose", "out", "--json"]) == 0
        return {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}

    return run


@pytest.mark.parametrize("sickness", CASES)
def test_a_sick_run_gets_its_finding_and_the_cure_removes_it(sickness, diagnosed, caplog):
    name, (grave, values, cure) = sickness.partition(",")[0], CASES[sickness]
    found = diagnosed(values)
    assert name in found
    assert (found[name]["grave"] or bool(found[name]["cause"])) == grave
    assert not grave or f"{name} (grave)" in caplog.text
    assert name not in diagnosed(values | (cure or {found[name]["setting"]: found[name]["value"]}))


@pytest.mark.parametrize("values", HEALTHY, ids=lambda values: values["extends"])
def test_a_healthy_run_gets_no_grave_finding_at_any_step(values, diagnosed, caplog):
    assert not [name for name, entry in diagnosed(values).items() if entry["grave"]]
    assert "(grave)" not in caplog.text
