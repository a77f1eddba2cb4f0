"""Prints the project's dependencies and those of the named extras, for an image's early layer."""

import sys
import tomllib
from pathlib import Path

pyproject = tomllib.loads(Path("pyproject.toml").read_text())
project = pyproject["project"]
if sys.argv[1:] == ["--build"]:
    requirements = pyproject["build-system"]["requires"]
else:
    extras = [project["optional-dependencies"][extra] for extra in sys.argv[1:]]
    requirements = [line for lines in (project["dependencies"], *extras) for line in lines]
print("\n".join(requirements))
