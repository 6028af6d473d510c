"""Gathers the wheels that `tools/gpu.sh` installs on a machine without a network.

They are the project's dependencies at the versions that are installed here, less torch and its large companions.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
KIT = ROOT / ".gpu-kit"
ON_THE_MACHINE = {"numpy", "pandas", "pyarrow", "scipy", "sympy", "torch", "triton"}
"""These, and whatever only they need, are left out."""
MOST_MEBIBYTES = 60
"""Leaves room for the source within a transfer of 64 MiB."""


def pins(python: str) -> list[str]:
    """`name==version` of all that the project and its GPU tests need under that version of Python, on Linux."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    target = {"python_version": python, "python_full_version": f"{python}.0"}
    target |= {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    waiting = [(line, "") for line in (*project["dependencies"], "pytest", "pytest-xdist")]
    seen = set()
    while waiting:
        line, asked_by_extra = waiting.pop()
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate(target | {"extra": asked_by_extra})
        if name in ON_THE_MACHINE or not applies:
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(needed, extra) for needed in distribution(name).requires or ()]
    return sorted({f"{name}=={distribution(name).version}" for name, _ in seen})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_kit", description=__doc__)
    parser.add_argument("python", help="the version of Python on the GPU machine, such as 3.12")
    python = ".".join(parser.parse_args().python.split(".")[:2])

    wanted, pip = pins(python), [sys.executable, "-m", "pip", "--quiet"]
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 32))]
    target = ["--python-version", python, *(f"--platform={platform}_x86_64" for platform in platforms)]
    shutil.rmtree(KIT, ignore_errors=True)  # two versions of one package would stop the installation
    download = [*pip, "download", "--no-deps", "--only-binary=:all:", *target, "--dest", str(KIT), *wanted]
    build = [*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", str(KIT), str(ROOT)]
    for command in (download, build):
        if subprocess.run(command).returncode:
            shutil.rmtree(KIT, ignore_errors=True)
            sys.exit(f"pip could not gather the kit for Python {python}.")

    wheels = list(KIT.glob("*.whl"))
    size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{KIT.name}/ holds {len(wheels)} wheels for Python {python} on x86-64 Linux, in {size:.0f} MiB.")
    if size > MOST_MEBIBYTES:
        sys.exit(f"That is over {MOST_MEBIBYTES} MiB. Name a large package that the machine has in ON_THE_MACHINE.")


if __name__ == "__main__":
    main()
