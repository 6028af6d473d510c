"""`trl-ext new`"""

from argparse import Namespace
from pathlib import Path

from trl_ext.scaffold import create_plugin_package


def run_new(options: Namespace) -> None:
    folder = create_plugin_package(Path(options.name), options.kind)
    print(f"Wrote the plugin {folder.name} in {folder}. There, run:\n")
    print('  pip install -e ".[test]"\n  pytest\n  trl-ext compare recipe.yaml')
