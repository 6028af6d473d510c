"""What a plugin can say that it does, so that others state their rules on that and not on its name."""

TRAITS = {
    "drops flat groups": "It leaves groups that are all right or all wrong out of the update.",
    "acts on first attempts": "It does its work only if the groups that the policy drew are trained on.",
    "retries or replaces rows": "It picks fresh rows of a group, to have them tried again or to put others there.",
    "gives rows their own loss": "It sets `Rollout.objective` on some rows, such as an expert's.",
    "ranks rewards": "It replaces each reward with a value that follows from its rank in the group.",
    "reweights advantages": "It scales or shifts advantages by something besides the rewards, such as entropy.",
    "scores subgroups": "It splits a group into parts, and adds a part's score to the advantage of each row in it.",
    "rewards spans": "It rewards or penalises parts of a completion, such as quoted spans or single steps.",
    "compares rows": "It weighs or picks a row by the others of its group, so it needs more than one row there.",
    "masks tokens": "It narrows `Rollout.mask`, so that only some tokens of a completion are trained on.",
    "corrects for the sampler": "Its loss reads `Tokens.sampler_logps`, and so does the work of TRL's vLLM correction.",
    "credits turns": "It gives each turn of an episode an advantage of its own, from `Rollout.turns`.",
    "writes single-turn answers": "It trains on rows that it generates or writes in one turn, without the tools.",
    "reads one turn": "It takes a completion for one text by the policy, and continues it or marks places in it.",
    "learns without rewards": "It gives rows a gradient whatever their rewards, so the run needs no reward function.",
    "learns from single rows": "It gives a row a gradient without a group around it, so `num_generations` may be 1.",
}
"""Each trait, with its meaning. A trait's name has spaces, which tells it from a plugin's or a hook's."""

NOT_ON_EPISODES = {
    "writes single-turn answers": "it trains on answers of one turn, which call no tool and meet no environment",
    "reads one turn": "it takes a completion for one text by the policy, without turns or tools' results",
    "shape_requests": "it changes how a completion is sampled, and TRL's loop samples each turn by itself",
}
"""The traits and hooks with which a plugin cannot be right on episodes, each with the reason."""
