"""No secret is saved, logged or printed, and no ordinary setting is taken for one."""

import copy
import dataclasses
import functools
import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
import trl
from pydantic import BaseModel
from transformers.integrations import ClearMLCallback

from trl_ext import Plugin, PluginError
from trl_ext.checkpoint import changes, manifest
from trl_ext.cli import main
from trl_ext.pipeline import hooks
from trl_ext.recipe import loader
from trl_ext.testing import make_trainer, weights
from trl_ext.utils import redaction
from trl_ext.utils.redaction import HIDDEN, redact_secrets

MIXED = {"a": ["y", "n", "n", "n"]}
SECRET_NAMES = """api_key apiKey APIKey x-api-key api_keys key token hub_token accessToken HF_TOKEN openai_key password
    PGPASSWORD db_pass pwd client_secret secret_key_base Authorization auth Cookie credentials private_key api_key_2
    auth_header"""
ORDINARY_NAMES = """max_tokens eos_token pad_token stop_tokens tokenizer token_scope token_weights keywords keys author
    api_key_env password_file answer_key sort_key end_of_turn_token monkey first_pass environment secret_column"""


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


def holding(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_value_under_the_name_of_a_secret_is_hidden_at_any_depth(name):
    for value in ("a1c", ["a1c"], ("me", "a1c")):
        assert redact_secrets({"plugins": [{"p": {name: value, "n": 1}}]}) == {
            "plugins": [{"p": {name: HIDDEN, "n": 1}}]
        }


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:@@@localhost/x",
        "redis://:@@@localhost:6379",
        "https://@@@localhost/repo.git",
        "https://localhost/v1?api-version=2&key=@@&n=1",
        "https://localhost/data.csv?X-Amz-Signature=@@",
        "host=localhost password=@@ user=me",
        "Server=localhost;Pwd=@@;",
        "Client(api_key='@@', retries=2)",
        '{"token": "@@"}',
        "judge: {api_key: @@, n: 2}",
        "postgresql://me@server:@@@localhost/x",
        "X-API-Key: @@",
        "judge --api-key @@ --n 2",
        "https://localhost/score?code=@@",
        "Bearer @@",
        "Authorization: Basic @@",
    ],
)
def test_a_secret_within_a_text_is_hidden_and_the_rest_is_kept(text):
    assert redact_secrets(text.replace("@@", "hunter2", 1)) == text.replace("@@", HIDDEN, 1)


def test_other_forms_of_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "from-the-environment")
    given = {"password": 123456, "env": {"A": "b"}, "credentials": {"id": "x"}, "note": "hf_" + "a" * 34}
    given |= {"said": "from-the-environment", "api_key": "abc", "hub_token": "abc", "token": "abc"}
    assert redact_secrets(given) == dict.fromkeys(given, HIDDEN)
    assert redact_secrets("Uid=me;Pwd=ab$cdef") == f"Uid=me;Pwd={HIDDEN}"


def test_ordinary_settings_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "something")
    values = dict.fromkeys(ORDINARY_NAMES.split(), "something")
    values |= {"token": True, "key": 3, "hub_token": None, "marker_token": "</think>", "api_key": ""}
    values |= {"headers": {"Authorization": "Bearer ${JUDGE_KEY}"}, "rewards.py:check_password": {"least": 8}}
    values |= {"env": "sokoban", "positive_token": "Yes", "answer_token": "####", "json_key": "result"}
    values["texts"] = [
        "http://localhost:8000/a@b?api-version=2&max_tokens=1024",
        'Reply as {"key": "value"}. The password: guess it. Use sorted(rows, key=lambda row: row[0]).',
        str(Path.cwd()),
    ]
    known = hooks.installed_plugins()
    defaults = [
        {n: field.default for n, field in hooks.load_plugin_class(p, known).model_fields.items()} for p in known.names
    ]
    recipes = [loader.read_recipe(name) for name in loader.shipped_recipes()]
    for settings in (values, vars(trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False)), *defaults, *recipes):
        assert redact_secrets(settings) is settings


class Login(BaseModel):
    user: str = "me"
    key: str


@dataclasses.dataclass(frozen=True)
class Database:
    auth: tuple[str, str]
    port: int = 1


class Judged(Plugin):
    api_key: str = ""
    url: str = ""
    parts: Any = None

    def shape_advantages(self, groups, run):
        run.count("key_letters", len(self.api_key))
        return groups


def judged(secret, port=1):
    parts = [Login(key=secret), Database(("me", secret), port), functools.partial(dict, access_token=secret)]
    return Judged(api_key=secret, url=f"postgresql://me:{secret}@localhost/x", parts=parts)


class Tracker(transformers.TrainerCallback):
    """Reads the settings in each way that transformers' integrations do."""

    seen = ""

    def on_log(self, args, state, control, **_):
        self.seen += f"{args.to_dict()} {args.to_json_string()} {args.to_sanitized_dict()} {vars(copy.deepcopy(args))}"


class ClearML(ClearMLCallback):
    def __init__(self):
        self._clearml, self._log_model, self.seen = None, False, ""

    def setup(self, args, *_, **__):
        self.seen += str([getattr(args, field.name) for field in dataclasses.fields(args)])

    def on_train_begin(self, args, state, control, **_):
        self.setup(args)


