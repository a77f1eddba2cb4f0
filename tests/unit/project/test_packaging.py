"""What goes into the sdist, the wheel and the images. `make installs` also compiles and runs them."""

import ast
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[3]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PACKAGES = PYPROJECT["tool"]["scikit-build"]["wheel"]["packages"]
STRAYS = [
    "kind.conf",
    "model.gguf",
    "build/a.o",
    "tests/a.py",
    f"{PACKAGES[0]}/__pycache__/a.pyc",
    "cli/a.so",
]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def build(source, call):
    script = f"from scikit_build_core.build import *; {call}"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True)


def test_the_sdist_and_its_wheel_have_every_source_and_no_stray_file(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in {package.partition("/")[0] for package in PACKAGES}:
        shutil.copytree(
            ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    sources = {path for path in files_in(checkout) if path.name != "Dockerfile"}
    modules = {Path(package).name / path for package in PACKAGES for path in files_in(checkout / package)}
    shutil.copy(ROOT / ".gitignore", checkout)
    for stray in STRAYS:
        (checkout / stray).parent.mkdir(exist_ok=True)
        (checkout / stray).touch()

    build(checkout, "build_sdist('..')")
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        sdist.extractall(tmp_path)
    unpacked = tmp_path / f"layerline-{PROJECT['version']}"
    assert files_in(unpacked) == sources | {Path("PKG-INFO")}

    build(unpacked, "build_wheel('..', {'wheel.cmake': 'false'})")
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {Path(name) for name in wheel.namelist() if ".dist-info/" not in name} == modules
    assert {".html", ".typed"} <= {path.suffix for path in modules}


def locked(dockerfile):
    """By name, the one version of each package that the image's locks and torch's script install."""
    text = (ROOT / dockerfile).read_text()
    lines = [
        line
        for lock in re.findall(r"locks/\w+\.txt", text)
        for line in (ROOT / lock).read_text().splitlines()
    ]
    if "install_torch.sh" in text:
        lines.append(
            "torch==" + re.search(r"\nversion=(\S+)", (ROOT / "scripts/install_torch.sh").read_text())[1]
        )
    versions = {}
    for line in lines:
        if not line.startswith("#"):
            pin = re.fullmatch(r"([\w-]+)==([\w.]+)( ; .*)?", line)
            assert pin, f"{line} is no exact version"
            assert versions.setdefault(pin[1], pin[2]) == pin[2]
    return versions


@pytest.mark.parametrize(
    ("dockerfile", "extra"), [("operator/Dockerfile", "operator"), ("shard_image/Dockerfile", "shard")]
)
def test_an_images_locks_meet_its_requirements(dockerfile, extra):
    versions = locked(dockerfile)
    needed = (
        PYPROJECT["build-system"]["requires"]
        + PROJECT["dependencies"]
        + PROJECT["optional-dependencies"][extra]
    )
    for requirement in map(Requirement, needed):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"run `make lock` for {requirement}"


def imported_packages(folder):
    nodes = [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules}


def test_every_package_that_the_source_imports_is_declared():
    extras = PROJECT["optional-dependencies"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for line in PROJECT["dependencies"] + extras["operator"] + extras["shard"]
    }
    # The CUDA build of torch brings the one version of Triton that it works with.
    provided = {*sys.stdlib_module_names, *(Path(package).name for package in PACKAGES), "triton"}
    imported = {name for package in PACKAGES for name in imported_packages(ROOT / package)} - provided
    distributions = packages_distributions()
    assert {
        name for name in imported if declared.isdisjoint(map(canonicalize_name, distributions[name]))
    } == set()
