"""The wheel, built from the sdist, and a family on top of it. Dependencies come from the running environment."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_one_wheel_holds_everything_and_a_family_installs_over_it(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    for project in (ROOT, ROOT / "plugins" / "entropy"):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--quiet"]
    run(*pip, "install", "--no-deps", "--no-index", *tmp_path.glob("dist/trl_ext-*.whl"))
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "zz_dependencies.pth").write_text(site.getsitepackages()[0])

    def home_of_family():
        return Path(run(python, "-c", "import trl_ext_entropy as e; print(e.__path__[0])").strip()).parent

    assert home_of_family() == packages / "trl_ext" / "_bundled"
    assert str(packages) in run(
        python, "-c", "from trl_ext.recipe.loader import shipped_recipes; print(shipped_recipes()['quickstart'])"
    )
    run(*pip, "install", "--no-deps", "--no-index", *tmp_path.glob("dist/trl_ext_entropy-*.whl"))
    assert home_of_family() == packages
    listed = json.loads(run(python.with_name("trl-ext"), "plugins", "--json"))
    assert [entry["name"] for entry in listed if "options" in entry].count("clip-cov") == 1
    run(*pip, "uninstall", "--yes", "trl-ext-entropy")
    assert home_of_family() == packages / "trl_ext" / "_bundled"
