"""Training with a real vLLM, in colocate mode and against a server on loopback. Run it with `make test-vllm`.

Each mode starts vLLM once. TRL sends weights to a server through NCCL, which needs two GPUs, so here the server reads
them from a file. That, and the changes that a CPU needs, are in `tests/helpers/real_vllm/`.
"""

import functools
import importlib.util
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import requests
import torch

from tests.helpers.vllm_formula import TRUNCATED, Formula
from trl_ext import Plugin, Request
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    make_trainer,
    relative_error,
    standardise,
    tiny_model,
    tiny_tokenizer,
    weight_update,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
CONTEXT, TEMPERATURE = 128, 0.8
ENGINE = {"dtype": "float32", "worker_extension_cls": "vllm_worker.Extension"}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "NO_PROXY": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def new_model():
    return tiny_model(head_dim=32)  # the smallest head that vLLM's attention takes


@pytest.fixture(scope="module", params=["server", "colocate", "server, truncated", "colocate, truncated"])
def train(request, tmp_path_factory):
    """`make_trainer`, on this mode's vLLM. One that returns candidate sets takes only truncated sampling."""
    if not importlib.util.find_spec("vllm_worker"):
        pytest.skip("vLLM changes the process that it runs in, so this file runs alone: make test-vllm")
    mode, filters = request.param.split(",")[0], TRUNCATED if "truncated" in request.param else {}
    folder = tmp_path_factory.mktemp("model")
    new_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)

    def trainer(prompts, **settings):
        model = new_model()
        model.name_or_path = model.config.name_or_path = str(folder)
        usual = {"use_vllm": True, "vllm_mode": mode, "temperature": TEMPERATURE, "reward_funcs": reward}
        return make_trainer(prompts, model=model, **usual | filters | own | settings)

    trainer.mode, trainer.filters = mode, filters
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with served(folder, patch, bool(filters)) if mode == "server" else colocated(patch) as own:
            yield trainer


@contextmanager
def colocated(patch):
    from trl.generation import vllm_generation

    start = functools.partial(vllm_generation.LLM, enforce_eager=True, **ENGINE)
    engines = []

    def engine(**settings):
        if not engines:
            engines.append(start(**settings))
        return engines[0]

    patch.setattr(vllm_generation, "LLM", engine)
    yield {"vllm_max_model_length": CONTEXT}


@contextmanager
def served(folder, patch, returns_candidates):
    from safetensors.torch import save_file
    from trl.generation.vllm_client import VLLMClient

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def send_weights(client, metadata, named):
        save_file({name: weight.clone() for name, weight in named}, folder / "update")
        call = {"method": "read_weights", "args": [str(folder / "update")]}
        requests.post(f"{url}/collective_rpc", json=call, timeout=300).raise_for_status()

    patch.setattr(VLLMClient, "init_communicator", lambda *_, **__: None)
    patch.setattr(VLLMClient, "update_named_params", send_weights)
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={folder}", "--host=127.0.0.1"]
    command += [f"--port={port}", f"--max-model-len={CONTEXT}", "--logprobs-mode=processed_logprobs"]
    command += [
        "--enforce-eager",
        *["--return-sampling-mask", "--enable-scale-out"] * returns_candidates,
        "--gpu-memory-utilization=0.3",
        *(f"--{key}={value}" for key, value in ENGINE.items()),
    ]
    alone = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # the latter saves a process
    server = subprocess.Popen(command, env=os.environ | alone)
    try:
        while not is_up(url):
            assert server.poll() is None, "the vLLM server did not start"
            time.sleep(1)
        yield {"vllm_server_base_url": url}
    finally:
        if server.poll() is None:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
        server.wait()


def is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=60).ok
    except requests.ConnectionError:
        return False


def reward(prompts, completion_ids, **_):
    """Nothing solves the second prompt, so its group is dropped and the batch refilled."""
    return [float(ids[0] % 4 == 0 and prompt != "1+1=") for prompt, ids in zip(prompts, completion_ids, strict=True)]


def plain_loss(policy, groups):
    """GRPO's loss over all tokens, with Critique-GRPO's p / (p + 0.1) on its rewrites. It reads only the tokens."""
    terms = []
    for group in groups:
        completions = [row.completion_ids for row in group.rollouts]
        advantages = standardise(reward([group.prompt] * len(completions), completions))
        for row, advantage in zip(group.rollouts, advantages, strict=True):
            logits = policy.model(torch.tensor([row.prompt_ids + row.completion_ids])).logits[0]
            logps = (logits[len(row.prompt_ids) - 1 : -1] / TEMPERATURE).log_softmax(dim=1)
            logps = logps[range(len(logps)), row.completion_ids]
            terms.append(advantage * (logps.exp() / (logps.exp() + 0.1) if row.origin == "critique" else logps))
    return -torch.cat(terms).mean()