def test_a_run_from_python_saves_and_logs_no_secret_and_resumes_with_the_live_ones(tmp_path, caplog):
    def train(secret, home, resume=None, trackers=()):
        settings = {"hub_token": secret, "model_init_kwargs": {"token": secret}, "callbacks": list(trackers)}
        settings |= {"vllm_server_base_url": f"http://me:{secret}@localhost", "save_strategy": "steps", "save_steps": 1}
        trainer = make_trainer(MIXED, plugins=[judged(secret)], output_dir=tmp_path / home, max_steps=2, **settings)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        assert trainer.args.hub_token == copy.deepcopy(trainer.args).model_init_kwargs["token"] == secret
        return trainer

    trackers = [Tracker(), ClearML()]
    whole = train("hunter2", "a", trackers=trackers)
    assert not holding("hunter2", tmp_path)
    assert all("localhost" in tracker.seen and "hunter2" not in tracker.seen for tracker in trackers)
    saved = torch.load(tmp_path / "a/training_args.bin", weights_only=False)
    assert (type(saved), saved.max_steps, saved.to_dict()["seed"]) == (trl.GRPOConfig, 2, 42)
    assert vars(saved).keys() == vars(whole.args).keys()

    resumed = train("other", "b", resume=tmp_path / "a/checkpoint-1")
    assert resumed.outcomes[0].effects == {"key_letters": len("hunter2") + len("other")}
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert "was saved with" not in caplog.text


def test_options_that_were_saved_with_their_secrets_are_compared_without_them():
    stored = {option: repr(value) for option, value in judged("hunter2")}
    assert (
        changes.describe_option_changes(stored, judged("hunter2"))
        == changes.describe_option_changes(stored, judged("other"))
        == []
    )
    (change,) = changes.describe_option_changes(stored, judged("rotated", port=2))
    assert "port=2" in change
    assert "hunter2" not in change
    assert "rotated" not in change


def test_a_recipes_run_holds_no_secret_and_is_not_used_without_them(recipe, capsys):
    path = recipe(
        "reward_funcs: [mine.py:reward: {db: 'postgresql://me:hunter2@localhost/x', accessToken: hunter2}]\n"
        "hub_token: hunter2\nmodel_init_kwargs: {token: hunter2}\nsave_strategy: steps\nmax_steps: 1"
    )
    Path("project/mine.py").write_text(
        "from trl_ext import Plugin\n"
        "class Keyed(Plugin):\n    api_key: str\n"
        "def reward(completion_ids, db='', accessToken='', **_):\n"
        "    assert accessToken in db and len(accessToken) == 7\n"
        "    return [float(ids[0] % 2) for ids in completion_ids]\n"
    )
    assert main(["train", path, "--plugins", "project/mine.py:Keyed: {api_key: hunter2}"]) == 0
    assert main(["report", "out"]) == 0
    assert not holding("hunter2", "out")
    assert manifest.verify_checkpoint(Path("out/checkpoint-1")) is None
    assert json.loads(Path("out/run.json").read_text())["plugins"] == {"keyed": {"api_key": HIDDEN}}
    evaluate = ["eval", "out", "--eval_dataset_name", "project/data.jsonl", "--eval_samples", "1"]
    assert main(evaluate) == 2
    assert main([*evaluate, "--recipe", path]) == 0
    printed = "".join(capsys.readouterr())
    assert "--recipe" in printed
    assert "hunter2" not in printed


def test_a_plugins_key_is_in_neither_its_warnings_nor_its_errors(caplog):
    class Refused(Judged):
        def shape_advantages(self, groups, run):
            run.warn(f"the server does not know {self.api_key}")
            raise OSError(f"401 for {self.api_key}")

    with pytest.raises(PluginError, match=f"401 for {HIDDEN}"):
        make_trainer(MIXED, plugins=[Refused(api_key="correct-horse")]).train()
    assert f"does not know {HIDDEN}" in caplog.text


def test_a_comparison_keeps_a_key_out_of_its_names_and_logs(recipe, monkeypatch):
    fork = multiprocessing.get_context("fork")  # which saves importing TRL again
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: fork)
    Path("keyed.py").write_text(
        "from trl_ext import Plugin\n"
        "class Keyed(Plugin):\n    api_key: str\n"
        "    def shape_advantages(self): raise OSError(f'401 for {self.api_key}')\n"
    )
    path = recipe("eval_dataset_name: data.jsonl\neval_samples: 1\nmax_steps: 1\nuse_cpu: true")
    # The children's `sys.stderr` must be the one that they send to their logs, and not pytest's.
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    with pytest.raises(SystemExit, match=f"401 for {HIDDEN}"):
        main(["compare", path, "--against", "keyed.py:Keyed: {api_key: correct-horse}", "--seeds", "2"])
    assert holding(f"OSError: 401 for {HIDDEN}", "out")
    assert not holding("horse", "out")
    assert not [path for path in Path("out").rglob("*") if "horse" in path.name]
