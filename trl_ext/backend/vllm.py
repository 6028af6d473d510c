"""Adjusts the calls that TRL makes to vLLM, in colocate mode and in server mode.

TRL samples all prompts of a call with the same settings. These classes give each prompt its own `max_tokens` and
temperature, keep a colocated engine awake through a batch, and keep each request within a server's limits. They
can also send a call to a server ahead of time, and hand its reply to TRL when TRL makes the same call later.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from trl_ext.backend.records import SamplingOptions
from trl_ext.backend.vllm_connection import MAX_CONNECTIONS, ServerConnection
from trl_ext.backend.weights import INITS_THAT_KEEP_BASE_WEIGHTS
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.threads import run_on_thread

_MAX_PROMPTS_PER_REQUEST = 1024
"""vLLM's default for VLLM_MAX_COMPLETION_PROMPTS."""
_GREEDY_BY_TOP_K = {"temperature": 1.0, "top_k": 1}
"""Replaces a temperature of 0, which a vLLM that returns candidate sets refuses."""


class CallAhead(NamedTuple):
    """A call that was sent to the server before its reply is needed. Only the first rank has these."""

    prompts: list[Any]
    reply: Future[dict[str, Any]]


class ColocatedVllm:
    """vLLM in colocate mode, with an engine in each process. `generation` is TRL's `VLLMGeneration`."""

    def __init__(self, generation: Any, ranks: Ranks) -> None:
        self._generation, self._ranks = generation, ranks
        self.max_length: int | None = generation.llm.llm_engine.model_config.max_model_len
        self.logprobs_mode: str | None = "processed_logprobs"  # TRL starts the engine in this mode
        self.offers_candidates: bool = generation.return_sampling_mask

    def use_sampling_options(self, options: Sequence[SamplingOptions]) -> AbstractContextManager[None]:
        """Sample each prompt with its own options, in the one call that the block makes.

        `options` covers the prompts of all ranks, in rank order. Every rank must have the same number of prompts.
        """
        engine = self._generation.llm
        generate = engine.generate

        def generate_with_options(prompts: list[Any], sampling_params: Any, **settings: Any) -> Any:
            # Under tensor parallelism, an engine gets the prompts of all the consecutive ranks that share it.
            first = self._ranks.index // self._generation.tensor_parallel_size * len(prompts)
            all_params = []
            for max_tokens, temperature in options[first : first + len(prompts)]:
                params = sampling_params.clone()
                params.max_tokens = _min_limit(sampling_params.max_tokens, max_tokens)
                if temperature is not None:
                    params.temperature = temperature
                if temperature == 0 and self.offers_candidates:
                    for name, value in _GREEDY_BY_TOP_K.items():
                        setattr(params, name, value)
                all_params.append(params)
            return generate(prompts, sampling_params=all_params, **settings)

        return patch_attributes(engine, generate=generate_with_options)

    @contextmanager
    def keep_awake(self) -> Iterator[None]:
        """Put off the engine's sleep until the end of the block. Outside sleep mode this does nothing.

        TRL puts the engine to sleep after each call of `_generate`. Sleep discards its weights, so every further call
        for the same batch would have to send them again.
        """
        with patch_attributes(self._generation, sleep=lambda: None):
            yield
        self._generation.sleep()


