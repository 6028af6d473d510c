"""The updates of `sdpo` and `opsd`, against plain formulas, the authors' outputs and TRL's own trainer."""

import copy
import dataclasses

import pytest
import torch

from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    Tally,
    call,
    make_tokens,
    make_trainer,
    relative_error,
    tiny_model,
    tiny_tokenizer,
    weight_update,
)
from trl_ext_teachers.divergences import divergence
from trl_ext_teachers.sdpo import Sdpo

SCRIPT = {"a": ["no", "yes", "nah", "yo"], "bb": ["n", "nope", "y", "never"]}
SHOWN = {"a": ["yes", "yo", "yes", "yes"], "bb": ["y", "y", None, "y"]}
"""The first success beside each row."""
TOKENIZER = tiny_tokenizer()
LONG = pytest.mark.long


def probabilities(model, prompt, completion, temperature=1.0):
    """`(T, V)` at each token of the completion, and those tokens."""
    before, ids = (TOKENIZER(text)["input_ids"] for text in (prompt, f"{completion}<eos>"))
    logits = model(torch.tensor([before + ids])).logits[0, len(before) - 1 : -1]
    return (logits / temperature).softmax(dim=1), torch.tensor(ids)[:, None]


def plain_loss(p, q, ids, ranked_by, form, mix, top_k, tail, cap):
    """For each position, between the student's probabilities p and the teacher's q."""
    if form == "sampled":
        own, taught = p.gather(1, ids)[:, 0], q.gather(1, ids)[:, 0]
        return (own / taught).log().detach() * own.log()
    if form == "top_k":
        p, q = (x.gather(1, ranked_by.topk(top_k).indices) for x in (p, q))
        if tail:
            p, q = (torch.cat([x, 1 - x.sum(dim=1, keepdim=True)], dim=1) for x in (p, q))
        else:
            p, q = (x / x.sum(dim=1, keepdim=True) for x in (p, q))
    m = (1 - mix) * p + mix * q
    terms = {0: q * (q / p).log(), 1: p * (p / q).log()}.get(
        mix, (1 - mix) * p * (p / m).log() + mix * q * (q / m).log()
    )
    return (terms if cap is None else terms.clamp(max=cap)).sum(dim=1)


