"""`trl-ext check`"""

from argparse import Namespace

from trl_ext.recipe import reading


def run_check(options: Namespace) -> None:
    values = reading.read_recipe(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import job, memory_report, preview  # TRL takes seconds to import, so the file's faults come first
    from trl_ext.recipe import launch

    values, launcher = launch.split_launcher(values)
    prepared = job.prepare_job(values, options.offline, processes=launcher.processes if launcher else None)
    preview.print_preview(prepared)
    memory_report.print_memory_estimate(prepared, launcher.settings if launcher else {})
    print("The recipe is valid" + (", as far as can be told without its model and data." if options.offline else "."))
