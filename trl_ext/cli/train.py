"""`trl-ext train`"""

from argparse import Namespace

from trl_ext.recipe import reading


def run_train(options: Namespace) -> None:
    values = reading.read_recipe(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import job, training  # TRL takes seconds to import, so the file's faults come first
    from trl_ext.recipe import launch

    values, launcher = launch.split_launcher(values)
    if launcher:
        job.prepare_job(
            values, quiet=True, processes=launcher.processes
        )  # a launcher would bury the message and status
        launcher.run(["train", options.recipe, *options.overrides])
    training.train_job(job.prepare_job(values, quiet=True))  # the trainer will give the plugins' warnings
