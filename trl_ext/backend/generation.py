"""Generation through TRL, whether transformers, vLLM or a `rollout_func` does the sampling.

`TrlGeneration` is what the layers above call. It describes each call in a `GenerationContext`, and then runs TRL's
unmodified methods, which call one another like this:

    _generate_and_score_completions      resets the environments
        _generate                        tokenises the prompts, and decodes the completions
            _generate_single_turn        samples the first turn
            _tool_call_loop              calls the tools
                _generate_single_turn    samples each later turn
        _calculate_rewards               calls the reward functions

`trl_ext.GRPOTrainer` overrides each of these once. Each override reads its instructions from the context, and leaves
TRL's results there.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from trl_ext.api.episodes import AgentSetup, EpisodeStart
from trl_ext.api.types import Prompt
from trl_ext.backend import fallback, vllm_logps
from trl_ext.backend.loop import TrlLog
from trl_ext.backend.multi_turn import (
    TurnRecorder,
    TurnReplayer,
    TurnSampler,
    any_rank_has_turn,
    build_guided_prompt,
    check_no_empty_completion,
)
from trl_ext.backend.records import Completions, GenerationOutput, Images, Sampler, SamplingOptions
from trl_ext.backend.tokenization import DecodeCache, find_context_limit
from trl_ext.backend.trl_api import GenerateResult, TurnResult
from trl_ext.backend.vllm import CallAhead, ColocatedVllm, VllmServer
from trl_ext.backend.whole_weights import free_gathered_weights
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import find_images
from trl_ext.utils.patching import patch_attributes

_SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
"""The settings of `generate` that greedy decoding does not take."""


class GenerationContext:
    """What the trainer's overrides are to do during one call of TRL's generation, and what they have recorded.

    With the default arguments the context changes nothing, and only records.

    Args:
        rows: The dataset rows, one for each completion. There are none in TRL's own loop.
        starts: How the episode of each of those rows begins.
        sampler: Samples in place of the model's `generate`.
        given: Completions that TRL takes for its first turn, so that nothing is sampled.
    """

    def __init__(
        self,
        trainer: Any,
        rows: Sequence[dict[str, Any]] = (),
        starts: Sequence[EpisodeStart] = (),
        sampler: TurnSampler | None = None,
        given: Completions | None = None,
    ) -> None:
        self._trainer, self._rows, self._starts = trainer, rows, starts
        self.sampler = sampler
        self.given_turn = None if given is None else TurnResult(given.ids, given.logps, given.candidates)
        self._replayer = TurnReplayer(starts) if any(start.turns for start in starts) else None
        self.turn_recorder = TurnRecorder(trainer)
        self.decode_cache = DecodeCache(trainer._tokenizer)
        self.in_tool_loop = False
        self.syncs_turns = False
        """Whether all ranks must meet before each turn."""
        self.wrapped_overrides: set[str] = set()
        """The methods for which `wrap_user_overrides` applies this context."""
        self._reset_guards = ExitStack()

        self.observed_prompts: list[Prompt] = []
        """The dataset's prompts, with whatever the environments' `reset` added to them."""
        self.prompts: list[Prompt] = []
        """The prompts that were sampled from: the observed ones, except where a start has a prompt of its own."""
        self.generated: GenerateResult | None = None
        self._shortened: GenerateResult | None = None
        self.scores: Tensor | None = None
        """What `_calculate_rewards` returned: a column for each reward function, and the rows of all ranks."""
        self.trl_batch: dict[str, Tensor] | None = None
        """A copy of the tensors of TRL's batch, kept only if a user's override could go on to change them."""

    @property
    def _user_sees_batch(self) -> bool:
        return fallback.GENERATION_METHOD in self._trainer._overridden

    # For `_generate_and_score_completions`

    @contextmanager
    def guard_resets(self) -> Iterator[None]:
        """Guard the environments' `reset` until generation starts, and raise any rank's error from it on all ranks."""
        with self._reset_guards:
            if self._trainer.environment_factories:
                self._reset_guards.enter_context(Ranks(self._trainer.accelerator).propagate_errors())
                self._reset_guards.enter_context(self._trainer._tool_guard.guard_resets())
            yield

    def record_batch(self, batch: Mapping[str, Any]) -> None:
        """Copy TRL's batch if a user's override may change it, since the pipeline would ignore that change."""
        if self._rows and self._user_sees_batch:
            self.trl_batch = {key: value.clone() for key, value in batch.items() if isinstance(value, Tensor)}

    # For `_generate` and `_calculate_rewards`

    def start_generation(self, prompts: list[Prompt]) -> list[Prompt]:
        """Note that the environments have been reset, and return the prompts to sample from."""
        if self._rows:
            self.turn_recorder.read_environments()  # it may fail on one rank, so it is guarded too
        self._reset_guards.close()
        if not self._rows:
            return prompts
        self.observed_prompts = list(prompts)
        self.prompts = list(map(build_guided_prompt, self._starts, self._rows, prompts))
        return self.prompts

    def cache_decoded_texts(self) -> AbstractContextManager[None]:
        """Keep the texts that TRL decodes in the block, unless it runs a user's code, which may copy the tokenizer."""
        runs_user_code = self._trainer.tools or self._trainer.rollout_func
        return self.decode_cache.record() if self._rows and not runs_user_code else nullcontext()

    def finish_generation(self, result: GenerateResult) -> GenerateResult:
        """Record the result of `_generate`, and return what TRL is to go on with.

        TRL pads the completions into tensors for its loss. The pipeline builds its own tensors, so TRL gets only each
        completion's last token, which still shows whether it was truncated. With plugins TRL also gets no texts for its
        completions table, which is rewritten later. A user's override that sees TRL's batch gets everything.
        """
        self.generated = result
        if not self._rows or self._user_sees_batch:
            return result
        self._shortened = result._replace(
            completion_ids=_last_entries(result.completion_ids),
            tool_mask=_last_entries(result.tool_mask),
            logprobs=_last_entries(result.logprobs),
            sampling_mask=None,
            completions=[""] * len(result.completions) if self._trainer.plugins else result.completions,
        )
        return self._shortened

    def restore_completions(self, completions: list[Any], completion_ids: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the full completions and their ids, for the reward functions, if `finish_generation` cut them."""
        if self.generated is None or self._shortened is None:
            return completions, completion_ids
        return self.generated.completions, self.generated.completion_ids

    # For `_generate_single_turn`

    @contextmanager
    def start_turn(self, prompt_ids: list[list[int]], images: Any) -> Iterator[list[list[int]]]:
        """Prepare for sampling one turn in the block, and yield those of the prompts that have to be sampled."""
        if self._rows and self.in_tool_loop:
            self.turn_recorder.read_environments()  # before the ranks meet, which is where they learn of an error
        if self.syncs_turns:
            any_rank_has_turn(Ranks(self._trainer.accelerator), has_turn=True)
        with ExitStack() as stack:
            if self._replayer is not None:
                prompt_ids = self._replayer.select_prompts(prompt_ids, has_images=bool(images))
                # If every turn is replayed, sample only one token. Not with vLLM, where the ranks may share the limit.
                if self._replayer.replays_every_row and not self._trainer.use_vllm:
                    stack.enter_context(limit_new_tokens(self._trainer, 1))
            if self.sampler is not None:
                stack.enter_context(self.sampler.sample_turn(prompt_ids, has_images=any(images or ())))
            yield prompt_ids

    def finish_turn(self, sampled: TurnResult) -> TurnResult:
        """Return the turn of every prompt that `start_turn` was given: the sampled turns and any replayed ones."""
        return sampled if self._replayer is None else self._replayer.merge(sampled)

    # For a user's overrides

    @contextmanager
    def wrap_user_overrides(self) -> Iterator[None]:
        """Apply this context around any of the methods that a subclass overrides, or that was set on the instance.

        Such an override runs outside ours. It may change the inherited method's result, or never call that method. So
        the context has to be applied around the user's override, and ours then leaves it alone.
        """
        trainer = self._trainer
        wrappers: dict[str, Callable[..., Any]] = {
            "_generate": self._wrap_generate,
            "_generate_single_turn": self._wrap_single_turn,
            "_tool_call_loop": self._wrap_tool_loop,
            "_calculate_rewards": self._wrap_rewards,
        }
        self.wrapped_overrides = set(filter(trainer._is_replaced_by_user, wrappers))
        wrapped = {name: partial(wrappers[name], getattr(trainer, name)) for name in self.wrapped_overrides}
        with patch_attributes(trainer, **wrapped):
            yield

    def _wrap_generate(self, override: Callable[..., Any], prompts: list[Prompt]) -> GenerateResult:
        return self.finish_generation(GenerateResult(*override(self.start_generation(prompts))))

    def _wrap_single_turn(
        self, override: Callable[..., Any], prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any
    ) -> TurnResult:
        if self.given_turn is not None:
            return self.given_turn
        with self.start_turn(prompt_ids, images) as to_sample:
            sampled = TurnResult(*override(to_sample, images, *args, **kwargs))
        return self.finish_turn(sampled)

    def _wrap_tool_loop(self, override: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with patch_attributes(self, in_tool_loop=True):
            return override(*args, **kwargs)

    def _wrap_rewards(
        self, override: Callable[..., Any], inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Any:
        self.scores = override(inputs, prompts, *self.restore_completions(completions, completion_ids_list))
        return self.scores


class TrlGeneration:
    """Tokenises prompts and samples completions, exactly as the trainer is configured to."""

    def __init__(self, trainer: Any, ranks: Ranks, log: TrlLog) -> None:
        self._trainer, self._ranks, self._log = trainer, ranks, log
        self._context: GenerationContext | None = None
        self._vllm: ColocatedVllm | VllmServer | None = None
        if trainer.use_vllm and trainer.args.vllm_mode == "server":
            patience = trainer.args.vllm_server_timeout if trainer.generate_ahead else None
            self._vllm = VllmServer(trainer.vllm_generation, ranks, patience)
        elif trainer.use_vllm:
            self._vllm = ColocatedVllm(trainer.vllm_generation, ranks)
        self._why_no_logps = self._vllm and self._set_up_vllm_logps(self._vllm)
        if trainer.use_vllm:
            generation = trainer.vllm_generation
            generation.sync_weights = partial(self._sync_weights_from_shards, generation.sync_weights)

    def _sync_weights_from_shards(self, sync_weights: Callable[[], None]) -> None:
        """TRL expects every weight to be a shard, but FSDP 2 keeps some whole after a no-grad pass."""
        free_gathered_weights(self._trainer)
        sync_weights()

    def _set_up_vllm_logps(self, vllm: ColocatedVllm | VllmServer) -> str | None:
        """Ask vLLM for candidate sets if they are needed, and return why its log-probs are unusable, or None."""
        trainer, args = self._trainer, self._trainer.args
        if vllm.offers_candidates and not vllm_logps.can_return_candidates(args) and trainer.rollout_func is None:
            raise UsageError(
                "A vLLM that returns candidate sets refuses every request without top_k. Set top_k, such as to 512, or "
                "start the server without `--return-sampling-mask`."
            )
        trainer.vllm_generation.return_sampling_mask = has_candidates = bool(
            (args.vllm_importance_sampling_correction or trainer.generate_ahead)
            and vllm_logps.can_return_candidates(args)
            and vllm.offers_candidates
            and vllm.logprobs_mode == "processed_logprobs"
        )
        problem = vllm_logps.why_logps_are_unusable(args, vllm.logprobs_mode, has_candidates)
        if problem and trainer.generate_ahead:
            raise UsageError(f"generate_ahead corrects for its lag with vLLM's log-probs. {problem}")
        if problem and args.vllm_importance_sampling_correction:
            args.vllm_importance_sampling_correction = trainer.vllm_importance_sampling_correction = False
            self._log.warn(f"{problem} Until then, vllm_importance_sampling_correction is off.")
        return problem

    # The trainer's configuration

    @property
    def tokenizer(self) -> Any:
        return self._trainer._tokenizer

    @property
    def processor(self) -> Any:
        """What applies the chat template: the tokenizer, or a multimodal model's processor."""
        return self._trainer.processing_class

    @property
    def template_kwargs(self) -> Mapping[str, Any]:
        """The keyword arguments that the trainer passes to `apply_chat_template`."""
        return {"chat_template": self._trainer.chat_template, **(self._trainer.chat_template_kwargs or {})}

    @property
    def config(self) -> Any:
        """The `GenerationConfig` that the model samples with. A run with vLLM has none."""
        return self._trainer.generation_config

    @property
    def stop_ids(self) -> Sequence[int]:
        """The tokens that end a completion."""
        return list(self._trainer.eos_token_ids)

    @property
    def agent(self) -> AgentSetup:
        """Whether the trainer has tools, environments or a `rollout_func`."""
        trainer = self._trainer
        return AgentSetup(bool(trainer.tools), bool(trainer.environment_factories), bool(trainer.rollout_func))

    @property
    def vllm_max_length(self) -> int | None:
        """The most tokens that vLLM allows a prompt and its completion together. None without vLLM, or if unknown."""
        return self._vllm.max_length if self._vllm else None

    def find_completion_limit(self, prompt_length: int) -> int:
        """Return the most tokens that the model samples after a prompt of this length, without vLLM."""
        trainer = self._trainer
        limit, most = find_context_limit(trainer.model.config, trainer.args), trainer.generation_config.max_new_tokens
        return int(min(most, limit.tokens - prompt_length) if limit and limit.is_hard else most)

    @property
    def reports_policy_logps(self) -> bool:
        """Whether the sampler's log-probs equal the policy's at the run's temperature, apart from rounding.

        vLLM reports the log-probs of the distribution that it samples from, which any filter or penalty changes.
        """
        args = self._trainer.args
        is_changed = vllm_logps.is_truncated(args) or args.repetition_penalty != 1 or args.generation_kwargs
        return self._vllm is not None and not (self._trainer.rollout_func or is_changed)

    # For the layers above

    def tokenize(self, prompt: Prompt, with_tools: bool = True) -> list[int]:
        """Return the prompt's token ids, with the chat template applied. A rank may call this on its own."""
        trainer = self._trainer
        with patch_attributes(trainer, environment_factories=None, tools=trainer.tools if with_tools else []):
            prompt_ids, _ = trainer._tokenize_prompts([prompt])
        return list(prompt_ids[0])

    def generate_and_score(
        self,
        rows: list[dict[str, Any]],
        sampler: Sampler | None,
        given: Completions | None,
        starts: Sequence[EpisodeStart] = (),
    ) -> GenerationOutput:
        """Have TRL sample one completion for each dataset row, and score it. Every rank must call this.

        Args:
            rows: This rank's dataset rows. TRL adds a `rollout_func`'s extra fields to them.
            sampler: Samples in place of the model's `generate`.
            given: Completions to score in place of sampled ones.
            starts: How each row's episode begins. By default it begins with the row's prompt.
        """
        trainer, dataset_columns = self._trainer, set(rows[0])
        fallback.check_ranks_sample_separately(trainer)
        starts = starts or [EpisodeStart()] * len(rows)
        turn_sampler = TurnSampler(trainer, self._log, sampler) if sampler is not None and given is None else None
        context = GenerationContext(trainer, rows, starts, turn_sampler, given)
        self._log.clear_completions_table(len(rows) * self._ranks.count)
        metrics: dict[str, list[float]] = defaultdict(list)
        with (
            self._use_context(context),
            patch_attributes(trainer, _metrics={"train": metrics, "eval": metrics}),
            patch_attributes(trainer, log_multimodal=False),  # see `_log_images`
            # The old and reference log-probs are computed later, once it is known which rollouts are trained on.
            patch_attributes(trainer, beta=0.0, _get_per_token_logps_and_entropies=lambda *_, **__: (None, None, None)),
        ):
            batch = trainer._generate_and_score_completions(rows)
            if fallback.GENERATION_METHOD in trainer._overridden:
                with self._ranks.propagate_errors():
                    fallback.check_batch_unchanged(context.trl_batch, batch)

        self._log_images(batch.get("images") or [None] * len(rows))
        generated, scores = context.generated, context.scores
        assert generated is not None
        assert scores is not None
        with self._ranks.propagate_errors():
            episodes = context.turn_recorder.build_episodes(generated)
        if episodes and trainer.environments and not trainer.rollout_func and any(start.prompt for start in starts):
            unguided_ids, _ = trainer._tokenize_prompts(context.observed_prompts)
            pairs = zip(episodes, unguided_ids, strict=True)
            episodes = [dataclasses.replace(episode, unguided_prompt_ids=tuple(ids)) for episode, ids in pairs]
        prompt_images = [find_images(prompt) for prompt in context.prompts]
        return GenerationOutput(
            prompt_ids=generated.prompt_ids,
            completions=Completions(generated.completion_ids, generated.logprobs, generated.sampling_mask),
            texts=context.decode_cache.decode(generated.completion_ids),
            episodes=episodes,
            turn_field_error=context.turn_recorder.field_error,
            prompt_images=prompt_images,
            tool_images=self._find_tool_images(generated, prompt_images),
            scores=scores.tolist(),
            log_columns=self._log.extra_columns(),
            metrics=metrics,
            rollout_fields=set(rows[0]) - dataset_columns,
        )

    def _log_images(self, images: list[Any]) -> None:
        """Add each row's images to TRL's table of completions, unless that is rewritten for plugins.

        TRL would gather them only on the ranks that have an image, which would then be out of step with the others.
        """
        trainer = self._trainer
        if trainer.log_multimodal and not trainer.plugins and any(all_images := self._ranks.gather(images)):
            trainer._logs["images"].extend(all_images)

    def _find_tool_images(self, generated: GenerateResult, prompt_images: Images) -> Images:
        """Return the images that tools returned in each row. TRL lists them after those of the prompt it tokenised."""
        if generated.images is None or not self._trainer.tools:
            return [[] for _ in prompt_images]
        skipped = [0 if self._trainer.rollout_func else len(images) for images in prompt_images]
        return [(images or [])[count:] for images, count in zip(generated.images, skipped, strict=True)]

    def roll_out_episodes(
        self, rows: list[dict[str, Any]], starts: Sequence[EpisodeStart], sampler: Sampler | None
    ) -> GenerationOutput:
        """Like `generate_and_score`, for episodes that a plugin asks for. They form no groups, and are not logged."""
        trainer = self._trainer
        with (
            patch_attributes(trainer, num_generations=1, num_generations_eval=1, _logs=dict(trainer._logs)),
            patch_attributes(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
        ):
            return self.generate_and_score(rows, sampler, None, starts)

    def generate(
        self, contexts: list[list[int]], images: Images, options: Sequence[SamplingOptions], sampler: Sampler | None
    ) -> Completions:
        """Sample one turn after each context, without tools or rewards. Every rank must call this.

        Args:
            contexts: This rank's token ids to continue. Every rank must have the same number of contexts.
            images: The images of each context.
            options: The options for the contexts of all ranks, in rank order.
            sampler: Samples in place of the model's `generate`.

        Returns:
            The completions. A completion may run past its own `max_tokens`, up to the largest in `options`.
        """
        trainer = self._trainer
        fallback.check_ranks_sample_separately(trainer)
        limits = [option.max_tokens for option in options if option.max_tokens is not None]
        largest_limit = max(limits) if len(limits) == len(options) else None
        trl_images = [list(row_images) or None for row_images in images] if any(images) else None
        with (
            self.keep_vllm_awake(),  # only TRL's `_generate` would put it back to sleep, and that is not called here
            self._use_sampling_options(options, sampler),
            limit_new_tokens(trainer, largest_limit),
        ):
            # With num_generations above 1, TRL would send a vLLM server only every nth prompt.
            turn = TurnResult(*trainer._generate_single_turn(contexts, trl_images, 1))
        return Completions(*turn)

    def _use_sampling_options(
        self, options: Sequence[SamplingOptions], sampler: Sampler | None
    ) -> AbstractContextManager[Any]:
        """Sample each context at its own temperature in the block, and under vLLM with its own `max_tokens` too."""
        trainer = self._trainer
        if self._vllm:
            for option in options:
                fallback.check_vllm_temperature(option.temperature, "A plugin's request")
            return self._vllm.use_sampling_options(options)
        temperatures: list[float | None] = []
        if any(option.temperature is not None for option in options):
            _check_per_row_temperatures_supported(trainer)
            temperatures = [option.temperature for option in self._ranks.shard(options)]
        with ExitStack() as stack:
            if temperatures:  # even with a sampler, which leaves images to `generate`
                stack.enter_context(_use_per_row_temperatures(trainer, temperatures))
            if sampler is not None:
                turn_sampler = TurnSampler(trainer, self._log, sampler, temperatures)
                stack.enter_context(self._use_context(GenerationContext(trainer, sampler=turn_sampler)))
            return stack.pop_all()

    def send_ahead(self) -> AbstractContextManager[list[CallAhead]]:
        """Send the block's calls to the vLLM server without waiting, and yield a list of them, for `take_replies`."""
        assert isinstance(self._vllm, VllmServer)
        return self._vllm.send_ahead()

    def take_replies(self, calls: Sequence[CallAhead] | None) -> AbstractContextManager[None]:
        """Have the block's calls take the replies to these, which had the same prompts."""
        return self._vllm.take_replies(calls) if calls and isinstance(self._vllm, VllmServer) else nullcontext()

    def abandon_calls_afterwards(self) -> AbstractContextManager[None]:
        """After the block, stop waiting for any calls that were sent ahead."""
        return self._vllm.abandon_calls_afterwards() if isinstance(self._vllm, VllmServer) else nullcontext()

    def sample_first_turn(self, prompts: list[Prompt]) -> None:
        """Make the first call to the sampler that `generate_and_score` would make for this rank's prompts."""
        prompt_ids, images = self._trainer._tokenize_prompts(prompts)
        self._trainer._generate_single_turn(prompt_ids, images, self._trainer.num_generations)

    def keep_vllm_awake(self) -> AbstractContextManager[None]:
        """Keep a colocated vLLM from sleeping between the calls in the block. The weights must not change in it."""
        return self._vllm.keep_awake() if self._vllm else nullcontext()

    def use_temperature(self, temperature: float | None) -> AbstractContextManager[None]:
        """Have transformers sample at this temperature in the block: greedily at 0, and at the run's for None."""
        trainer = self._trainer
        if temperature is None or trainer.use_vllm:
            return nullcontext()
        if temperature:
            settings = trainer.generation_kwargs | {"temperature": temperature}
        else:
            settings = {key: value for key, value in trainer.generation_kwargs.items() if key not in _SAMPLING_SETTINGS}
            settings["do_sample"] = False
        config = type(trainer.generation_config)(**settings)
        return patch_attributes(trainer, generation_kwargs=settings, generation_config=config)

    # For the trainer's overrides

    def context_for(self, method: str) -> GenerationContext:
        """Return the context that our override of this method must apply.

        The context does nothing if none is open, or if our wrapper around a user's override already applies it.
        """
        if self._context is None or method in self._context.wrapped_overrides:
            return GenerationContext(self._trainer)
        return self._context

    def open_context(self) -> AbstractContextManager[GenerationContext]:
        """Yield the open context. In TRL's own loop there is none yet, so one is opened for the block."""
        if self._context is None:
            return self._use_context(GenerationContext(self._trainer))
        return nullcontext(self._context)

    @contextmanager
    def _use_context(self, context: GenerationContext) -> Iterator[GenerationContext]:
        try:
            with patch_attributes(self, _context=context), context.wrap_user_overrides():
                yield context
        finally:
            if context.sampler is not None:
                context.sampler.release()

    def drop_unusable_logps(self, result: GenerateResult) -> GenerateResult:
        """Remove vLLM's log-probs if they cannot be compared with the policy's. The policy's own are then used."""
        return result._replace(logprobs=None, sampling_mask=None) if self._why_no_logps else result

    @contextmanager
    def guard_turn(self, prompt_ids: list[list[int]]) -> Iterator[None]:
        """Wrap TRL's `_generate_single_turn` on these prompts, to keep it within the model's positions and dtypes."""
        trainer = self._trainer
        with self._limit_to_position_table(prompt_ids):
            if trainer.args.use_transformers_continuous_batching and not trainer.use_vllm:
                with self._propagate_turn_errors(), _guard_continuous_batching(trainer):
                    yield
            else:
                yield

    def check_turn(self, turn: TurnResult) -> None:
        """Raise if vLLM returned a completion without tokens."""
        if self._trainer.use_vllm and not self._trainer.tools:
            with self._ranks.propagate_errors():
                fix = "The prompt may fill its context: raise the maximum length."
                check_no_empty_completion(turn.completion_ids, "vLLM", fix)

    def _propagate_turn_errors(self) -> AbstractContextManager[None]:
        """With tools the ranks differ in their numbers of turns, so `guard_tool_loop` propagates the errors instead."""
        return nullcontext() if self._trainer.tools else self._ranks.propagate_errors()

    def _limit_to_position_table(self, prompt_ids: list[list[int]]) -> AbstractContextManager[None]:
        """Stop sampling when the longest prompt reaches the model's last position, if the model would fail past it."""
        trainer = self._trainer
        limit = find_context_limit(trainer.accelerator.unwrap_model(trainer.model).config, trainer.args)
        if limit is None or not limit.is_hard or trainer.use_vllm:
            return nullcontext()
        longest = max(map(len, prompt_ids))
        with self._propagate_turn_errors():
            if longest >= limit.tokens:  # the preflight sees neither a stream's later prompts nor a plugin's
                raise UsageError(
                    f"At step {trainer.state.global_step} a prompt has {longest:,} tokens, which fills "
                    f"{limit.description}. Shorten or remove such rows, or {limit.fix}."
                )
        room, max_new_tokens = limit.tokens - longest, trainer.generation_config.max_new_tokens
        return limit_new_tokens(trainer, room) if max_new_tokens and room < max_new_tokens else nullcontext()

    @contextmanager
    def guard_tool_loop(self, prompt_ids: list[list[int]], images: Any) -> Iterator[None]:
        """Wrap TRL's `_tool_call_loop`, whose first turn had these prompts and images. Every rank must call this.

        Each rank has as many turns as its longest episode. But the group sampler and sharded weights need all ranks in
        every turn, so a rank whose episodes have ended samples dummy turns. Under vLLM, TRL takes care of this itself.
        """
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        with self.open_context() as context, self._ranks.propagate_errors(), self._limit_to_server_length():
            sampler = context.sampler
            syncs_turns = sampler is not None or (is_sharded and not trainer.use_vllm)
            with nullcontext() if sampler is None else sampler.later_turns(prompt_ids):
                with patch_attributes(context, in_tool_loop=True, syncs_turns=syncs_turns):
                    yield
                while syncs_turns and any_rank_has_turn(self._ranks, has_turn=False):
                    has_whole_weights = sampler is not None and sampler.join_turn()
                    if is_sharded and not has_whole_weights:
                        self._sample_dummy_turn(prompt_ids, images)

    def _sample_dummy_turn(self, prompt_ids: list[list[int]], images: Any) -> None:
        """Sample one token, only to take part in gathering the sharded weights, the vision layers' included."""
        trainer = self._trainer
        # Calling the class's method, with no context open, keeps this turn from being recorded or replayed.
        with patch_attributes(self, _context=None), limit_new_tokens(trainer, 1):
            type(trainer)._generate_single_turn(trainer, prompt_ids if images else prompt_ids[:1], images, 1)

    def _limit_to_server_length(self) -> AbstractContextManager[None]:
        """Have TRL drop a tool result that would pass a vLLM server's maximum length, and not only the model's."""
        config = self._trainer.model.config.get_text_config()
        if not isinstance(self._vllm, VllmServer) or self._vllm.max_length is None:
            return nullcontext()
        max_length = min(config.max_position_embeddings, self._vllm.max_length)
        return patch_attributes(config, max_position_embeddings=max_length)


def limit_new_tokens(trainer: Any, max_tokens: int | None) -> AbstractContextManager[None]:
    """Sample at most this many tokens in the block, in place of `max_completion_length`. None changes nothing."""
    if max_tokens is None:
        return nullcontext()
    if trainer.use_vllm:
        return patch_attributes(trainer.vllm_generation, max_completion_length=max_tokens)
    return patch_attributes(trainer.generation_config, max_new_tokens=max_tokens)


def _last_entries(rows: list[Any] | None) -> Any:
    return None if rows is None else [row[-1:] for row in rows]


def _check_per_row_temperatures_supported(trainer: Any) -> None:
    """Without vLLM, only plain sampling lets the rows of one call differ in their temperatures."""
    config = trainer.generation_config
    if trainer.args.use_transformers_continuous_batching:
        raise UsageError(
            "A plugin samples at a temperature of its own, which continuous batching does not support. Unset "
            "use_transformers_continuous_batching."
        )
    if not config.do_sample or (config.num_beams or 1) > 1:
        raise UsageError(
            "A plugin samples at a temperature of its own, which needs plain sampling. Take do_sample and num_beams "
            "out of generation_kwargs."
        )


def _use_per_row_temperatures(trainer: Any, temperatures: Sequence[float | None]) -> AbstractContextManager[None]:
    """Have the model's `generate` sample each row at its own temperature in the block. None keeps the run's."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    run_temperature = trainer.generation_config.temperature or 1.0
    row_temperatures = [run_temperature if temperature is None else temperature for temperature in temperatures]

    def rescale(_: Tensor, scores: Tensor) -> Tensor:
        # `generate` calls this after its penalties. It then divides by the run's temperature, and applies its filters.
        temperature = scores.new_tensor(row_temperatures)[:, None]
        is_likeliest = torch.arange(scores.shape[1], device=scores.device) == scores.argmax(dim=1, keepdim=True)
        greedy = scores.masked_fill(~is_likeliest, -torch.inf)
        return torch.where(temperature == 0, greedy, scores / temperature) * run_temperature

    processors = transformers.LogitsProcessorList([rescale])
    return patch_attributes(model, generate=partial(model.generate, logits_processor=processors))


@contextmanager
def _guard_continuous_batching(trainer: Any) -> Iterator[None]:
    """Keep the model's dtypes and mode during continuous batching, and raise if a request fails.

    Under mixed precision TRL would cast the whole model to half precision, and never cast it back. It also leaves the
    model in training mode, even during an evaluation.
    """
    model = trainer.accelerator.unwrap_model(trainer.model)
    generate_batch, was_training = model.generate_batch, model.training

    def generate_or_raise(prompts: list[list[int]], **settings: Any) -> Any:
        outputs = generate_batch(prompts, **settings)
        errors = [output.error for output in outputs.values() if output.error is not None]
        if errors or len(outputs) < len(prompts):
            cause = errors[0] if errors else "Its thread ended early; see the log above"
            raise UsageError(
                f"A request failed in transformers' continuous batching: {cause}. Change "
                "transformers_continuous_batching_config, or unset use_transformers_continuous_batching."
            )
        return outputs

    # accelerate's wrapper for mixed precision would try to convert the paged cache to float32.
    forward = vars(model).get("_original_forward", model.forward)
    with (
        patch_attributes(trainer.args, bf16=False, fp16=False),
        patch_attributes(model, generate_batch=generate_or_raise, forward=forward),
    ):
        yield
    model.train(was_training)
