"""Checks each teacher against the policy, before any weights are loaded.

A teacher is a frozen model that a plugin names: a folder, a hub id, or the URL of a server. It must map each token id
to the same token as the policy does, and should end its turns with the same token.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils import cached_file

from trl_ext import tasks
from trl_ext.api.plugin import Frozen
from trl_ext.backend.tokenization import CompletionEncoder
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.remote import ServedModel, ServerError
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.images import has_images
from trl_ext.utils.imports import find_adapter_base

_SAMPLE_CHAT = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "the reply"}]
_IDS_AT_ONCE = 4096
"""How many token ids a server is asked to decode in one request."""

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_WEIGHT_FILES = ("*.safetensors", "*.bin")
_VOCABULARY_FIX = "Choose a teacher with the policy's tokenizer, such as a larger model of its family."


class TeacherInfo(NamedTuple):
    """What the check found out about a teacher, for `trl-ext check` to show."""

    config: Any = None
    """The config of the model, or of an adapter's base model. None for a server."""
    context: int | None = None
    """A server's maximum length. None for a model that is loaded here."""


def check_teachers(pipeline: Pipeline, processor: Any) -> dict[str, TeacherInfo]:
    """Check every teacher, and return what was found out about each, by its source.

    Args:
        pipeline: The run's plugins, which also give any warnings.
        processor: The policy's tokenizer or processor. If it is None, only the settings are checked, and no file is
            read and no server is called.

    Raises:
        UsageError: If a teacher cannot be found, or its vocabulary differs from the policy's.
    """
    found: dict[str, TeacherInfo] = {}
    for plugin, model in _iter_teachers(pipeline):
        assert model.source is not None
        warn = pipeline.registry.runs[plugin].warn
        try:
            server = _make_server_client(model.source, pipeline, warn) if model.is_served else None
            if processor is not None and model.source not in found:
                checker = _TeacherChecker(PolicyVocabulary(processor), pipeline, warn)
                found[model.source] = checker.check_served(server) if server else checker.check_stored(model.source)
        except UsageError as error:
            raise UsageError(f"Plugin {plugin!r}: {error}") from None
    return found


def check_for_trainer(pipeline: Pipeline | None, arguments: Mapping[str, Any]) -> None:
    """Check the teachers of a trainer with these `arguments`. The policy's tokenizer is loaded only if it is needed."""
    if pipeline is None or not any(_iter_teachers(pipeline)):
        return
    processor, model = arguments.get("processing_class"), arguments["model"]
    if processor is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        revision = (pipeline.args.model_init_kwargs or {}).get("revision")
        settings = {"revision": revision, "trust_remote_code": pipeline.args.trust_remote_code}
        processor = transformers.AutoTokenizer.from_pretrained(name, **settings)
    check_teachers(pipeline, processor)


def _iter_teachers(pipeline: Pipeline) -> Iterator[tuple[str, Frozen]]:
    """Yield each teacher, with the name of the plugin that uses it."""
    for plugin, needs in pipeline.registry.needs.items():
        for model in (needs.models or {}).values():
            if isinstance(model, Frozen) and model.source is not None:
                yield plugin, model


def _first_row(pipeline: Pipeline) -> Mapping[str, Any]:
    return {} if pipeline.dataset is None else next(iter(pipeline.dataset), {})


def _make_server_client(url: str, pipeline: Pipeline, warn: Callable[[str], None]) -> ServedModel:
    """Check that the run's settings allow a served teacher, and return a client. The server is not called yet."""
    server = ServedModel(url)
    if has_images(_first_row(pipeline)):
        raise UsageError("The prompts have images, and a served teacher is sent only token ids. Name its folder.")
    if pipeline.args.temperature != 1:
        warn(
            f"a served teacher's log-probs are at temperature 1, and the policy's at {pipeline.args.temperature:g}, "
            "so the two differ even where the models agree. Set temperature to 1, or name the teacher's folder."
        )
    return server


