"""`trl-ext check`"""

from argparse import Namespace

from trl_ext.recipe import reading


def run(options: Namespace) -> None:
    values = reading.read(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import job, preview  # TRL takes seconds to import, so a fault in the file is reported first
    from trl_ext.recipe import launch

    values, launcher = launch.split(values)
    preview.show(job.prepare(values, options.offline, processes=launcher.processes if launcher else None))
    print("The recipe is valid" + (", as far as can be told without its model and data." if options.offline else "."))
