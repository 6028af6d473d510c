"""What the core promises to the author of a plugin."""

import functools
import math
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import trl
from peft import LoraConfig

from trl_ext import GRPOTrainer, Needs, Plugin, PluginError, Request, Rollout, Surrogate, UsageError
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, tiny_model, weight_update
from trl_ext_guidance.tempsamp import TempSamp

ROLLOUTS = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


def plugin(name="mine", **hooks):
    return type("Mine", (Plugin,), {"__module__": __name__, "name": name, **hooks})()


def trainer_with(*plugins, **settings):
    return make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=list(plugins), **settings)


def each_rollout(change):
    return lambda self, groups: [group.with_rollouts([change(r) for r in group.rollouts]) for group in groups]


def test_chained_hooks_run_in_recipe_order():
    add = plugin("add", shape_advantages=each_rollout(lambda r: r.replace(advantage=r.advantage + 1)))
    double = plugin("double", shape_advantages=each_rollout(lambda r: r.scaled(2)))
    recorder = Recorder()
    trainer_with(add, double, recorder, scale_rewards="none").train()
    assert [rollout.advantage for rollout in recorder.trained[0][0].rollouts] == [3, 1, 1, 3]


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([plugin(edit_group=lambda self: None)], "Did you mean 'edit_groups'"),
        ([plugin(edit_groups=lambda self, batch: None)], "batch"),
        ([plugin(state_dict=lambda self: {})], "load_state_dict"),
        (["vade", plugin(select_prompts=lambda self: [])], "'vade' and 'mine' clash"),
        ([plugin(setup=lambda self: Needs(conflicts=("vade",))), "vade"], "'mine' and 'vade' clash"),
        ([plugin(setup=lambda self: Needs(conflicts=("select_prompts",))), "vade"], "'mine' and 'vade' clash"),
        (["vade", plugin(setup=lambda self: Needs(before=("end_step",)))], "List 'mine' first"),
        ([plugin(setup=lambda self: Needs(after=("vade",))), "vade"], "List 'vade' first"),
        ([plugin(setup=lambda self: Needs(after=("vade",), before=("vade",))), "vade"], "each must come before"),
        ([plugin(setup=lambda self: Needs(unused_hooks=("objective",)))], "no such hook"),
        ([plugin(setup=lambda self: Needs(after=("edit_group",)))], "Did you mean 'edit_groups'"),
        (["edge-correction", TempSamp()], "List 'tempsamp' first"),
        (["rloo", "nft"], "only one plugin can own estimate_advantages"),
        (["vade", {"vade": {}}], "twice"),
        (["clipcov"], "Did you mean 'clip-cov'"),
        ([{"clip-cov": {"ration": 1}}], "Did you mean 'ratio'"),
        ([{"clip-cov": {"ratio": 2}}], "'ratio' is 2"),
        ([{"clip-cov": {"lower": 6}}], "below upper"),
        ([{"clip-cov": None, "ratio": 0.1}], "indent"),
    ],
)
def test_a_bad_plugin_list_is_refused_before_the_model_loads(plugins, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(list(ROLLOUTS), model="no/such-model", plugins=plugins)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"edit_groups": lambda self: 1 / 0}, "edit_groups: ZeroDivisionError"),
        ({"edit_groups": lambda self: None}, "edit_groups.*list of Groups"),
        ({"edit_groups": each_rollout(lambda r: r.replace(objective="nobody"))}, "objective 'nobody'"),
        ({"select_prompts": lambda self: [0, 0]}, "select_prompts.*distinct"),
        ({"count_prompts": lambda self: 3}, "count_prompts.*from 1 to 2"),
        ({"shape_requests": lambda self, requests: requests[1:]}, "shape_requests.*4 Requests"),
        ({"shape_requests": lambda self: [Request("a", "text")] * 4}, "shape_requests.*token ids"),
        ({"end_step": lambda self, run: run.generate([Request("a", max_tokens=0)])}, "end_step.*at least 1"),
        (
            {
                "setup": lambda self: Needs(all_rows=True),
                "objective": lambda self, tokens: Surrogate(tokens.logps, tokens.advantages[:, 0]),
            },
            "objective.*shape",
        ),
        ({"shape_rewards": lambda self, groups: groups[1:]}, "shape_rewards.*keep the groups"),
        ({"estimate_advantages": lambda self: [[0] * 4]}, "estimate_advantages.*each group"),
        ({"estimate_advantages": lambda self: [[math.nan] * 4] * 2}, "estimate_advantages.*not finite"),
        ({"keep_group": lambda self: None}, "keep_group.*True or False"),
        ({"shape_advantages": lambda self, groups: groups[1:]}, "shape_advantages.*keep the groups"),
        ({"shape_advantages": each_rollout(lambda r: r.scaled(math.nan))}, "advantage is not finite"),
        ({"token_weights": lambda self, tokens: tokens.logps[0]}, "token_weights.*shape"),
        ({"token_weights": lambda self, tokens: tokens.logps}, "token_weights.*negative"),
        ({"token_weights": lambda self, run: run.logprobs([])}, "not available on a micro-batch"),
        (
            {
                "edit_groups": each_rollout(lambda r: r.replace(objective="mine")),
                "objective": lambda self, tokens: tokens.logps / 0,
            },
            "objective.*not finite",
        ),
    ],
)
def test_a_faulty_hook_is_named_before_any_weight_moves(hooks, message):
    trainer = trainer_with(plugin(**hooks))
    with pytest.raises(PluginError, match=f"step 0, plugin 'mine' failed in .*{message}"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("rows_at_once", [1, 8])
def test_per_token_advantages_and_a_narrowed_mask(level, rows_at_once):
    def change(rollout):
        positions = range(len(rollout.completion_ids))
        return rollout.replace(advantage=[rollout.advantage + t for t in positions], mask=[t != 1 for t in positions])

    policy, terms = PlainPolicy(), []
    for prompt, texts in ROLLOUTS.items():
        for text, advantage in zip(texts, standardise([float(t[0] == "y") for t in texts]), strict=True):
            terms += [-(advantage + t) * logp for t, logp in enumerate(policy.logps(prompt, text)) if t != 1]
    policy.step(sum(terms) / len(terms))
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer = trainer_with(plugin(shape_advantages=each_rollout(change)), importance_sampling_level=level, **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_an_odd_number_of_rows_is_trained_whole_and_within_the_batch_size():
    def edit_groups(self, groups, run):
        extra = [run.rollout_from_text("a?", text) for text in ("yup", "nix", "nein")]
        return [groups[0].with_rollouts([*groups[0].rollouts, *extra]), groups[1], groups[1].with_rollouts(extra[:1])]

    policy, loss = PlainPolicy(), 0
    for prompt, texts in (ROLLOUTS | {"a?": [*ROLLOUTS["a?"], "yup", "nix", "nein"]}).items():
        for text, advantage in zip(texts, standardise([float(t[0] == "y") for t in texts]), strict=True):
            loss -= advantage * policy.logps(prompt, text).mean() / 12  # the group of one has no advantage, but counts
    policy.step(loss)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer, sizes = (
        trainer_with(plugin(edit_groups=edit_groups), loss_type="grpo", fast={"shared_prompt": False}, **batches),
        [],
    )
    trainer.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: sizes.append(len(ids[0])))
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert max(sizes) <= 4


def test_an_old_log_prob_outside_the_mask_cannot_reach_the_gradient():
    def update(old):
        def change(r):
            rest = len(r.completion_ids) - 1
            return r.replace(behaviour_logps=[old] + [-4.0] * rest, mask=[False] + [True] * rest)

        return weight_update(trainer_with(plugin(edit_groups=each_rollout(change))))

    assert relative_error(update(-200.0), update(0.0)) == 0


def test_a_loss_for_each_sequence_takes_token_weights_on_its_gradient():
    hooks = {
        "setup": lambda self: Needs(all_rows=True, token_scope="row"),
        "objective": lambda self, tokens: (tokens.logps * tokens.mask).sum(dim=1) ** 2 / 100,
        "token_weights": lambda self, tokens: torch.arange(tokens.mask.shape[1]).expand_as(tokens.mask),
    }
    policy = PlainPolicy()
    rows = [policy.logps(prompt, text) for prompt, texts in ROLLOUTS.items() for text in texts]
    policy.step(sum(2 * row.sum().item() / 100 * (torch.arange(len(row)) * row).sum() for row in rows) / 8)
    trainer = trainer_with(plugin(**hooks), per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_shaped_request_is_sampled_its_way_and_trained_under_the_groups_prompt():
    def shape_requests(self, requests):
        return [Request("bb?", max_tokens=2, meta={"note": "cut"}), *requests[1:]]

    recorder = Recorder()
    make_trainer(
        ["a?"], ROLLOUTS | {"bb?": ["yonder"]}, plugins=[plugin(shape_requests=shape_requests), recorder]
    ).train()
    first, second, *_ = recorder.drawn[0][0].rollouts
    assert (first.text, first.correct, first.fresh, first.meta) == ("yo", True, True, {"note": "cut"})
    assert first.prompt_ids == second.prompt_ids


def test_a_new_total_that_would_be_ignored_is_an_error():
    doubled = plugin(shape_rewards=each_rollout(lambda r: r.replace(reward=2 * r.reward)))
    with pytest.raises(PluginError, match="normalize_then_sum ignores"):
        trainer_with(doubled, multi_objective_aggregation="normalize_then_sum").train()


def test_start_update_has_the_reference_of_rows_that_are_skipped():
    seen = []
    hooks = {"setup": lambda self: Needs(reference=True), "start_update": lambda self, tokens: seen.append(tokens)}
    make_trainer(ROLLOUTS | {"bb?": ["n"] * 4}, plugins=[plugin(**hooks)], max_steps=2).train()
    assert seen[1].ref_logps[-1, :2].tolist() == pytest.approx(PlainPolicy().logps("bb?", "n").tolist(), abs=1e-5)
    assert seen[1].groups.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(("high", "expected"), [(None, (0.1, 0.1)), (0.3, (0.1, 0.3)), (0.0, (0.1, 0.0))])
def test_the_epsilons_are_those_that_trl_clips_with(high, expected):
    seen = []
    trainer = trainer_with(plugin(setup=lambda self, run: seen.append(run.epsilons)), epsilon=0.1, epsilon_high=high)
    assert seen[0] == (trainer.epsilon_low, trainer.epsilon_high) == expected


@pytest.mark.parametrize("all_rows", [False, True])
def test_a_replaced_loss_neither_logs_nor_silently_drops_what_is_trls(all_rows, caplog):
    hooks = {"setup": lambda self: Needs(all_rows=all_rows), "objective": lambda self, tokens: -tokens.logps}
    settings = {"delta": 2.0, "off_policy_mask_threshold": 0.5, "top_entropy_quantile": 0.5}
    trainer = trainer_with(plugin(**hooks), **settings)
    trainer.train()
    assert ("clip_ratio/region_mean" in trainer.state.log_history[0]) != all_rows
    assert [f"{name} has no effect" in caplog.text for name in settings] == [all_rows] * 3


@pytest.mark.parametrize(("length", "warnings"), [(30, 0), (31, 1)])
def test_a_request_past_the_models_context_is_reported_once(length, warnings, caplog):
    def end_step(self, run):
        run.generate([Request("x" * length, max_tokens=10)])

    script = ROLLOUTS | {"x" * length: ["y"]}
    trainer = make_trainer(list(ROLLOUTS), script, plugins=[plugin(end_step=end_step)], max_steps=2)
    trainer.model.config.max_position_embeddings = 40
    trainer.train()
    assert caplog.text.count("tokens, but the model's context is 40") == warnings


def test_a_surplus_prompt_takes_its_siblings_along_but_not_a_stored_group():
    def edit_groups(self, groups, run):
        old = [rollout.replace(origin="mine", step=-1) for rollout in groups[-1].rollouts]
        return [*groups, groups[-1].sibling(old[:2]), run.group(2, old[:3])]

    hooks = {"setup": lambda self: Needs(prompts_per_round=3), "keep_group": lambda self: True}
    recorder = Recorder()
    make_trainer(ROLLOUTS | {"c": ["y"] * 4}, plugins=[plugin(edit_groups=edit_groups, **hooks), recorder]).train()
    assert [(group.prompt_id, len(group.rollouts)) for group in recorder.trained[0]] == [(0, 4), (1, 4), (2, 3)]


@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_logged_means_and_the_loss_take_their_weights(rows_at_once):
    def objective(self, tokens, run):
        run.log("logp", (tokens.logps * tokens.mask).sum() / tokens.mask.sum(), weight=tokens.mask.sum())
        run.log("never", 1.0, weight=0)
        return (tokens.logps * tokens.mask).sum(dim=1)

    hooks = {"setup": lambda self: Needs(all_rows=True), "edit_groups": each_rollout(lambda r: r.replace(weight=0.1))}
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer = trainer_with(plugin(objective=objective, **hooks), **batches)
    trainer.train()
    logps = torch.cat([PlainPolicy().logps(prompt, text) for prompt, texts in ROLLOUTS.items() for text in texts])
    logged = trainer.state.log_history[0]
    assert logged["mine/logp"] == pytest.approx(logps.mean().item(), rel=1e-5)
    assert logged["loss"] == pytest.approx(0.1 * logps.sum().item() / 8, rel=1e-4)
    assert "mine/never" not in logged


def test_entropy_is_of_all_that_was_sampled_whatever_is_trained_on():
    first_token = each_rollout(lambda r: r.replace(mask=[i == 0 for i in range(len(r.mask))]))
    trainers = [make_trainer(["a", "b"], plugins=p, beta=0.1) for p in ([], [plugin(shape_advantages=first_token)])]
    for trainer in trainers:
        trainer.train()
    plain, narrowed = (trainer.state.log_history[0]["entropy"] for trainer in trainers)
    assert narrowed == pytest.approx(plain, rel=1e-5)


def test_a_sweep_of_samples_is_not_kept_but_can_still_be_asked_for():
    seen = []

    def end_step(self, run):
        seen.extend(run.generate([Request(f"{i}", max_tokens=2) for i in range(200)])[:1])
        seen.append(run.logprobs(seen)[0].logps)

    trainer = make_trainer(["a", "b"], plugins=[plugin(end_step=end_step)])
    trainer.train()
    assert len(trainer._services._sampling.recorded) <= 17 * 8
    logits = tiny_model()(torch.tensor([seen[0].prompt_ids])).logits[0, -1]
    assert seen[1][0] == pytest.approx(logits.log_softmax(0)[seen[0].completion_ids[0]].item(), abs=1e-5)


def test_the_services():
    seen = {}

    def edit_groups(self, groups, run):
        seen["drawn"] = run.draw(np.int64(1)) + run.draw([0])
        prefix = groups[0].rollouts[0].completion_ids[:2]
        seen["generated"] = run.generate([Request("bb?"), Request("a?", prefix)])
        seen["scored"] = run.score([groups[0].with_rollouts(seen["generated"])])[0].rollouts
        seen["logprobs"], seen["once"] = run.logprobs(seen["generated"]), run.once(lambda: 7)
        return groups

    rollouts, recorder = ROLLOUTS | {"ccc": ["n"] * 4, "a?ye": ["s!"]}, Recorder()
    make_trainer(list(rollouts)[:3], rollouts, plugins=[plugin(edit_groups=edit_groups), recorder]).train()
    assert [group.prompt_id for group in seen["drawn"]] == [2, 0]
    assert [group.prompt_id for group in recorder.drawn[0]] == [0, 1, 2, 0]
    assert [(r.text, r.origin, r.correct) for r in seen["scored"]] == [("n", "mine", False), ("yes!", "mine", True)]
    assert seen["logprobs"][1].logps == pytest.approx(PlainPolicy().logps("a?", "yes!").tolist(), abs=1e-5)
    assert seen["logprobs"][1].entropy == pytest.approx(PlainPolicy().entropy("a?", "yes!").tolist(), abs=1e-5)
    assert seen["once"] == 7


def test_new_tokens_clear_what_was_known_of_the_old_ones():
    row = Rollout((1,), (2, 3), rewards={"r": 1.0}, reward=1.0, correct=True, behaviour_logps=(-1, -1), advantage=0.5)
    assert row.replace(prompt_ids=(9,)) == Rollout((9,), (2, 3))
    assert row.replace(completion_ids=(4,), text="x") == Rollout((1,), (4,), "x")
    assert row.replace(completion_ids=[2, 3]) == row


def test_logged_completions_are_the_rows_that_were_trained_on(tmp_path):
    def reward(completions, log_extra, **_):
        log_extra("shout", [completion.upper() for completion in completions])
        return [float(completion[0] == "y") for completion in completions]

    def edit_groups(self, groups, run):
        return [groups[1].with_rollouts([groups[1].rollouts[0], run.rollout_from_text("bb?", "yo")])]

    settings = {"log_completions": True, "output_dir": str(tmp_path), "scale_rewards": "none", "reward_funcs": reward}
    trainer_with(plugin(edit_groups=edit_groups), **settings).train()
    table = pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet").fillna("-")
    rows = table[["prompt", "completion", "reward", "advantage", "shout"]].to_numpy().tolist()
    assert rows == [["bb?", "n", 0, -0.5, "N"], ["bb?", "yo", 1, 0.5, "-"]]


def test_correctness_follows_the_named_reward_and_its_threshold():
    def graded(completions, scale, **_):
        return [scale * (completion[0] == "y") for completion in completions]

    class Judge:
        def __call__(self, completions, **_):
            return [0.7 * (len(completion) > 2) for completion in completions]

    funcs = [functools.partial(graded, scale=1), functools.partial(graded, scale=2), Judge()]
    recorder = Recorder()
    trainer_with(recorder, reward_funcs=funcs, correctness_reward="Judge", correct_threshold=0.7).train()
    rollouts = recorder.drawn[0][0].rollouts
    assert [rollout.correct for rollout in rollouts] == [True, False, True, False]
    assert rollouts[3].rewards == {"graded": 1, "graded_2": 2, "Judge": 0}
    with pytest.raises(UsageError, match="matches 2"):
        trainer_with(reward_funcs=funcs, correctness_reward="graded")


def test_an_infinite_reward_names_its_function():
    def boundless(completions, **_):
        return [math.inf] * len(completions)

    with pytest.raises(UsageError, match="'boundless' returned inf"):
        trainer_with(reward_funcs=boundless).train()


def test_equal_rewards_give_no_advantage_at_all():
    assert not weight_update(trainer_with(reward_funcs=lambda completions, **_: [0.1] * len(completions))).any()


def test_a_streamed_dataset_trains_as_an_indexed_one_does():
    data = datasets.Dataset.from_dict({"prompt": list(ROLLOUTS), "answer": ["y", "y"]})
    indexed, streamed = (
        weight_update(make_trainer(rows, ROLLOUTS, plugins=["edge-advantage"]))
        for rows in (data, data.to_iterable_dataset())
    )
    assert relative_error(streamed, indexed) == 0


def test_plugins_are_refused_with_what_they_cannot_handle():
    with pytest.raises(UsageError, match="tools"):
        trainer_with("vade", tools=[len])
    with pytest.raises(UsageError, match="images"):
        make_trainer(datasets.Dataset.from_dict({"prompt": ["a", "b"], "image": [None, None]}), plugins=["vade"])


def test_a_dataset_that_is_swapped_in_later_is_the_one_trained_on():
    recorder = Recorder()
    trainer = make_trainer(["old", "older"], ROLLOUTS, plugins=[recorder])
    trainer.train_dataset = datasets.Dataset.from_dict({"prompt": list(ROLLOUTS), "answer": ["y", "y"]})
    trainer.train()
    assert [group.prompt for group in recorder.trained[0]] == list(ROLLOUTS)


def test_a_subclass_keeps_its_own_sampler_or_is_refused():
    class LastTwo(GRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return [1] * 4 + [2] * 4

    update = weight_update(make_trainer(["unused", *ROLLOUTS], ROLLOUTS, trainer_class=LastTwo))
    assert relative_error(update, weight_update(trainer_with())) < 1e-4
    with pytest.raises(UsageError, match="_get_train_sampler"):
        trainer_with("vade", trainer_class=LastTwo)


def test_another_trl_is_refused_with_the_supported_range(monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_calculate_rewards", lambda self, batch: None)
    with pytest.raises(UsageError, match=rf"TRL {trl.__version__}.*_calculate_rewards.*>=1\.15,<1\.21"):
        trainer_with()


def test_only_the_named_plugins_are_imported_and_they_do_not_import_trl():
    code = "import sys; from trl_ext.engine.discovery import resolve; resolve(['vade']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in modules if name.startswith("trl_ext_") and "." in name] == ["trl_ext_curriculum.vade"]
    assert "trl" not in modules


def test_a_token_weight_of_zero_leaves_the_kl_penalty():
    def update(**settings):
        lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return weight_update(make_trainer(list(ROLLOUTS), ROLLOUTS, beta=0.5, peft_config=lora, **settings))

    silenced = update(plugins=[plugin(token_weights=lambda self, tokens: torch.zeros_like(tokens.logps))])
    flat = update(trainer_class=trl.GRPOTrainer, reward_funcs=lambda completions, **_: [1.0] * len(completions))
    assert relative_error(silenced, flat) < 1e-4
