"""Frozen teachers: what is checked of them before weights load, and a served one, against a stand-in on loopback."""

import json
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.helpers.http_stub import serving
from tests.helpers.inline_plugins import ROLLOUTS, plugin, trainer_with
from trl_ext import Frozen, GRPOTrainer, Needs, UsageError
from trl_ext.cli import main
from trl_ext.experiment.runner import compute_fingerprint
from trl_ext.fast.packing import RolloutInput
from trl_ext.models import remote
from trl_ext.models.remote import ServedModel
from trl_ext.recipe import loader
from trl_ext.testing import PlainPolicy, relative_error, tiny_image, tiny_model, tiny_tokenizer, weight_update

CHAT = [{"role": "user", "content": "a"}]
PUPIL = """
import trl_ext
class Pupil(trl_ext.Plugin):
    teacher: str
    def setup(self):
        return trl_ext.Needs(models={"teacher": trl_ext.Frozen(self.teacher), "mean": trl_ext.MovingAverage(0.1)})
"""


def pupil(source):
    """Each token's advantage is its log-prob under the teacher."""

    def shape_advantages(self, groups, run):
        read = iter(run.logprobs([row for group in groups for row in group.rollouts], model="teacher"))
        return [
            group.with_rollouts([r.replace(advantage=next(read).logps) for r in group.rollouts]) for group in groups
        ]

    needs = Needs(models={"teacher": Frozen(str(source))})
    return plugin("pupil", setup=lambda self: needs, shape_advantages=shape_advantages)


def edited_tokenizer(folder, swap=("a", "a"), **settings):
    tiny_tokenizer().save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids[swap[0]], ids[swap[1]] = ids[swap[1]], ids[swap[0]]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def saved(folder, vocab_size=110, **edits):
    tiny_model(vocab_size=vocab_size).save_pretrained(folder)
    edited_tokenizer(folder, **edits)
    return folder


class Loading(Exception):
    """The checks have passed."""


@pytest.fixture
def start():
    """Builds a trainer up to the moment at which weights would load."""

    def stop(*args, **kwargs):
        raise Loading

    def build(source, row=None, tokenizer=None, **settings):
        config = trl.GRPOConfig(use_cpu=True, bf16=False, **settings)
        data = datasets.Dataset.from_list([row or {"prompt": "a"}])
        with mock.patch.object(trl.trainer.grpo_trainer, "create_model_from_path", stop), pytest.raises(Loading):
            GRPOTrainer("x", len, config, data, processing_class=tokenizer or tiny_tokenizer(), plugins=[pupil(source)])

    return build


def test_a_wider_head_passes_without_a_word(start, tmp_path, caplog):
    start(saved(tmp_path), {"prompt": CHAT})
    assert "pupil" not in caplog.text


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"swap": ("a", "b")}, "id 13 is 'a' to the policy and 'b' to the teacher, and 1 more"),
        ({"vocab_size": 90}, "knows 90 tokens, but the policy's ids reach 102"),
    ],
)
def test_another_vocabulary_is_refused(start, tmp_path, edits, message):
    with pytest.raises(UsageError, match=f"Plugin 'pupil': .*{message}"):
        start(saved(tmp_path, **edits))