def move(teacher, policy, rate):
    with torch.no_grad():
        for average, weight in zip(teacher.parameters(), policy.model.parameters(), strict=True):
            average += rate * (weight - average)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "rate": 0.4, "ratio_cap": 1.1},
        {"form": "sampled", "teacher": "frozen"},
        pytest.param({"form": "full", "mix": 0.3, "teacher": "live"}, marks=LONG),
        pytest.param({"top_k": 5, "tail": False, "mix": 1, "ratio_cap": None}, marks=LONG),
    ],
    ids=str,
)
def test_sdpo_over_two_batches_of_two_updates(options):
    given = {"form": "top_k", "mix": 0.5, "top_k": 100, "tail": True, "cap": None}
    given |= {key: options[key] for key in given.keys() & options.keys()}
    kind, ratio_cap = options.get("teacher", "moving"), options.get("ratio_cap", 2.0)
    policy, teacher = PlainPolicy(), tiny_model().double()
    rows = [
        (prompt, text, shown) for prompt in SCRIPT for text, shown in zip(SCRIPT[prompt], SHOWN[prompt], strict=True)
    ]
    for _ in range(2):
        old = {text: policy.logps(prompt, text).detach() for prompt, text, _ in rows}
        for _ in range(2):
            losses = []
            for prompt, text, shown in (row for row in rows if row[2]):
                p, ids = probabilities(policy.model, prompt, text)
                q, _ = probabilities(teacher, f"{prompt}\n\n={shown}\n\n", text)
                ratio = (policy.logps(prompt, text).detach() - old[text]).exp()
                losses.append(
                    plain_loss(p, q.detach(), ids, p, **given) * (ratio.clamp(max=ratio_cap) if ratio_cap else 1)
                )
            policy.step(torch.cat(losses).mean())
            move(teacher, policy, 1 if kind == "live" else 0)
        move(teacher, policy, options.get("rate", 0.05) if kind == "moving" else 0)
    plugins = [{"sdpo": options | {"solution_template": "={solution}"}}]
    trainer = make_trainer(SCRIPT, plugins=plugins, num_iterations=2, max_steps=4)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mix": 0, "cap": 0.05},
        {"form": "top_k", "top_k": 5, "cap": 0.05, "teacher": "moving", "rate": 0.4},
        pytest.param({"teacher": "live"}, marks=LONG),
        pytest.param({"form": "sampled"}, marks=LONG),
    ],
    ids=str,
)
def test_opsd_over_two_updates_without_a_reward_or_a_group(options):
    given = {"form": "full", "mix": 0.5, "top_k": 50, "tail": False, "cap": None}
    given |= {key: options[key] for key in given.keys() & options.keys()}
    rate = {"frozen": 0, "live": 1, "moving": options.get("rate")}[options.get("teacher", "frozen")]
    solutions = {"a": "so", "bb": "thus", "c": ""}
    script = {"a": ["no"], "bb": ["maybe"], "c": ["left out"]}
    policy, teacher = PlainPolicy(), tiny_model().double()
    for _ in range(2):
        losses = []
        for prompt in ("a", "bb"):
            p, ids = probabilities(policy.model, prompt, *script[prompt], temperature=1.1)
            q, _ = probabilities(teacher, f"{prompt}\n\n={solutions[prompt]}\n\n", *script[prompt], temperature=1.1)
            losses.append(plain_loss(p, q.detach(), ids, q, **given))
        policy.step(torch.cat(losses).mean())
        move(teacher, policy, rate)
    trainer = make_trainer(
        [{"prompt": prompt, "solution": solution} for prompt, solution in solutions.items()],
        script,
        plugins=[{"opsd": options | {"template": "={solution}"}}],
        reward_funcs=[],
        num_generations=1,
        per_device_train_batch_size=3,
        temperature=1.1,
        num_iterations=2,
        max_steps=2,
    )
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_on_episodes_the_teacher_reads_the_first_observation_and_then_the_tools_results():
    class Greeting(Tally):
        def reset(self, **row):
            super().reset()
            return " go"

    policy, losses = PlainPolicy(), []
    for texts in ([call("add", n=1), "1", "no"], [call("add", n=2), "2", "nah"]):
        own = torch.cat(policy.turn_logps("a go", texts))
        taught = torch.cat(policy.turn_logps(f"a go\n\n!{texts[1]}", texts))
        losses.append((own - taught).detach() * own)
    policy.step(torch.cat(losses).mean())
    script = {"a": [[call("add", n=1), "no"], [call("add", n=2), "nah"], ["no call, so no feedback"]]}
    plugins = [{"sdpo": {"form": "sampled", "feedback_template": "!{feedback}"}}]
    trainer = make_trainer(script, plugins=plugins, environment_factory=Greeting, num_generations=3)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.vectors("sdpo")
def test_the_authors_loss(case, assert_matches):
    given = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["inputs"].items()}
    mask, ids = (given["mask"] * given["has_context"][:, None]).bool(), given["token_ids"].long()[..., None]
    run = FakeRun()
    for variant in case["variants"]:
        options, logits = variant["options"], given["student_logits"].clone().requires_grad_()
        student, teacher = logits.log_softmax(dim=-1), given["teacher_logits"].log_softmax(dim=-1)
        top, logps = student.topk(options["top_k"] or 2), student.gather(-1, ids)[..., 0]
        old_logps = given.get("old_logps", logps.detach())
        tokens = dataclasses.replace(
            make_tokens(logps.tolist()),
            mask=mask,
            logps=logps,
            old_logps=old_logps,
            sampler_logps=old_logps - given.get("sampler_weights", torch.ones(1)).log(),
            other_logps=teacher.gather(-1, ids)[..., 0],
            top_logps=top.values,
            other_top_logps=teacher.gather(-1, top.indices),
            divergence=divergence(student, teacher, options["alpha"], None),
        )
        plugin = Sdpo(
            form=options["form"], mix=options["alpha"], tail=bool(options["add_tail"]), ratio_cap=options["ratio_cap"]
        )
        run.args.use_vllm = options["use_sampler_weights"]
        loss = (plugin.objective(tokens, run) * mask).sum() / mask.sum().clamp(min=1)
        loss.backward()
        assert_matches(loss, variant["outputs"]["loss"])
        assert_matches(logits.grad, variant["outputs"]["grad_logits"])


