import sys

import pytest

from trl_ext.utils import distributed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(("has_gpu", "method"), [(False, "forkserver"), (True, "spawn")])
def test_children_are_forked_only_without_a_gpu(monkeypatch, has_gpu, method):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: has_gpu)
    assert distributed.get_process_context(["trl_ext.testing"]).get_start_method() == method