def _load_config_and_tokenizer(source: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """Return a teacher's config, and its tokenizer or None. An adapter without a tokenizer uses its base model's."""
    if source.startswith(tasks.PREFIX):  # its folder may not be built yet
        tokenizer = tasks.build_tokenizer(source)
        return transformers.LlamaConfig(vocab_size=len(tokenizer)), tokenizer
    manifest.verify_model(source)
    sources = [source]
    try:
        if base := find_adapter_base(source, search_hub=True):
            sources.append(base)
        config = transformers.AutoConfig.from_pretrained(sources[-1], trust_remote_code=trust_remote_code)
        tokenizer = None
        if tokenizer_source := next(filter(_has_tokenizer, sources), None):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                tokenizer_source, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # the hub, the network and each tokenizer raise different types
        description = repr(source) if len(sources) == 1 else f"{source!r}, an adapter on {sources[1]!r}"
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the teacher {description}. Name a model's folder, a hub id or a server's URL. {reason}"
        ) from None
    for folder in map(Path, sources):
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
            raise UsageError(f"The teacher's folder {folder} holds no weights. Name the folder that has them.")
    return config, tokenizer


def _has_tokenizer(source: str) -> bool:
    """Return whether a model has tokenizer files. Without them, transformers would build an empty tokenizer."""
    return any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in _TOKENIZER_FILES)


