"""Prints what a job asks of vLLM, for `trl-ext check`. It needs neither vLLM nor a GPU."""

import shlex

from trl_ext.backend import vllm_logps
from trl_ext.jobs.job import Job
from trl_ext.utils.imports import find_adapter_base
from trl_ext.utils.text import sanitise_text

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` takes, from 8 on."""


def print_vllm_plan(job: Job) -> None:
    """Say where vLLM runs. For a server, print a command that starts it with the flags that this job needs."""
    args = job.args
    if not args.use_vllm:
        return
    if args.vllm_mode == "colocate":
        size = args.vllm_tensor_parallel_size
        print(f"vLLM: {args.world_size // size} engine(s) on the training GPUs, each on {size} of them", flush=True)
        return
    timing = "samples the next batch during each update" if job.extras.generate_ahead else "is idle during each update"
    print(f"vLLM: a server on GPUs of its own, which {timing}. Start it with:")
    print(sanitise_text(f"  {build_server_command(job)}"), flush=True)


def build_server_command(job: Job) -> str:
    """Return the shell command for a server. It leaves the choice of GPUs, host and port to the user."""
    args, model_args = job.args, job.model_args
    model = find_adapter_base(model_args.model_name_or_path) or model_args.model_name_or_path
    words = ["VLLM_SERVER_DEV_MODE=1", "vllm", "serve", model, "--logprobs-mode", "processed_logprobs"]
    words += ["--weight-transfer-config", '{"backend": "nccl"}']
    uses_logps = args.vllm_importance_sampling_correction or job.extras.generate_ahead
    if uses_logps and vllm_logps.can_return_candidates(args):
        words += ["--return-sampling-mask", "--enable-scale-out"]
    rank = next((rank for rank in _LORA_RANKS if rank >= model_args.lora_r), None)
    if model_args.use_peft and rank:
        words.insert(0, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        words += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", "2"]
    return shlex.join(words)
