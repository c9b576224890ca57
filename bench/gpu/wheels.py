"""Downloads the wheels that the GPU check needs on a host with no network.

The host must have torch and transformers. This runs as a file, on any Python with pip.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

# Torch and transformers, and what they bring in versions that suit them.
ON_THE_HOST = {
    "huggingface_hub",
    "numpy",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
    "triton",
}
GLIBC_MINOR_VERSIONS = range(17, 32)  # pip matches each exactly; Ubuntu 20.04 has 2.31


def requirements() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    names = {line: re.split(r"[^\w.-]", line)[0] for line in project["dependencies"]}
    return [line for line, name in names.items() if name not in ON_THE_HOST]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gpu-wheels"))
    parser.add_argument("--python-version", default="3.12", help="The host's")
    parser.add_argument("--machine", default="x86_64", help="What `uname -m` prints there")
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*.whl")):
        parser.error(
            f"{arguments.folder} has wheels already, whose versions could clash. Empty it."
        )
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINOR_VERSIONS)]
    options = [f"--platform={tag}_{arguments.machine}" for tag in tags]
    options += [f"--python-version={arguments.python_version}", f"--dest={arguments.folder}"]
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:"]
    return subprocess.call([*pip, *options, *requirements()])


if __name__ == "__main__":
    sys.exit(main())