def test_a_token_that_the_teacher_lacks_is_refused_unless_nothing_uses_it(start, tmp_path, caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<reserved>"], special_tokens=True)
    start(saved(tmp_path), tokenizer=tokenizer)
    assert "id 103 is '<reserved>' to the policy and no token to the teacher" in caplog.text
    tokenizer.add_tokens(["<think>"])
    with pytest.raises(UsageError, match="id 104 is '<think>'"):
        start(tmp_path, tokenizer=tokenizer)


def test_what_is_not_there_is_refused(start, tmp_path):
    (saved(tmp_path) / "model.safetensors").unlink()
    for source, message in [
        (tmp_path / "typo", "Cannot load"),
        ("no/such-id", "Cannot load"),
        (tmp_path, "no weights"),
    ]:
        with pytest.raises(UsageError, match=message):
            start(source)


def test_an_adapter_has_its_bases_tokenizer_unless_it_brings_one(start, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", swap=("a", "b")))
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UsageError, match="a different vocabulary"):
        start(tmp_path / "adapter")
    tiny_tokenizer().save_pretrained(tmp_path / "adapter")
    start(tmp_path / "adapter")


def test_a_teacher_without_a_tokenizer_is_warned_of(start, tmp_path, caplog):
    tiny_model().save_pretrained(tmp_path)
    start(tmp_path)
    assert "has no tokenizer" in caplog.text


OTHER_TEMPLATE = "{% for message in messages %}{{ message.content }}<unk>{% endfor %}"


@pytest.mark.parametrize(
    ("edits", "prompt", "is_warned"),
    [
        ({"eos_token": "<unk>"}, "a", True),
        ({"chat_template": OTHER_TEMPLATE}, CHAT, True),
        ({"chat_template": OTHER_TEMPLATE}, "a", False),
    ],
)
def test_another_end_of_turn_is_warned_of(start, tmp_path, caplog, edits, prompt, is_warned):
    start(saved(tmp_path, **edits), {"prompt": prompt})
    assert ("ends its turns with '<unk>', and the policy with '<eos>'" in caplog.text) == is_warned


@pytest.fixture
def taught(recipe, tmp_path):
    (tmp_path / "project" / "pupil.py").write_text(PUPIL)
    return lambda teacher: recipe(f"plugins:\n  - pupil.py:Pupil: {{teacher: '{teacher}'}}")


def test_check_finds_a_teacher_beside_the_recipe_and_lists_the_models(taught, tmp_path, capsys):
    folder, path = saved(tmp_path / "project" / "big"), taught("big")
    assert main(["check", path]) == 0
    printed = capsys.readouterr().out
    assert f"pupil's teacher: {folder} ({tiny_model(vocab_size=110).num_parameters():,} parameters" in printed
    assert "pupil's mean: a moving average, which is a float32 copy of the policy" in printed
    before = compute_fingerprint(loader.read_recipe(path))
    saved(folder, swap=("a", "b"))
    assert compute_fingerprint(loader.read_recipe(path)) != before
    assert main(["check", path]) == 2
    assert "a different vocabulary" in capsys.readouterr().err


def test_a_servers_model_is_not_taken_for_a_folder(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "config.json").touch()
    values = {"plugins": [{"critique": {"critic": {"base_url": "http://localhost:8000/v1", "model": "big"}}}]}
    assert loader.resolve_paths(values, tmp_path) == values


# A server


@pytest.fixture
def server(monkeypatch):
    """Answers as `vllm serve` does, for a model other than the policy. It gives `failures` as statuses first."""
    model = tiny_model(initializer_range=0.3)

    def choice(index, ids):
        with torch.no_grad():
            logps = model(torch.tensor([ids])).logits[0].log_softmax(1)
        positions = [{str(token): {"logprob": float(logps[i, token]), "rank": 1}} for i, token in enumerate(ids[1:])]
        positions[-1][str(ids[-1])] |= stand_in.last
        return {"index": index, "text": "", "prompt_logprobs": [None, *positions] if stand_in.is_vllm else None}

    def answer(path, body):
        if path == "/v1/models":
            return {"data": [{"id": name, "root": name, "max_model_len": stand_in.context} for name in stand_in.names]}
        if path == "/detokenize":
            return {"prompt": stand_in.tokenizer.decode(body["tokens"])}
        if path == "/tokenize":
            return {"tokens": stand_in.tokenizer.apply_chat_template(body["messages"])["input_ids"]}
        assert (path, body["prompt_logprobs"], body["max_tokens"]) == ("/v1/completions", 0, 1)
        return {"choices": [choice(index, ids) for index, ids in enumerate(body["prompt"])][::-1]}

    def respond(request):
        key = request.headers.get("Authorization")
        stand_in.calls.append((request.path, request.body.get("model"), key))
        status = stand_in.failures.pop(0) if stand_in.failures else 404 if request.path in stand_in.hidden else 200
        return status, answer(request.path, request.body) if status == 200 else {"error": key}

    monkeypatch.delenv(remote.API_KEY_VARIABLE, raising=False)
    monkeypatch.setattr(remote, "_BACKOFF", 0.0)
    with serving(respond) as stand_in:
        vars(stand_in).update(calls=[], failures=[], hidden=[], names=["big"], context=2048, is_vllm=True, model=model)
        stand_in.last = {}  # replaces what is said of a prompt's last token
        stand_in.tokenizer = tiny_tokenizer()
        yield stand_in


def true_logps(model, prompt, completion):
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1].detach()
    return logits.log_softmax(1)[range(len(completion)), list(completion)]


def test_a_served_teacher_gives_the_update_of_the_plain_formula(server):
    policy, tokenizer, terms = PlainPolicy(), tiny_tokenizer(), []
    for prompt, texts in ROLLOUTS.items():
        for text in texts:
            ids = tokenizer([prompt, text + "<eos>"])["input_ids"]
            terms.append(-true_logps(server.model, *ids) * policy.logps(prompt, text))
    policy.step(torch.cat(terms).mean())
    assert relative_error(weight_update(trainer_with(pupil(server.url))), policy.update) < 1e-4
    assert {key for _, _, key in server.calls} == {None}


