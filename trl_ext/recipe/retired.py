"""Keys that TRL or transformers once took, which older recipes still hold, and what to do instead."""

_NO_REPLACEMENT = "Remove it: nothing takes its place."
_RETIRED_BY_TRL = {
    "gradient_checkpointing_use_reentrant": "Use `gradient_checkpointing_kwargs: {use_reentrant: ...}`.",
    "max_prompt_length": "Prompts are no longer cut. Remove it, and filter long prompts out of the dataset.",
    "torch_dtype": "Use `dtype`.",
    "use_liger_loss": "Use `use_liger_kernel`.",
    "vllm_device": "Remove it. `vllm_mode` says whether vLLM shares the training GPUs or runs as a server.",
    "vllm_dtype": "Remove it, and start the vLLM server with `--dtype`.",
    "vllm_enable_prefix_caching": "Remove it, and start the vLLM server with `--enable-prefix-caching`.",
    "vllm_guided_decoding_regex": "Use `vllm_structured_outputs_regex`.",
    "vllm_max_model_len": "Use `vllm_max_model_length`.",
    "wandb_log_unique_prompts": "Use `log_unique_prompts`.",
}
_RETIRED_BY_TRANSFORMERS = {
    "adafactor": "Use `optim: adafactor`.",
    "dispatch_batches": "Use `accelerator_config: {dispatch_batches: ...}`.",
    "evaluation_strategy": "Use `eval_strategy`.",
    "fp16_backend": _NO_REPLACEMENT,
    "fp16_opt_level": _NO_REPLACEMENT,
    "fsdp_min_num_params": "Use `fsdp_config: {min_num_params: ...}`.",
    "fsdp_transformer_layer_cls_to_wrap": "Use `fsdp_config: {transformer_layer_cls_to_wrap: ...}`.",
    "group_by_length": "It became `train_sampling_strategy: group_by_length`. GRPO has its own sampler, so remove it.",
    "half_precision_backend": _NO_REPLACEMENT,
    "include_inputs_for_metrics": "Use `include_for_metrics: [inputs]`.",
    "include_tokens_per_second": "Use `include_num_input_tokens_seen`.",
    "jit_mode_eval": _NO_REPLACEMENT,
    "logging_dir": "Use `env: {TENSORBOARD_LOGGING_DIR: ...}`.",
    "mp_parameters": _NO_REPLACEMENT,
    "no_cuda": "Use `use_cpu`.",
    "past_index": _NO_REPLACEMENT,
    "per_gpu_eval_batch_size": "Use `per_device_eval_batch_size`.",
    "per_gpu_train_batch_size": "Use `per_device_train_batch_size`.",
    "push_to_hub_model_id": "Use `hub_model_id`.",
    "push_to_hub_organization": "Use `hub_model_id`, as `organization/name`.",
    "push_to_hub_token": "Use `hub_token`.",
    "ray_scope": _NO_REPLACEMENT,
    "save_safetensors": "Remove it: weights are always saved as safetensors.",
    "split_batches": "Use `accelerator_config: {split_batches: ...}`.",
    "torchdynamo": "Use `torch_compile_backend`.",
    "tpu_metrics_debug": "Use `debug: tpu_metrics_debug`.",
    "tpu_num_cores": _NO_REPLACEMENT,
    "use_ipex": _NO_REPLACEMENT,
    "use_legacy_prediction_loop": _NO_REPLACEMENT,
    "use_mps_device": "Remove it: that device is used wherever there is one.",
    "warmup_ratio": "Use `warmup_steps`, which takes a number below 1 as a share of the run.",
}


def _explain_retired_key(key: str) -> str | None:
    """None for a key that was never retired."""
    for library, advice in (("TRL", _RETIRED_BY_TRL), ("transformers", _RETIRED_BY_TRANSFORMERS)):
        if key in advice:
            return f"The key `{key}` was retired by {library}. {advice[key]}"
    return None
