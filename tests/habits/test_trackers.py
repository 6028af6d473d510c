"""Each tracker's real client, offline, gets the plugins' options and every metric of the run folder."""

import json
import os
import sqlite3
from collections import defaultdict
from pathlib import Path

import datasets
import pytest

from trl_ext.runs.folder import RunFolder
from trl_ext.testing import make_trainer

pytestmark = pytest.mark.slow
SECRET = "sk-" + "abcdefghij" * 3
SUMMARY = {"step", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss", "total_flos"}
"""transformers gives these to a tracker's summary, or not at all."""


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(next(folder.rglob("events.out.*")))).Reload()
    config = json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    return config, [
        {tag: e.value, "train/global_step": e.step} for tag in events.Tags()["scalars"] for e in events.Scalars(tag)
    ]


def read_wandb(folder):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    config = dict(wandb.run.config)
    wandb.finish()
    wandb.teardown()
    data, rows, position, payload = next(folder.rglob("*.wandb")).read_bytes(), [], 7, b""
    while position + 7 <= len(data):  # a LevelDB log: blocks of 32 KiB, with records that may be split over them
        position += -position % 32768 if -position % 32768 < 7 else 0
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload, position = payload + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            rows += [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}] * bool(
                items
            )
    return config, rows


def read_trackio(_):
    with sqlite3.connect(Path(os.environ["TRACKIO_DIR"], "huggingface.db")) as database:
        (config,) = database.execute("SELECT config FROM configs").fetchone()
        return json.loads(config), [json.loads(row) for (row,) in database.execute("SELECT metrics FROM metrics")]


@pytest.mark.parametrize("read", [read_tensorboard, read_wandb, read_trackio])
def test_it_gets_the_plugins_and_every_metric(tmp_path, monkeypatch, read):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    folders = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    for name, value in (offline | dict.fromkeys(folders, str(tmp_path))).items():
        monkeypatch.setenv(name, value)
    rows = datasets.Dataset.from_list([{"prompt": prompt, "answer": "y", "solution": "yes"} for prompt in "ab"])
    plugins = [{"clip-cov": {"ratio": 0.01}}, {"critique": {"template": "{question} {response} {critique} " + SECRET}}]
    settings = {"output_dir": str(tmp_path / "run"), "report_to": read.__name__.removeprefix("read_"), "max_steps": 2}
    make_trainer(rows, plugins=plugins, eval_dataset=rows, eval_accuracy=True, **settings).train()

    config, logged = read(tmp_path)
    assert config["plugins"] == ["clip-cov", "critique"]
    assert config["plugin_options"]["clip-cov"]["ratio"] == 0.01
    assert "upper" in config["plugin_options"]["clip-cov"]
    assert SECRET not in json.dumps(config, default=str)
    series = defaultdict(dict)
    for row in logged:
        for name, value in row.items():
            series[name.removeprefix("train/")][row.get("train/global_step")] = value
    recorded = {
        name: values for name, values in RunFolder(Path(settings["output_dir"])).series.items() if name not in SUMMARY
    }
    assert {"held_out/pass@1", "generated_tokens", "correct", "live_rows"} <= recorded.keys()
    for name, values in recorded.items():
        assert series[name] == pytest.approx(values, rel=1e-5), name
