"""`trl-ext schema`"""

import json
from argparse import Namespace

from trl_ext.recipe.json_schema import build_json_schema


def run_schema(options: Namespace) -> None:
    print(json.dumps(build_json_schema(), indent=1))
