"""Prints the lowest version of each core dependency that `pyproject.toml` admits, for `make oldest` to install."""

import re
import tomllib
from pathlib import Path


def lowest_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in project["dependencies"]]


if __name__ == "__main__":
    print("\n".join(lowest_versions()))