def test_the_update_is_the_formula_on_the_rows_that_vllm_sampled(train, with_columns):
    """The formula has no correction. So vLLM's log-probs must be the trainer's, also after the weights have moved."""
    if train.filters:
        pytest.skip("this formula has no candidate sets")
    prompts, recorder = [f"{i}+{i}=" for i in range(40)], Recorder()
    plugins = ["dynamic-sampling", {"critique": {"template": "{question} {response} {critique}"}}, "rlep", recorder]
    trainer = train(with_columns(prompts, solution=["1234"] * 40), plugins=plugins, max_steps=4)
    update = weight_update(trainer)

    policy = PlainPolicy(new_model())
    for groups in recorder.trained:
        policy.step(plain_loss(policy, groups))
    error = relative_error(update, policy.update)
    print(f"relative error: {error:.1e}")
    assert error < 1e-4
    origins = {row.origin for groups in recorder.trained for group in groups for row in group.rollouts}
    assert origins == {"policy", "critique", "rlep"}
    assert len(recorder.drawn[0]) > len(recorder.trained[0]) == 2


@pytest.mark.parametrize("generate_ahead", [False, True])
def test_under_truncation_and_a_batch_ahead_the_update_is_the_formula(train, with_columns, generate_ahead):
    """The formula finds the candidate sets, and the sampler's log-probs, from its own copies of the policy."""
    if generate_ahead and train.mode == "colocate":
        pytest.skip("only a server can generate ahead")
    prompts, recorder = [f"{i}+{i}=" for i in range(4)], Recorder()
    plugins = ["dynamic-sampling", "rlep", {"replay": {"min_cache_to_replay": 4, "replay_strategy": "all"}}, recorder]
    data = with_columns(prompts, solution=["1234"] * 4)
    update = weight_update(train(data, plugins=plugins, max_steps=4, generate_ahead=generate_ahead))
    formula = Formula(new_model(), TEMPERATURE, prompts_ahead=2 * generate_ahead, **train.filters)
    error = relative_error(update, formula.update(recorder))
    print(f"relative error: {error:.1e}")
    assert error < 1e-4
    assert formula.kinds == {"policy", "rlep", "replay", *["lagging"] * generate_ahead}
    assert max(map(len, recorder.drawn)) > 2


def generated(train, requests, **settings):
    rollouts, never_ends = [], {"logit_bias": {tiny_tokenizer().eos_token_id: -100}}

    class Asks(Plugin):
        def end_step(self, run):
            rollouts.extend(run.generate(requests))

    train(["a", "b"], plugins=[Asks()], generation_kwargs=never_ends, **settings).train()
    return rollouts


def test_each_request_has_its_budget_is_cut_at_the_context_or_is_skipped(train):
    prompts = ["a", "b", "c" * (CONTEXT - 4), "d" * (CONTEXT - 1), "e" * CONTEXT]
    rows = generated(train, [Request(prompt, max_tokens=3 if prompt == "a" else 30) for prompt in prompts])
    assert [sum(row.mask) for row in rows] == [3, 30, 4, 1, 0]


def test_a_request_at_temperature_0_gets_the_likeliest_tokens(train):
    (row,) = generated(train, [Request("a", max_tokens=5, temperature=0)], learning_rate=0.0)
    logits = new_model()(torch.tensor([row.prompt_ids + row.completion_ids])).logits[0, len(row.prompt_ids) - 1 : -1]
    logits[:, tiny_tokenizer().eos_token_id] -= 100
    assert list(row.completion_ids) == logits.argmax(dim=1).tolist()


def test_a_call_may_hold_more_prompts_than_a_server_takes_at_once(train):
    if train.filters:
        pytest.skip("TRL then sends each prompt by itself")
    vllm = train(["a", "b"], plugins=[Recorder()]).vllm_generation
    prompts = [[3 + i // 100, 3 + i % 100] for i in range(1025)]
    vllm.max_completion_length = 1
    echoed, completions, *_ = vllm.generate(prompts, None, 1)
    assert echoed == prompts
    assert [len(ids) for ids in completions] == [1] * 1025