@pytest.mark.parametrize(
    ("ours", "theirs", "iterations"),
    [
        ({"top_k": 5}, {"mode": "topk_logits", "topk": 5, "alpha": 0.5, "add_tail": True}, 1),
        ({"form": "sampled", "teacher": "frozen", "ratio_cap": 1.1}, {"mode": "sampled_token", "is_clip": 1.1}, 2),
        pytest.param({"top_k": 5, "mix": 1, "tail": False}, {"mode": "topk_logits", "topk": 5}, 1, marks=LONG),
        pytest.param({"form": "full", "mix": 0, "teacher": "live"}, {"mode": "full_logits", "alpha": 0}, 2, marks=LONG),
    ],
    ids=["top k", "sampled", "top k without a tail", "full"],
)
def test_sdpo_gives_the_weights_of_trls_own_trainer(ours, theirs, iterations, tmp_path):
    """TRL moves its teacher after every step, so a moving one is compared at one step for each batch."""
    trl_sdpo = pytest.importorskip("trl.experimental.sdpo")
    if not hasattr(trl_sdpo.SDPOConfig, "distillation_mode"):
        pytest.skip("this TRL's SDPO has other settings")
    kind = ours.get("teacher", "moving")
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in SCRIPT]
    script = {f"u:{question}a:": texts for question, texts in SCRIPT.items()}
    options = ours | {"solution_template": "={solution}"} | ({"rate": 0.4} if kind == "moving" else {})
    shared = {"loss_type": "grpo", "temperature": 0.9, "num_iterations": iterations, "max_steps": 3}
    trainer, twin = (make_trainer(rows, script, plugins=[{"sdpo": options}], **shared) for _ in range(2))

    copied = ("use_cpu", "bf16", "optim", "learning_rate", "lr_scheduler_type", "max_grad_norm", "num_generations")
    copied += ("per_device_train_batch_size", "max_completion_length", "shuffle_dataset", "save_strategy", "report_to")
    config = trl_sdpo.SDPOConfig(
        output_dir=tmp_path,
        teacher_model_kind={"moving": "ema", "frozen": "base", "live": "live"}[kind],
        teacher_update_rate=0.4,
        reprompt_template="{prompt}\n\n{solution}{feedback}",
        solution_template="={successful_previous_attempt}",
        **shared,
        **{name: getattr(trainer.args, name) for name in copied},
        **{f"distillation_{name}": value for name, value in theirs.items()},
    )
    model = tiny_model()
    model.config, model.generate = copy.deepcopy(twin.model.config), twin.model.generate
    stock = trl_sdpo.SDPOTrainer(model, starts_with_y, config, trainer.train_dataset, processing_class=tiny_tokenizer())
    assert relative_error(weight_update(trainer), weight_update(stock)) < 1e-4


def starts_with_y(completions, **_):
    return [float(completion[0]["content"].startswith("y")) for completion in completions]


def test_sdpo_distils_the_prompts_that_a_curriculum_chooses_and_the_rows_that_are_replayed():
    """The curriculum drops "c" once it is solved, so "a" comes twice. The second time its only success is replayed."""
    visits = {"c": [["y", "yy"]] * 2, "a": [["yes", "no"], ["nah", "n"]]}
    batches = [("c", {"y": "yy", "yy": "y"}), ("a", {"no": "yes"}), ("a", {"nah": "yes", "n": "yes", "no": "yes"})]
    policy, teacher, sampled = PlainPolicy(), tiny_model().double(), {}
    for prompt, shown in batches:
        losses = []
        for text, solution in shown.items():
            p, ids = probabilities(policy.model, prompt, text)
            q, _ = probabilities(teacher, f"{prompt}\n\n={solution}\n\n", text)
            logps = policy.logps(prompt, text).detach()
            ratio = (logps - sampled.setdefault(text, logps)).exp().clamp(max=2)
            losses.append(plain_loss(p, q.detach(), ids, p, "top_k", 0.5, 5, True, None) * ratio)
        policy.step(torch.cat(losses).mean())
        move(teacher, policy, 0.05)

    plugins = ["history-resampling", {"replay": {"min_cache_to_replay": 2}}]
    plugins += [{"sdpo": {"top_k": 5, "solution_template": "={solution}"}}]
    trainer = make_trainer(
        list(visits),
        lambda prompt, sample, visit: visits[prompt][visit][sample],
        plugins=plugins,
        num_generations=2,
        per_device_train_batch_size=2,
        max_steps=3,
    )
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert [outcome.idle_reason for outcome in trainer.outcomes if outcome.idle_reason] == []