@pytest.mark.parametrize("ending", ["", "/v1/"])
def test_rows_keep_their_order_over_requests_and_turns_their_prompts(server, monkeypatch, ending):
    monkeypatch.setattr(remote, "_MAX_PROMPTS", 2)
    rows = [RolloutInput((5 + i,), tuple(range(9, 10 + i))) for i in range(3)]
    episode = RolloutInput((5,), (6, 7, 8, 9), turns=(((0, 2), (5,)), ((3, 4), (20, 21))))
    *plain, turns = ServedModel(server.url + ending).compute_logps([*rows, episode])
    for row, logps in zip(rows, plain, strict=True):
        assert logps == pytest.approx(true_logps(server.model, *row[:2]).tolist(), abs=1e-5)
    expected = [*true_logps(server.model, (5,), (6, 7)), 0, *true_logps(server.model, (20, 21), (9,))]
    assert turns == pytest.approx(list(map(float, expected)), abs=1e-5)
    assert [path for path, _, _ in server.calls] == ["/v1/models", *["/v1/completions"] * 3]


def test_a_busy_server_is_asked_again_with_the_key_which_no_message_shows(server, monkeypatch):
    monkeypatch.setenv(remote.API_KEY_VARIABLE, "sesame")
    server.failures = [503, 429]
    assert ServedModel(server.url).info.name == "big"
    assert {key for _, _, key in server.calls} == {"Bearer sesame"}
    server.failures = [401]
    with pytest.raises(UsageError, match=f"401 .*Bearer <key>.*{remote.API_KEY_VARIABLE}"):
        ServedModel(server.url).compute_logps([RolloutInput((5,), (6,))])


def test_rows_that_the_server_cannot_read_are_refused(server):
    server.context = 4
    assert len(ServedModel(server.url).compute_logps([RolloutInput((5,), (6, 7))])[0]) == 2
    for row, message in [
        (RolloutInput((5,), (6, 7, 8)), "--max-model-len"),
        (RolloutInput((5,), (6,), images=("key",)), "images"),
    ]:
        with pytest.raises(UsageError, match=message):
            ServedModel(server.url).compute_logps([row])


def test_of_several_models_one_must_be_named(server):
    server.names = ["big", "tuned"]
    with pytest.raises(UsageError, match=r"big, tuned\. End its URL with #NAME"):
        ServedModel(server.url).compute_logps([RolloutInput((5,), (6,))])
    ServedModel(f"{server.url}/v1#tuned").compute_logps([RolloutInput((5,), (6,))])
    assert server.calls[-1][1] == "tuned"


def test_a_server_that_cannot_teach_is_refused_at_the_start(server, start, tmp_path):
    with pytest.raises(UsageError, match="prompts have images"):
        start(server.url, {"prompt": CHAT, "image": tiny_image(0)})
    with pytest.raises(UsageError, match="no key in it") as refusal:
        start(server.url.replace("//", "//me:sesame@"))
    assert "sesame" not in str(refusal.value)
    server.is_vllm = False
    with pytest.raises(UsageError, match="prompt_logprobs"):
        start(server.url)
    server.tokenizer = edited_tokenizer(tmp_path, swap=("a", "b"))
    with pytest.raises(UsageError, match="id 13 is 'a' to the policy and 'b' to the teacher"):
        start(server.url)


@pytest.mark.parametrize(("logprob", "cause"), [(-9999.0, "-inf"), (3.5, "gives logits")])
def test_a_number_that_is_no_finite_log_prob_is_refused(server, start, logprob, cause):
    server.last = {"logprob": logprob}
    with pytest.raises(UsageError, match=cause):
        start(server.url)


def test_a_server_that_does_not_answer_is_refused(server, start, monkeypatch):
    monkeypatch.setattr(remote, "_TIMEOUT", 0.01)
    server.shutdown()  # it still holds its port
    with pytest.raises(UsageError, match="does not answer"):
        start(server.url)


def test_doubts_about_a_server_are_warned_of(server, start, caplog):
    start(server.url, {"prompt": CHAT})
    assert "pupil" not in caplog.text
    server.tokenizer.chat_template, server.context = OTHER_TEMPLATE, 100
    start(server.url, {"prompt": CHAT}, temperature=0.7)
    server.hidden = ["/detokenize"]
    start(server.url)
    for words in ("the policy's at 0.7", "ends its turns with '<unk>'", "maximum length of 100", "assumed to have"):
        assert words in caplog.text


def test_an_offline_check_calls_no_server(server, taught, capsys):
    assert main(["check", taught(server.url), "--offline"]) == 0
    assert f"pupil's teacher: the server at {server.url}" in capsys.readouterr().out
    assert not server.calls
