"""Prints the lowest version that pyproject.toml allows of each dependency, as pins for pip."""

import tomllib
from pathlib import Path


def requirements():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    return [*project["dependencies"], *(each for extra in extras for each in extra)]


def lowest(requirement):
    name, bound = requirement.partition(",")[0].split(">=")
    return f"{name}=={bound}"


if __name__ == "__main__":
    print(*map(lowest, requirements()), sep="\n")
