"""`trl-ext new`"""

from argparse import Namespace
from pathlib import Path

from trl_ext.scaffold import write


def run(options: Namespace) -> None:
    folder = write(Path(options.name), options.kind)
    print(f"Wrote the plugin {folder.name} in {folder}. There, run:\n")
    print('  pip install -e ".[test]"\n  pytest\n  trl-ext compare recipe.yaml')
