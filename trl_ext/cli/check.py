"""`trl-ext check`"""

from argparse import Namespace

from trl_ext.engine.hooks import HOOKS
from trl_ext.recipe import reading
from trl_ext.terminal import print_table


def run(options: Namespace) -> None:
    values = reading.read(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import job  # TRL takes seconds to import, so a fault in the file is reported first
    from trl_ext.recipe import launch

    values, launcher = launch.split(values)
    ready = job.prepare(values, options.offline, processes=launcher.processes if launcher else None)
    pipeline, args = ready.pipeline, ready.args
    size = "" if pipeline.size is None else f", out of {pipeline.size:,}"
    print(f"Model: {ready.model.model_name_or_path}{' with LoRA' if ready.model.use_peft else ''}")
    print(f"Batch: {pipeline.batch_prompts} prompts{size}, with {args.num_generations} rollouts each")
    stages = [(hook, ", ".join(owners)) for hook in HOOKS[1:-1] if (owners := pipeline.hooks.owners(hook))]
    if stages:
        print_table(("stage", "plugins, in order"), stages)
    extra = [f"{name}: {needs.cost}" for name, needs in pipeline.needs.items() if needs.cost]
    print("Extra generation and passes:", *extra or ["none"], sep="\n  " if extra else " ")
    print("The recipe is valid" + (", as far as can be told without its model and data." if options.offline else "."))
