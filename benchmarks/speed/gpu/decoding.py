"""The time of one token for all rows, as the difference between a shorter and a longer call of the sampler."""

import random
import statistics

import torch

from benchmarks.speed.gpu.report import TARGETS
from benchmarks.speed.gpu.timing import report_sampler
from benchmarks.speed.gpu.workload import LORA, build_model
from benchmarks.speed.measuring import DEVICE, GPU, now, seconds_per_call
from benchmarks.speed.workload import ROLLOUTS
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.testing import relative_error

FEW_TOKENS = 8
BF16_FACTOR = 2.0
"""How much further from fp32 a result in bf16 may be than the plain computation in bf16 is."""


class Decoder:
    """A sampler on a new model, and prompts for it that all have one length. No row ends early."""

    def __init__(self, size, adapter):
        self.size, self.model = size, build_model(size, adapter).eval()
        self.sampler, self._draw = Sampler(self.model), random.Random(0)
        self.timed_tokens = size.new_tokens // 2
        """How many more tokens the longer call has."""
        self.rows = []
        """The latest call's prompts, each with its completion and their records."""

    def start(self, depth=0):
        """Compile, capture and prefill for new prompts. Each row has `depth` tokens of its own after its group's."""
        groups = [self._ids(self.size.long_prompt_tokens) for _ in range(self.size.prompts)]
        self._depth, self._prompts = depth, [shared + self._ids(depth) for shared in groups for _ in range(ROLLOUTS)]
        self.sampler.release()
        self.sample(FEW_TOKENS + self.timed_tokens)

    def sample(self, new_tokens):
        """Return the seconds of one call. The prompts stay in the cache, since a deep prefill would drown the rest."""
        start = now()
        with torch.autocast(DEVICE, torch.bfloat16):  # as in a trainer
            samples = self.sampler.sample(self._prompts, SamplingSettings(new_tokens, frozenset()), 0, keep_cache=True)
        seconds = now() - start
        assert all(len(ids) == new_tokens for ids, _ in samples), "a completion ended early"
        self.rows = [(prompt, *sample) for prompt, sample in zip(self._prompts, samples, strict=True)]
        return seconds

    def token_seconds(self, repeats=5):
        """The mean over the tokens that follow the first few. It includes the host's work between the steps."""
        pairs = [(self.sample(FEW_TOKENS), self.sample(FEW_TOKENS + self.timed_tokens)) for _ in range(repeats)]
        shorter, longer = map(statistics.median, zip(*pairs, strict=True))
        return (longer - shorter) / self.timed_tokens

    def floor_seconds(self, bandwidth, product_rate):
        """The longer of reading the weights and the cache once, with each prompt stored once, and of the products."""
        config, size, rows = self.model.config, self.size, self.size.prompts * ROLLOUTS
        weights = sum(parameter.numel() for parameter in self.model.parameters())
        if not config.tie_word_embeddings:  # the input embedding is only looked up
            weights -= config.vocab_size * config.hidden_size
        key_size = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
        cached_tokens = size.prompts * size.long_prompt_tokens + rows * (
            self._depth + FEW_TOKENS + self.timed_tokens / 2
        )
        cache = 2 * config.num_hidden_layers * key_size * cached_tokens
        return max(2 * (weights + cache) / bandwidth, 2 * rows * weights / product_rate)

    def _ids(self, count):
        return tuple(self._draw.choices(range(2, self.size.model["vocab_size"]), k=count))


def run_plain(size, report):
    _measure(size, report, None, {"token": 0, "deep token": 2 * size.long_new_tokens})


def run_lora(size, report):
    _measure(size, report, LORA, {"token-lora": 0})


def run_large(size, report):
    _measure(size.with_large_model(), report, LORA, {"token-7b": 0})


def _measure(size, report, adapter, depths):
    rates, decoder, rows = _measure_card(report), Decoder(size, adapter), {}
    for target, depth in depths.items():
        decoder.start(depth)
        seconds, floor = decoder.token_seconds(), decoder.floor_seconds(*rates)
        report_sampler(report, decoder.sampler)
        value = 1000 * seconds if TARGETS[target].unit == " ms" else seconds / floor
        report.figure(target, value, f"{1000 * seconds:.2f} ms; floor {1000 * floor:.2f} ms")
        if not seconds > floor / 2 and GPU:
            report.wrong(f"{target}: the time is far below its floor, so the two calls differed in more than length")
        # If tokens are drawn from the distribution that is recorded, their mean surprise is its mean entropy.
        gaps = torch.tensor([(record.logps, record.entropy) for *_, record in decoder.rows]).sum(dim=1).flatten()
        deviation = gaps.mean().abs() / gaps.std() * len(gaps) ** 0.5
        report.check(f"{target}: the draws' surprise from their entropy, in standard errors", float(deviation), 5)
        rows[target] = decoder.rows[:: len(decoder.rows) // 3]
    decoder.sampler.release()
    check_recorded_logps(report, decoder.model, rows)


def _measure_card(report):
    """The bytes a second that a copy reads and writes, and the FLOP a second of a large product in bf16."""
    side = 8192 if GPU else 64
    matrix = torch.randn(side, side, device=DEVICE, dtype=torch.bfloat16)
    source = matrix.repeat(8, 1)
    copy = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds_per_call(lambda: copy.copy_(source))
    product_rate = 2 * side**3 / seconds_per_call(lambda: matrix @ matrix.T)
    report.note(f"this card copies {bandwidth / 1e12:.2f} TB/s, and multiplies at {product_rate / 1e12:.0f} TFLOP/s")
    return bandwidth, product_rate


def check_recorded_logps(report, model, rows_by_name):
    """Compare the sampler's records with a plain forward pass in fp32. The model is left in fp32."""
    is_half = model.dtype != torch.float32
    with torch.autocast(DEVICE, torch.bfloat16, enabled=is_half):
        plain = {name: _plain_logps(model, rows) for name, rows in rows_by_name.items()}
    model.float()
    for name, rows in rows_by_name.items():
        exact = _plain_logps(model, rows)
        recorded = torch.tensor([logp for *_, record in rows for logp in record.logps])
        limit = BF16_FACTOR * relative_error(plain[name], exact) if is_half else 1e-4
        report.check(
            f"{name}: the sampler's log-probs, from a plain pass in fp32", relative_error(recorded, exact), limit
        )


@torch.no_grad()
def _plain_logps(model, rows):
    results = []
    for prompt, completion, _ in rows:
        ids = torch.tensor(prompt + completion, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=len(completion) + 1).logits[0, :-1]
        results.append(logits.float().log_softmax(dim=1).gather(1, ids[len(prompt) :, None])[:, 0])
    return torch.cat(results).cpu()