class VllmServer:
    """vLLM in server mode. Only the first rank has TRL's client, and it sends the prompts of all ranks.

    Every rank must construct this. `generation` is TRL's `VLLMGeneration`, and `patience` is `ServerConnection`'s.
    """

    def __init__(self, generation: Any, ranks: Ranks, patience: float | None) -> None:
        self._ranks, self._client = ranks, generation.vllm_client if ranks.index == 0 else None
        self._options: Sequence[SamplingOptions] = ()
        self._calls_to_send: list[CallAhead] | None = None
        self._calls_to_take: list[CallAhead] = []
        self._in_flight: list[CallAhead] = []
        self._holds_errors = False
        """False while a `rollout_func` calls the client itself, and so gets its errors at once."""
        self._error: Exception | None = None
        if generation.lora_sync:
            _check_adapter_can_be_sent_alone(generation.model)
        max_length, model_config = None, dict[str, Any]()
        with ranks.propagate_errors():
            if (client := self._client) is not None:
                self._connection = ServerConnection(client, patience)
                max_length, model_config = _query_server(client)
                if generation.lora_sync:
                    # The server's prefix cache knows an adapter by its name and path. Each run numbers its adapters
                    # from 1, so a resumed run could otherwise sample with the keys and values of older weights.
                    client.reset_prefix_cache()
                self._send_request, client.generate = client.generate, self._answer_call
        generation.generate = partial(self._generate_on_all_ranks, generation.generate)
        generation.sync_weights = partial(self._sync_weights_when_idle, generation.sync_weights)
        self.max_length: int | None = ranks.broadcast(max_length)
        self.logprobs_mode: str | None = ranks.broadcast(model_config.get("logprobs_mode"))
        """The server's `--logprobs-mode`, or None if the server does not say."""
        self.offers_candidates: bool = ranks.broadcast(bool(model_config.get("return_sampling_mask")))
        """Whether the server can return each token's candidate set."""

    def use_sampling_options(self, options: Sequence[SamplingOptions]) -> AbstractContextManager[None]:
        """Sample each prompt with its own options in the block. They cover the prompts of all ranks, in rank order."""
        return patch_attributes(self, _options=options)

    def keep_awake(self) -> AbstractContextManager[None]:
        """Do nothing, since TRL never puts a server to sleep."""
        return nullcontext()

    @contextmanager
    def send_ahead(self) -> Iterator[list[CallAhead]]:
        """Send the block's calls without waiting, and yield a list of them. The block gets placeholders as replies."""
        calls: list[CallAhead] = []
        with patch_attributes(self, _calls_to_send=calls):
            yield calls

    def take_replies(self, calls: Sequence[CallAhead]) -> AbstractContextManager[None]:
        """In the block, answer a call from the reply to one of these calls, if it has the same prompts."""
        return patch_attributes(self, _calls_to_take=list(calls))

    @contextmanager
    def abandon_calls_afterwards(self) -> Iterator[None]:
        """After the block, stop waiting for any call in flight. Its threads would keep the process alive."""
        try:
            yield
        finally:
            if self._client is not None and self._in_flight:
                with self._connection.abandon_requests():
                    wait([call.reply for call in self._in_flight])
                self._in_flight = []

    def _sync_weights_when_idle(self, sync_weights: Callable[[], None]) -> None:
        """Send the weights once the calls in flight have ended, so that no completion comes from two policies."""
        with self._ranks.propagate_errors():
            if self._client is not None:
                for call in self._in_flight:
                    call.reply.result()
                self._in_flight = []
                # An error in the transfer could leave the other ranks waiting to gather sharded weights.
                self._client.session.get(f"{self._client.base_url}/health")
        with self._ranks.propagate_errors():
            sync_weights()

    def _generate_on_all_ranks(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call TRL's `generate`, and only then raise its client's error. The other ranks wait for a reply in there."""
        with patch_attributes(self, _holds_errors=True):
            result = generate(*args, **kwargs)
        error, self._error = self._error, None
        with self._ranks.propagate_errors():
            if error is not None:
                raise error
        return result

    def _answer_call(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Replace the client's `generate`."""
        call = inspect.signature(self._send_request).bind(*args, **kwargs)
        call.apply_defaults()
        prompts = call.arguments["prompts"]
        send = partial(self._send_together, call.arguments, self._split_into_requests(call.arguments))
        try:
            if self._calls_to_send is not None:
                self._calls_to_send.append(CallAhead(prompts, run_on_thread(send)))
                self._in_flight.append(self._calls_to_send[-1])
            elif self._calls_to_take and self._calls_to_take[0].prompts == prompts:
                return self._calls_to_take.pop(0).reply.result()
            else:
                return send()
        except Exception as error:
            if not self._holds_errors:
                raise
            self._error = error
        count = len(prompts) * call.arguments["n"]
        return {"prompt_ids": prompts, "completion_ids": [[0]] * count, "logprobs": [[[0.0]]] * count}

    def _send_together(
        self, arguments: dict[str, Any], requests: list[tuple[list[int], SamplingOptions]]
    ) -> dict[str, Any]:
        """Send a call's requests all at once, so that the server batches them."""
        if not requests:
            return dict(self._send_request(**arguments))
        all_arguments = [_request_arguments(arguments, *request, self.offers_candidates) for request in requests]
        with ThreadPoolExecutor(min(len(requests), MAX_CONNECTIONS)) as pool:
            replies = list(pool.map(lambda own: self._send_request(**own), all_arguments))
        return _merge_replies(replies, [indices for indices, _ in requests])

    def _split_into_requests(self, arguments: dict[str, Any]) -> list[tuple[list[int], SamplingOptions]]:
        """Group the prompts that have the same options. Return each request's prompt indices, and its options.

        `max_tokens` is lowered to the room that the server's maximum length leaves. vLLM 0.32 would cut the completion
        there itself, but some earlier versions reject the whole request.
        """
        call_limit = (arguments["generation_kwargs"] or {}).get("max_tokens", arguments["max_tokens"])
        indices_by_options: dict[SamplingOptions, list[int]] = defaultdict(list)
        for index, prompt in enumerate(arguments["prompts"]):
            room = None
            if self.max_length and not isinstance(prompt, str):  # a rollout_func may send text
                room = max(self.max_length - len(prompt), 1)
            max_tokens, temperature = self._options[index] if self._options else SamplingOptions(None)
            indices_by_options[SamplingOptions(_min_limit(call_limit, max_tokens, room), temperature)].append(index)
        return [
            (indices[start : start + _MAX_PROMPTS_PER_REQUEST], options)
            for options, indices in indices_by_options.items()
            for start in range(0, len(indices), _MAX_PROMPTS_PER_REQUEST)
        ]


def _query_server(client: Any) -> tuple[int | None, dict[str, Any]]:
    """Return the server's maximum length and its model's settings, as far as the server reports them."""
    max_length = client.session.get(f"{client.base_url}/v1/models").json()["data"][0].get("max_model_len")
    info = client.session.get(f"{client.base_url}/server_info", params={"config_format": "json"})
    return max_length, info.json().get("vllm_config", {}).get("model_config", {}) if info.ok else {}


def _check_adapter_can_be_sent_alone(model: Any) -> None:
    """Raise if the adapter's LoRA matrices, on the server's untouched base model, would not be the policy.

    TRL sends only those matrices to a server that was started with `--enable-lora`.
    """
    config = model.peft_config[model.active_adapters[0]]
    if config.init_lora_weights not in INITS_THAT_KEEP_BASE_WEIGHTS:
        cause = f"init_lora_weights={config.init_lora_weights!r} changes the base weights too"
    elif config.trainable_token_indices:
        cause = "trainable_token_indices trains some embeddings too"
    else:
        return
    raise UsageError(
        f"The vLLM server would be sent only the LoRA matrices, but {cause}, so it would sample from another model "
        "than the policy. Start the server without --enable-lora, and TRL sends it the merged weights."
    )


def _request_arguments(
    arguments: dict[str, Any], indices: list[int], options: SamplingOptions, offers_candidates: bool
) -> dict[str, Any]:
    """Return the client's arguments for a request that holds only the prompts at these indices."""
    generation_kwargs = dict(arguments["generation_kwargs"] or {})  # these override the client's other arguments
    generation_kwargs.pop("max_tokens", None)
    if options.temperature == 0 and offers_candidates:
        generation_kwargs |= _GREEDY_BY_TOP_K
    elif options.temperature is not None:
        generation_kwargs["temperature"] = options.temperature
    if generation_kwargs.get("min_tokens"):  # vLLM rejects a min_tokens above max_tokens
        generation_kwargs["min_tokens"] = _min_limit(generation_kwargs["min_tokens"], options.max_tokens)
    request = arguments | {"max_tokens": options.max_tokens, "generation_kwargs": generation_kwargs}
    for name in ("prompts", "features"):
        if arguments[name] is not None:
            request[name] = [arguments[name][index] for index in indices]
    return request


def _merge_replies(replies: list[dict[str, Any]], request_indices: list[list[int]]) -> dict[str, Any]:
    """Join the replies in the prompts' original order. A field is None, or has equally many entries for each prompt."""
    merged: dict[str, Any] = dict.fromkeys(replies[0])
    for field in merged:
        if replies[0][field] is None:
            continue
        by_index = {}
        for reply, indices in zip(replies, request_indices, strict=True):
            per_prompt = len(reply[field]) // len(indices)
            for i, index in enumerate(indices):
                by_index[index] = reply[field][i * per_prompt : (i + 1) * per_prompt]
        merged[field] = [entry for index in sorted(by_index) for entry in by_index[index]]
    return merged


def _min_limit(*limits: int | None) -> int | None:
    """Return the tightest of some limits, where None means no limit."""
    return min((limit for limit in limits if limit is not None), default=None)
