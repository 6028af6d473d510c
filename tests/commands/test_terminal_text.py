"""Control codes in data, and in what a model writes, never reach the terminal."""

import sys

import pyarrow.parquet
import pytest

from trl_ext import Plugin, UsageError
from trl_ext.cli import main
from trl_ext.testing import make_trainer
from trl_ext.testing.training import starts_with_answer
from trl_ext.trainer import get_session

CLEAR, WRITTEN_OUT = "\x1b[2J", r"\x1b[2J"


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("prompt", [f"a{CLEAR}", [{"role": "user", "content": f"a{CLEAR}"}]], ids=["text", "chat"])
def test_the_table_of_completions_writes_them_out_and_its_file_keeps_them(tmp_path, capsys, monkeypatch, fast, prompt):
    def reward(completions, log_extra, **columns):
        log_extra("note", [f"b{CLEAR}"] * len(completions))
        return starts_with_answer(completions, **columns)

    monkeypatch.setenv("COLUMNS", "200")
    settings = {"log_completions": True, "output_dir": str(tmp_path), "max_completion_length": 2}
    make_trainer([{"prompt": prompt}], reward_funcs=reward, fast=fast, **settings).train()
    printed = capsys.readouterr().out
    assert CLEAR not in printed
    assert f"a{WRITTEN_OUT}" in printed
    assert f"b{WRITTEN_OUT}" in printed
    assert pyarrow.parquet.read_table(tmp_path / "completions")["note"][0].as_py() == f"b{CLEAR}"


def test_warnings_and_errors_write_them_out(caplog, capsys):
    class Quotes(Plugin):
        def shape_advantages(self, groups, run):
            run.warn(f"it wrote {CLEAR}")
            raise UsageError(f"it wrote {CLEAR}")

    trainer = make_trainer({"a": ["y", "n", "n", "n"]}, plugins=[Quotes()])
    with pytest.raises(UsageError) as caught:
        trainer.train()
    get_session(trainer).backend.log.info(CLEAR)
    for text in (caplog.records[-1].getMessage(), str(caught.value), capsys.readouterr().out):
        assert WRITTEN_OUT in text
        assert CLEAR not in text


def test_a_commands_traceback_writes_them_out(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    assert main(["diagnose", "nowhere"]) == 2
    sys.excepthook(ValueError, ValueError(f"cannot parse {CLEAR} from https://localhost/?key=hunter2"), None)
    assert f"cannot parse {WRITTEN_OUT} from https://localhost/?key=<secret>" in capsys.readouterr().err
