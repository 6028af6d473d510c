"""The manual's code runs, and its generated pages are fresh."""

import re
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tools.pages import pages
from trl_ext.pipeline.hooks import HOOKS, implemented_hooks
from trl_ext.recipe import parsing
from trl_ext.recipe.validation import build_json_schema
from trl_ext.testing import check_plugin
from trl_ext.testing.advisories import ADVISORIES

ROOT = Path(__file__).parents[2]
EXAMPLES = runpy.run_path(str(ROOT / "examples" / "hooks.py"))["EXAMPLES"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page):
    """Each fenced block's language, file name and text."""
    return re.findall(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```', page.read_text(encoding="utf-8"))


def test_generated_pages_are_fresh():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale; run `make format`"


def test_each_hook_has_an_example_that_uses_it():
    assert [hook for hook, example in EXAMPLES.items() if hook in implemented_hooks(example)] == list(HOOKS)


@pytest.mark.parametrize("example", dict.fromkeys(EXAMPLES.values()), ids=lambda example: example.__name__)
def test_an_example_conforms(example, request):
    quick = ("deterministic", "resumes", "odd_groups", "micro_batches", "two_ranks", *ADVISORIES)
    check_plugin(example(), skip=() if request.config.getoption("all") else quick)


def test_the_code_and_the_recipes_in_the_pages(subtests):
    validator = Draft202012Validator(build_json_schema())
    for page in set(PAGES) - {TUTORIAL}:
        names = {"__name__": __name__}
        for language, _, text in blocks(page):
            with subtests.test(f"{page.name}: {text[:40]}"):
                if language == "python":
                    exec(text, names)
                elif language == "yaml":
                    validator.validate(parsing.parse_yaml(text, page.name))


@pytest.mark.slow
def test_the_tutorial_from_top_to_bottom(shell):
    steps = [
        f"cat > {file} <<'END'\n{text}END" if file else text
        for language, file, text in blocks(TUTORIAL)
        if language in ("python", "sh")
    ]
    output = shell("\n".join(steps))
    for expected in ("rollouts rescaled", "Favours the shorter", "3 passed", "report.html"):
        assert expected in output
