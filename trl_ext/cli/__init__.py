"""The `trl-ext` command. Each subcommand is imported only when it runs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from trl_ext.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trl-ext", description="Published RL methods as plugins on TRL's GRPO trainer."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def recipe_command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Any key of the recipe can be overridden after it: --learning_rate 1e-5 --plugins vade clip-cov"
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        command.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart")
        return command

    recipe_command("train", "train from a recipe, and save the model or adapter in output_dir")
    check = recipe_command("check", "check a recipe without loading weights, and show what each plugin will do")
    check.add_argument("--offline", action="store_true", help="skip what needs the model, the data or the machine")
    plugins = commands.add_parser("plugins", help="list the installed plugins, or describe one")
    plugins.add_argument("name", metavar="NAME", nargs="?", help="show this plugin's options, paper and departures")
    plugins.add_argument("--json", action="store_true", help="print a JSON list")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, overrides = parser.parse_known_args(argv)
    if overrides and "recipe" not in options:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    options.overrides = overrides
    try:
        import_module(f"trl_ext.cli.{options.command}").run(options)
    except UsageError as error:
        print(f"trl-ext: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
