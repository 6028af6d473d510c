"""What other distributions publish: plugins, rewards and critics, sound and broken."""

import json
import sys

import pytest
from jsonschema import Draft202012Validator

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.recipe import loader, parsing
from trl_ext.recipe.validation import build_json_schema
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import Recorder, make_trainer, weight_update

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "no", "nah", "nope"]}
PLUGIN = "from trl_ext import Plugin\nclass Thing(Plugin):\n    "
CRITIC = """
from trl_ext.critics import Critic
class Thing(Critic):
    word: str = "hm"
    def review(self, attempts, run):
        return [self.word] * len(attempts)
"""


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Installs the distribution `acme-tools`, which publishes `Thing` of its one module."""

    def install(source, name="thing", group="trl_ext", requires="trl-ext>=0.1"):
        (tmp_path / "acme.py").write_text(source)
        (info := tmp_path / "acme_tools-2.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: acme-tools\nVersion: 2.0\nRequires-Dist: {requires}\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = acme:Thing\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme", None)


BROKEN = {
    "an import error": ({"source": "print('hello')\nimport nowhere"}, "No module named 'nowhere'"),
    "an exit": ({"source": "raise SystemExit(3)"}, "SystemExit"),
    "a newer name": ({"source": "from trl_ext import Future"}, "newer trl-ext"),
    "a newer requirement": ({"source": PLUGIN + "pass", "requires": "trl_ext>=99"}, "needs trl_ext>=99"),
    "a newer hook": ({"source": PLUGIN + "def future(self): pass"}, "upgrade trl-ext"),
    "a wrong argument": ({"source": PLUGIN + "def keep_group(self, *, batch): pass"}, r"keep_group\(self, group, run"),
    "a misspelt default": ({"source": PLUGIN + "def keep_group(self, rum=None): pass"}, "does not fit"),
    "no self": ({"source": PLUGIN + "def keep_group(group): pass"}, "does not fit"),
    "a class method": ({"source": PLUGIN + "keep_group = classmethod(lambda cls: True)"}, "plain method"),
    "a coroutine": ({"source": PLUGIN + "async def end_step(self): pass"}, "plain method"),
    "no plugin": ({"source": "Thing = 3"}, "subclass of trl_ext.Plugin"),
    "a taken name": ({"source": PLUGIN + "pass", "name": "luffy"}, "claimed by .*trl-ext "),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_names_its_distribution_and_harms_nothing_else(fault, publish, capsys):
    package, message = BROKEN[fault]
    publish(**package)
    name = package.get("name", "thing")
    assert weight_update(make_trainer(SCRIPT, plugins=["edge-advantage"])).any()
    assert "acme" not in sys.modules
    with pytest.raises(UsageError, match=message) as refusal:
        resolve_plugins([name])
    assert "acme-tools 2.0" in str(refusal.value)
    capsys.readouterr()
    assert main(["plugins", "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out) if "error" in entry] == [name]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_published_reward_goes_by_its_published_name(kind, publish, recipe, tmp_path):
    publish(f"{kind} Thing(completions, **_): return [0.25] * len(completions)", "quarter", "trl_ext.rewards")
    assert main(["train", recipe("reward_funcs: [quarter]\ncorrectness_reward: quarter\nlogging_steps: 1")]) == 0
    assert RunFolder(tmp_path / "out").series["rewards/quarter/mean"][1] == 0.25


@pytest.mark.parametrize(
    "source",
    [
        "def Thing(completions, score=0, **_): return [score] * len(completions)",
        "def Thing(score): return lambda completions, **_: [score] * len(completions)",
    ],
    ids=["function", "factory"],
)
def test_and_keeps_it_when_it_is_given_arguments(source, publish, recipe, tmp_path):
    publish(source, "some", "trl_ext.rewards")
    path = recipe("reward_funcs: [some: {score: 3}]\ncorrectness_reward: some\nlogging_steps: 1\nmax_steps: 1")
    assert main(["train", path]) == 0
    assert RunFolder(tmp_path / "out").series["rewards/some/mean"][1] == 3


def test_a_reward_cannot_take_the_name_of_one_of_ours(publish, recipe, capsys):
    publish("def Thing(**_): pass", "exact_answer", "trl_ext.rewards")
    assert main(["check", recipe()]) == 0
    assert main(["check", recipe("reward_funcs: [exact_answer]")]) == 2
    assert "trl-ext itself and by acme-tools" in capsys.readouterr().err


def test_a_published_critic_writes_the_critiques(publish):
    publish(CRITIC, "terse", "trl_ext.critics")
    recorder, plugin = Recorder(), {"rltf": {"critic": {"type": "terse", "word": "again"}}}
    make_trainer(list(SCRIPT), lambda *_: "no", plugins=[plugin, recorder]).train()
    assert {row.meta.get("critique") for group in recorder.trained[0] for row in group.rollouts} == {None, "again"}
    validator = Draft202012Validator(build_json_schema())
    assert validator.is_valid({"plugins": [plugin]})
    assert not validator.is_valid({"plugins": [{"rltf": {"critic": {"type": "terse", "wort": "again"}}}]})


def test_a_broken_critic_names_its_distribution(publish):
    publish("import nowhere", "terse", "trl_ext.critics")
    assert resolve_plugins(["rltf"])
    with pytest.raises(UsageError, match=r"acme-tools.*nowhere"):
        resolve_plugins([{"rltf": {"critic": "terse"}}])


def test_the_schema_takes_the_shipped_recipes_and_knows_keys_and_options(publish, capsys):
    publish("import nowhere")
    assert main(["schema"]) == 0
    Draft202012Validator.check_schema(schema := json.loads(capsys.readouterr().out))
    validator = Draft202012Validator(schema)
    for path in loader.shipped_recipes().values():
        validator.validate(parsing.parse_yaml(path.read_text(encoding="utf-8"), path.name))
    validator.validate({"plugins": ["my.py:Mine", {"my.py:Other": {"x": 1}}, {"vade": None}], "nproc_per_node": 2})
    faulty = [
        "learning_rat: 1",
        "max_steps: many",
        "loss_type: ppo",
        "fast: {dead_row: false}",
        "reward_funcs: [exact]",
    ]
    faulty += [f"plugins: [{entry}]" for entry in ("vad", "clip-cov: {ration: 1}", "clip-cov: {ratio: 2}")]
    assert [text for text in faulty if validator.is_valid(parsing.parse_yaml(text, ""))] == []
