"""Compute as Teacher: a frozen model merges a group's rollouts into a reference that they are scored against."""

from itertools import islice
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run, UsageError, prompts
from trl_ext.critics import AnyCritic, Attempt
from trl_ext.rewards import marked_answer, math_answer
from trl_ext_judges.drift import DRIFT_COST, drift_models, find_drifted
from trl_ext_judges.judging import all_tagged, approval, check_judge

_SYNTHESIS = (
    "Here are several responses to one task.\n\n{response}\n\n"
    "Write one response that keeps what they get right, fills their gaps and settles their conflicts. The majority may "
    "be wrong. If the task has a final answer, end with it in \\boxed{{}}."
)
_RUBRIC = (
    "A reference response:\n{response}\n\n"
    "Write at least {count} criteria that a response as good as this one meets. Each must be a statement that can be "
    "checked with yes or no, without the reference. Put each inside its own <criterion></criterion>."
)
_RULING = (
    "A response:\n{response}\n\nA criterion:\n{criterion}\n\n"
    "Does the response meet the criterion? Reply with yes or no inside <verdict></verdict>."
)
_Scores = list[float | None]
_DRIFTED_SCORE = -1.0
"""Lower than any other score, so that drifted rollouts are penalised even if they agree with the synthesis."""


class ComputeAsTeacher(Plugin):
    """Rewards each rollout for agreeing with a synthesis of its group, so that no answers are needed."""

    paper = "Compute as Teacher, arXiv 2509.14234"
    sourcing = "second-hand: the abstract and a third party's notes. No code of the authors was found"
    departures = (
        "The requests are our own wording. The default anchor decodes greedily, and is also the judge. The authors' "
        "judge is GPT-4o.",
        "A group without a usable synthesis or rubric is not trained on. The authors do not cover that case.",
        "If the run has reward functions, their total is added.",
        "A rollout that has drifted from the initial policy by more than max_drift gets −1. The paper has only a KL "
        "penalty.",
    )

    mode: Literal["answer", "rubric"] = "answer"
    """Whether to reward matching the synthesis's final answer, or meeting the criteria derived from it."""
    anchor: AnyCritic = Field("initial", validate_default=True)
    """The model that writes the syntheses and the rubrics. The default is the initial policy."""
    judge: AnyCritic | None = None
    """The model that decides whether a `response` meets a `criterion`. The default is the anchor."""
    min_criteria: int = Field(5, ge=1)
    """m: a rubric with fewer criteria than this counts as a failure."""
    template: Annotated[str, prompts.fields("response", optional=("question",))] = _SYNTHESIS
    """The request for a synthesis, with all the rollouts as {response}. The paper leaves {question} out."""
    rubric_template: Annotated[str, prompts.fields("response", optional=("question", "count"))] = _RUBRIC
    """The request for a rubric, with the synthesis as {response}."""
    judge_template: Annotated[str, prompts.fields("response", "criterion", optional=("question",))] = _RULING
    """The request to the judge."""
    max_drift: float | None = Field(0.5, gt=0)
    """A rollout gets −1 if its token mean of log π − log π₀ is above this. None follows the paper."""

    def setup(self, run: Run) -> Needs:
        check_judge(self.anchor, run)
        if self.judge is not None:
            if self.mode == "answer":
                raise UsageError("`judge` is only used for rubrics. Set `mode: rubric`, or remove `judge`.")
            check_judge(self.judge, run)
        run.explain_idle("the anchor never wrote a usable synthesis")
        too_early = (
            "{other} would drop groups for having equal rewards before the synthesis has scored them. Remove one."
        )
        cost = "a synthesis of each group"
        if self.mode == "rubric":
            cost += ", a rubric, and a judge call for each rollout and criterion"
        return Needs(
            traits=("acts on first attempts", "compares rows", "learns without rewards"),
            conflicts={"keep_group": too_early, "drops flat groups": too_early},
            total_reward=True,
            models=drift_models(self.max_drift),
            cost=cost + (DRIFT_COST if self.max_drift else ""),
        )

    def shape_rewards(self, groups: list[Group], run: Run) -> list[Group]:
        due = [group for group in groups if group.drawn]
        scores = iter(self._by_answers(due, run) if self.mode == "answer" else self._by_rubrics(due, run))
        drifted = iter(find_drifted([row for group in due for row in group.rollouts], self.max_drift, run))

        def rewarded(group: Group) -> Group:
            pairs = zip(next(scores), islice(drifted, len(group.rollouts)), strict=True)
            own = [_DRIFTED_SCORE if has_drifted and score is not None else score for score, has_drifted in pairs]
            return _rewarded(group, own, run)

        return [rewarded(group) if group.drawn else group for group in groups]

    def _synthesis_request(self, group: Group, run: Run) -> Attempt:
        texts = [f"Response {n}:\n{prompts.transcript(run, group, row)}" for n, row in enumerate(group.drawn, 1)]
        return Attempt(group, group.drawn[0], False, self.template, response="\n\n".join(texts))

    def _by_answers(self, groups: list[Group], run: Run) -> list[_Scores]:
        """Score each rollout 1 if its final answer equals the one in its group's synthesis, and otherwise 0."""
        answers = self.anchor.rulings([self._synthesis_request(group, run) for group in groups], _read_answer, run)

        def compare() -> list[_Scores]:
            pairs = zip(groups, answers, strict=True)
            return [[_agreement(row, answer, run) for row in group.rollouts] for group, answer in pairs]

        return run.once(compare)  # a comparison can time out, and all ranks need the same result

    def _by_rubrics(self, groups: list[Group], run: Run) -> list[_Scores]:
        """Score each rollout by the fraction of criteria that it meets, or None if the judge failed on any."""
        rubrics = self._rubrics(groups, run)
        attempts = [
            Attempt(group, row, False, self.judge_template, extra={"criterion": criterion})
            for group, rubric in zip(groups, rubrics, strict=True)
            for row in group.rollouts
            for criterion in rubric
        ]
        rulings = iter((self.judge or self.anchor).rulings(attempts, lambda reply, _: approval(reply), run))

        def share_met(rubric: list[str]) -> float | None:
            known = [ruling for ruling in islice(rulings, len(rubric)) if ruling is not None]
            return fmean(known) if known and len(known) == len(rubric) else None

        return [[share_met(rubric) for _ in group.rollouts] for group, rubric in zip(groups, rubrics, strict=True)]

    def _rubrics(self, groups: list[Group], run: Run) -> list[list[str]]:
        """Return each group's criteria. The list is empty if its synthesis or rubric failed."""
        requests = [self._synthesis_request(group, run) for group in groups]
        syntheses = self.anchor.rulings(requests, lambda reply, _: reply, run)
        extra = {"count": str(self.min_criteria)}
        asked = [
            Attempt(group, group.drawn[0], False, self.rubric_template, response=synthesis, extra=extra)
            for group, synthesis in zip(groups, syntheses, strict=True)
            if synthesis
        ]
        rubrics = (rubric or [] for rubric in self.anchor.rulings(asked, self._read_rubric, run))
        return [next(rubrics) if synthesis else [] for synthesis in syntheses]

    def _read_rubric(self, reply: str, _: Attempt) -> list[str]:
        criteria = list(dict.fromkeys(all_tagged(reply, "criterion")))
        if len(criteria) < self.min_criteria:
            raise ValueError(f"its rubric has {len(criteria)} criteria, and min_criteria is {self.min_criteria}")
        return criteria


def _read_answer(reply: str, _: Attempt) -> str:
    answer = marked_answer(reply)
    if not answer:
        raise ValueError("its synthesis marks no final answer, as with \\boxed{}")
    return answer


def _agreement(row: Rollout, answer: str | None, run: Run) -> float | None:
    if answer is None:
        return None
    end_of_prompt = run.decode(row.prompt_ids[-8:])  # it may open <think>, where answers do not count
    return math_answer([prompts.last_turn(run, row)], [answer], prompts=[end_of_prompt])[0]


def _rewarded(group: Group, scores: _Scores, run: Run) -> Group:
    """Add the scores to the group's rewards. A rollout without a score is left out of the baseline and the loss."""
    is_labelled, rows = bool(group.total_rewards), []
    for row, score in zip(group.rollouts, scores, strict=True):
        if row.advantage is not None or (is_labelled and row.reward is None):
            rows.append(row)
        elif score is None:
            rows.append(row.replace(reward=None))
        else:
            run.log("reward", score)
            run.count("rows_rewarded", 1)
            rows.append(row.replace(reward=(row.reward or 0.0) + score))
    return group.with_rollouts(rows)
