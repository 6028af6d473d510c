"""What goes to the Hub. Its client is a stand-in, which chooses files with the real client's filter."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from trl_ext.cli import main
from trl_ext.testing import make_trainer

SHARED = {"README.md", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
MODEL = {*SHARED, "config.json", "generation_config.json", "model.safetensors"}
SCRIPT = {"confidential": ["y", "n", "n", "n"]}


@pytest.fixture
def hub(monkeypatch):
    hub = SimpleNamespace(files={}, tokens=set())

    def upload_folder(_, *, folder_path, path_in_repo="", allow_patterns=None, ignore_patterns=None, token, **__):
        home = Path(folder_path)
        names = [path.relative_to(home).as_posix() for path in home.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            hub.files[Path(path_in_repo, name).as_posix()] = (home / name).read_bytes()
        hub.tokens.add(token)
        done = Future()
        done.set_result(None)
        return done

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    return hub


@pytest.mark.parametrize(
    ("strategy", "folder"),
    [("end", None), ("every_save", None), ("checkpoint", "last-checkpoint"), ("all_checkpoints", "checkpoint-1")],
)
def test_only_the_model_goes_and_a_checkpoint_if_it_is_asked_for(hub, tmp_path, strategy, folder):
    for name in ("notes.txt", "data/model.safetensors", "[old] rows.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("confidential")
    settings = {"push_to_hub": True, "hub_strategy": strategy, "hub_token": "hunter2", "log_completions": True}
    trainer = make_trainer(SCRIPT, plugins=["replay"], output_dir=str(tmp_path), save_strategy="steps", **settings)
    trainer.train()
    assert {name for name in hub.files if "/" not in name} == (set() if strategy == "end" else MODEL)
    trainer.save_model()
    assert {name.partition("/")[0] for name in hub.files} == MODEL | ({folder} - {None})
    assert (
        (f"{folder}/trl_ext/state.json" in hub.files) == (f"{folder}/trl_ext_files.json" in hub.files) == bool(folder)
    )
    assert hub.tokens == {"hunter2"}
    assert not any(b"hunter2" in contents for contents in hub.files.values())


def test_a_push_by_hand_uploads_an_adapter_and_its_tokenizers_own_files(hub, tmp_path):
    trainer = make_trainer(SCRIPT, peft_config=peft.LoraConfig(), output_dir=str(tmp_path))
    trainer.train()
    trainer.processing_class.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    trainer.push_to_hub()
    adapter = {"adapter_config.json", "adapter_model.safetensors"}
    assert hub.files.keys() == SHARED | adapter | {"additional_chat_templates/tool_use.jinja"}


def test_the_command_uploads_no_records_and_its_card_names_no_local_file(hub, recipe):
    assert main(["train", recipe("plugins: [rloo]\nmax_steps: 1"), "--push_to_hub"]) == 0
    assert hub.files.keys() == MODEL
    assert b"rloo" in hub.files["README.md"]
    assert b"data.jsonl" not in hub.files["README.md"]