class PolicyVocabulary:
    """The policy's tokens, to compare with a teacher's. Ids that only pad the LM head are ignored."""

    def __init__(self, processor: Any) -> None:
        self._processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        tokenizer = self.tokenizer
        self.tokens: dict[int, str] = {index: token for token, index in tokenizer.get_vocab().items()}
        self.special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        template = str(getattr(processor, "chat_template", None) or tokenizer.chat_template or "")
        bos_and_eos = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        unused = {index for index in self.special if index not in bos_and_eos and self.tokens[index] not in template}
        self.used = sorted(self.tokens.keys() - unused)
        self.unused_special = sorted(unused - {tokenizer.pad_token_id})
        """Special tokens that no chat contains, such as reserved tokens. Models of one family often differ in these."""

    def describe_differences(self, teacher: Any, ids: Sequence[int]) -> str | None:
        """Describe how the teacher's tokenizer differs from the policy's at `ids`. None if it does not."""
        theirs = {index: token for token, index in teacher.get_vocab().items()}
        differing = [index for index in ids if theirs.get(index) != self.tokens[index]]
        if not differing:
            return None
        first = self._describe(differing[0], self.tokens[differing[0]], theirs.get(differing[0]))
        return first if len(differing) == 1 else f"{first}, and {len(differing) - 1:,} more of {len(ids):,} differ"

    def describe_first_difference(self, decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> str | None:
        """Describe the first of `ids` that a server decodes differently, found by bisection, or return None."""

        def differs(chunk: Sequence[int]) -> bool:
            """Compare the decoded texts without spaces, since some tokenizers clean those up."""
            return decode(chunk).replace(" ", "") != str(self.tokenizer.decode(list(chunk))).replace(" ", "")

        for start in range(0, len(ids), _IDS_AT_ONCE):
            chunk = ids[start : start + _IDS_AT_ONCE]
            if not differs(chunk):
                continue
            while len(chunk) > 1:
                half = len(chunk) // 2
                chunk = chunk[:half] if differs(chunk[:half]) else chunk[half:]
            return self._describe(chunk[0], self.tokenizer.decode(list(chunk)), decode(chunk))
        return None

    @staticmethod
    def _describe(index: int, ours: str, theirs: str | None) -> str:
        return f"id {index} is {ours!r} to the policy and {repr(theirs) if theirs else 'no token'} to the teacher"

    def end_of_turn(self) -> int:
        """Return the token that ends a reply under the policy's chat template."""
        return end_of_turn(self._processor)

    def first_special_after_reply(self, ids: Sequence[int]) -> int | None:
        """Return the special token that ends the reply in `ids`, which are a teacher's tokens for `_SAMPLE_CHAT`."""
        reply = _SAMPLE_CHAT[-1]["content"]
        ends = (
            index for i, index in enumerate(ids) if index in self.special and reply in self.tokenizer.decode(ids[:i])
        )
        return next(ends, None)


def end_of_turn(processor: Any) -> int:
    """Return the token that ends a reply in a chat. Without a chat template, that is the EOS token."""
    return CompletionEncoder(processor).end_tokens(_SAMPLE_CHAT[:1], ())[-1]


class _TeacherChecker:
    """Compares one teacher with the policy."""

    def __init__(self, policy: PolicyVocabulary, pipeline: Pipeline, warn: Callable[[str], None]) -> None:
        self._policy, self._args, self._warn = policy, pipeline.args, warn
        self._is_chat = not isinstance(_first_row(pipeline).get("prompt"), str)

    def check_stored(self, source: str) -> TeacherInfo:
        """Check a model or an adapter, in a folder or on the hub."""
        config, tokenizer = _load_config_and_tokenizer(source, self._args.trust_remote_code)
        policy = self._policy
        if tokenizer is None:
            self._warn(f"the teacher {source} has no tokenizer, so it is assumed to have the policy's.")
        else:
            self._compare_vocabularies(f"The teacher {source}", lambda ids: policy.describe_differences(tokenizer, ids))
            self._compare_endings(policy.tokenizer.eos_token_id, tokenizer.eos_token_id, tokenizer)
            if self._is_chat and policy.tokenizer.eos_token_id == tokenizer.eos_token_id:
                self._compare_endings(policy.end_of_turn(), end_of_turn(tokenizer), tokenizer)
        size = config.get_text_config().vocab_size
        if size <= policy.used[-1]:
            raise UsageError(
                f"The teacher {source} knows {size:,} tokens, but the policy's ids reach {policy.used[-1]:,}. "
                f"{_VOCABULARY_FIX}"
            )
        return TeacherInfo(config=config)

    def check_served(self, server: ServedModel) -> TeacherInfo:
        """Check a server's tokenizer and maximum length, and that it returns log-probs."""
        policy, context = self._policy, server.info.max_length
        try:
            server.decode(policy.used[:1])
        except ServerError as error:  # a proxy may pass on only what is under /v1
            self._warn(f"the teacher is assumed to have the policy's tokenizer. {error}")
        else:
            self._compare_vocabularies(
                "The served teacher", lambda ids: policy.describe_first_difference(server.decode, ids)
            )
            if self._is_chat:
                self._compare_endings(policy.end_of_turn(), self._server_end_of_turn(server), policy.tokenizer)
        token = (policy.used[0],)
        server.compute_logps([RolloutInput(token, token)])  # to see that it gives log-probs
        longest = self._args.max_completion_length
        if context and longest and longest + 1 >= context:
            self._warn(
                f"the teacher's maximum length of {context:,} leaves no room for a prompt and {longest:,} tokens. "
                "A longer rollout ends the run. Raise the server's --max-model-len, or lower max_completion_length."
            )
        return TeacherInfo(context=context)

    def _server_end_of_turn(self, server: ServedModel) -> int | None:
        """Return the token with which the server's chat template ends a reply, or None if that is unknown."""
        try:
            return self._policy.first_special_after_reply(server.tokenize(_SAMPLE_CHAT))
        except ServerError:  # it has no chat template
            return None

    def _compare_vocabularies(self, teacher: str, differences: Callable[[list[int]], str | None]) -> None:
        """Raise a UsageError if tokens that are in use differ, and warn if only unused special tokens do."""
        if difference := differences(self._policy.used):
            raise UsageError(f"{teacher} has a different vocabulary from the policy: {difference}. {_VOCABULARY_FIX}")
        if difference := differences(self._policy.unused_special):
            self._warn(f"the teacher differs in special tokens that the chat template does not use: {difference}.")

    def _compare_endings(self, ours: int | None, theirs: int | None, tokenizer: Any) -> None:
        """Warn if the policy and the teacher end their turns with different tokens."""
        if ours is not None and theirs is not None and ours != theirs:
            self._warn(
                f"the teacher ends its turns with {tokenizer.decode([theirs])!r}, and the policy with "
                f"{self._policy.tokenizer.decode([ours])!r}. The teacher finds that ending unlikely, so the policy may "
                "learn not to stop. Pair two instruction-tuned models, or two base models."
            )
