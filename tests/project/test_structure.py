"""Rules on the source that import-linter cannot state."""

import ast
import re
from pathlib import Path

import grimp
import trl

from trl_ext.testing import make_trainer

ROOT = Path(__file__).parents[2]
BACKEND, TRAINER = ROOT / "trl_ext/backend", ROOT / "trl_ext/trainer.py"
SOURCES = sorted([*ROOT.glob("trl_ext/**/*.py"), *ROOT.glob("plugins/*/trl_ext_*/*.py")])
OUTSIDE_THE_BACKEND = [path for path in SOURCES if BACKEND not in path.parents and path != TRAINER]
OUR_OWN = ("self",)  # our classes have names such as `_tokenizer` too


def private_names_of_trl():

    trainer = make_trainer(["a?"], {"a?": ["yes", "no"]}, trainer_class=trl.GRPOTrainer)
    assert type(trainer) is trl.GRPOTrainer
    return {name for name in dir(trainer) if re.match("_[a-z]", name)} - {"_testing_scratch"}  # the test kit's own


def reaches(source, private):
    """Where the code takes one of these names from another object, or passes it as a keyword or a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in OUR_OWN:
            name = node.attr
        elif isinstance(node, ast.keyword):
            name = node.arg
        elif isinstance(node, ast.Call) and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            name = node.args[1].value
        else:
            continue
        if name in private:
            yield f"line {node.lineno}: {name}"


def test_only_the_backend_names_anything_private_in_the_trainer():
    private = private_names_of_trl()
    for code in ["trainer._step += 1", "patched(trainer, _step=0)", "getattr(self.trainer, '_step')"]:
        assert list(reaches(code, private))
    found = {path.name: places for path in OUTSIDE_THE_BACKEND if (places := list(reaches(path.read_text(), private)))}
    assert found == {}


def test_the_core_reads_no_source_text():
    core = [path for path in SOURCES if ROOT / "trl_ext" in path.parents]
    assert TRAINER in core
    assert [path.name for path in core if "inspect.getsource" in path.read_text()] == []


def test_no_module_imports_itself_by_way_of_others():
    """Imports for type checking count too."""
    graph = grimp.build_graph("trl_ext", cache_dir=None)
    circles = {
        " -> ".join([module, *chain])
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if (chain := graph.find_shortest_chain(imported, module))
    }
    assert circles == set()
