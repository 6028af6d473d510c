"""`trl-ext train`"""

from argparse import Namespace

from trl_ext.recipe import reading


def run(options: Namespace) -> None:
    values = reading.read(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import job, training  # TRL takes seconds to import, so the file's faults come first
    from trl_ext.recipe import launch

    values, launcher = launch.split(values)
    if launcher:
        job.prepare(values, quiet=True, processes=launcher.processes)  # a launcher would bury the message and status
        launcher.run(["train", options.recipe, *options.overrides])
    training.train(job.prepare(values, quiet=True))  # the trainer will give the plugins' warnings
