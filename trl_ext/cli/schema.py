"""`trl-ext schema`"""

import json
from argparse import Namespace

from trl_ext.recipe.json_schema import recipe_schema


def run(options: Namespace) -> None:
    print(json.dumps(recipe_schema(), indent=1))
