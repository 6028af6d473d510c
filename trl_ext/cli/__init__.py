"""The `trl-ext` command line. The code of a command is imported only when it runs, so that `--help` loads no torch."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from trl_ext.errors import ServerError, UsageError
from trl_ext.scaffold import KINDS
from trl_ext.utils.text import print_traceback


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trl-ext", description="Published RL methods as plugins on TRL's GRPO trainer."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def recipe_command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Any key of a recipe may follow, or stand alone: --learning_rate 1e-5 --plugins vade clip-cov"
        description = f"{summary}. RECIPE is a YAML file, or a shipped recipe such as quickstart."
        usage = "%(prog)s [RECIPE | --config RECIPE] [options] [--KEY VALUE ...]"
        command = commands.add_parser(
            name, help=summary, usage=usage, description=description, epilog=epilog, allow_abbrev=False
        )
        # RECIPE is not declared, since argparse would take the value of an override for it. See `_take_recipe`.
        command.add_argument("--config", metavar="RECIPE", help="the recipe, as `trl grpo` takes it")
        command.set_defaults(recipe=None)
        return command

    def model_command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Any key of a recipe may follow: --temperature 0.7 --eval_samples 16 --eval_by difficulty"
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        command.add_argument("model", metavar="RUN_OR_MODEL", help="a run folder, a checkpoint, an adapter or a model")
        command.add_argument("--recipe", help="the recipe for the data and rewards (default: the run's recipe)")
        return command

    recipe_command("train", "train from a recipe, and save the model or adapter in output_dir")
    check = recipe_command("check", "check a recipe without loading weights, and show what each plugin will do")
    check.add_argument("--offline", action="store_true", help="skip what needs the model, the data or the machine")
    evaluate = model_command("eval", "measure held-out pass@k and mean rewards, with confidence intervals")
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    compare = recipe_command(
        "compare", "train variants of a recipe over several seeds and compare them, or compare finished runs"
    )
    compare.add_argument(
        "--against",
        nargs="+",
        default=[],
        metavar="SET",
        help="what to compare the recipe with (default: plain GRPO). Each SET is a list of plugins that replaces the "
        "recipe's, such as vade,replay or 'clip-cov: {ratio: 1e-3}'; the word none; one setting, such as "
        "learning_rate=1e-5; or another recipe's .yaml file",
    )
    compare.add_argument(
        "--seeds",
        type=int,
        default=5,
        metavar="N",
        help="the number of seeds, counting up from the recipe's (default: 5)",
    )
    compare.add_argument("--jobs", type=int, default=1, metavar="N", help="runs to train at the same time (default: 1)")
    diagnose = commands.add_parser("diagnose", help="say what is wrong with a run, finished or live, and what to try")
    diagnose.add_argument("run", metavar="RUN", help="an output_dir, of trl-ext or of TRL; or a trainer_state.json")
    diagnose.add_argument("--json", action="store_true", help="print a JSON list of the findings")
    report = commands.add_parser("report", help="write one HTML page about runs or a comparison")
    report.add_argument("runs", metavar="RUN", nargs="+", help="what diagnose takes, or folders of runs")
    report.add_argument(
        "-o", "--output", metavar="FILE", help="the page to write (default: report.html in the first RUN)"
    )
    for command in (compare, report):
        command.add_argument(
            "--by",
            metavar="MEASURE",
            help="the held-out measure to compare: pass@K, reward or rewards/NAME (default: pass@1, or reward if the "
            "correctness reward is not binary)",
        )
    collect = model_command("collect", "sample a model over a dataset, and keep its correct solutions")
    collect.add_argument("-o", "--output", required=True, metavar="FILE", help="the dataset to write, as .jsonl")
    collect.add_argument(
        "--samples", type=int, default=16, metavar="N", help="completions to sample for each prompt (default: 16)"
    )
    collect.add_argument(
        "--min_correct",
        type=int,
        default=1,
        metavar="N",
        help="keep no solutions of a prompt with fewer than N correct completions (default: 1)",
    )
    collect.add_argument(
        "--max_correct",
        type=int,
        metavar="N",
        help="keep no solutions of a prompt with more than N correct completions, so that only hard prompts "
        "get solutions (default: no limit)",
    )
    collect.add_argument(
        "--keep", type=int, metavar="N", help="keep at most N distinct solutions of each prompt (default: all)"
    )
    collect.add_argument(
        "--column",
        default="solution",
        help="the column for the solutions, which replaces any column of that name (default: solution)",
    )
    collect.add_argument(
        "--drop_unsolved", action="store_true", help="leave out the prompts that end up without a solution"
    )
    plugins = commands.add_parser("plugins", help="list the installed plugins, or describe one")
    plugins.add_argument("name", metavar="NAME", nargs="?", help="show this plugin's options, paper and departures")
    plugins.add_argument("--json", action="store_true", help="print a JSON list")
    new = commands.add_parser("new", help="write an installable plugin package, with its tests, in a new folder")
    new.add_argument("name", metavar="NAME", help="the plugin's name, and the folder's, such as my-method")
    new.add_argument("--kind", choices=KINDS, default=KINDS[0], help="the example to start from (default: %(default)s)")
    commands.add_parser("schema", help="print the JSON Schema of recipes, with the installed plugins' options")
    return parser


def _take_recipe(options: argparse.Namespace) -> None:
    """Set `options.recipe` from `--config`, or from the first word that argparse left over. It may stay None."""
    words = options.overrides
    given = words.pop(0) if words and not words[0].startswith("--") else None
    if given and options.config:
        raise UsageError(f"Both {given} and --config {options.config} name a recipe. Keep one.")
    options.recipe = given or options.config
    if options.recipe is None and not words:
        raise UsageError(f"Name a recipe, as in `trl-ext {options.command} quickstart`, or give its keys as flags.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for bad input, 130 for Ctrl-C, and 141 for a closed pipe."""
    sys.excepthook = print_traceback
    parser = _parser()
    options, overrides = parser.parse_known_args(argv)
    if overrides and "recipe" not in options:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    options.overrides = overrides
    try:
        if "config" in options:
            _take_recipe(options)
        module = import_module("trl_ext.cli.compare" if options.command == "compare" else "trl_ext.cli.commands")
        getattr(module, f"run_{options.command}")(options)
    except (UsageError, ServerError) as error:
        print(f"trl-ext: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
