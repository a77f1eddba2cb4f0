"""The links, paths, Python names and layers in the manual are those of the repository."""

import re
import tomllib
from fnmatch import fnmatchcase

import pytest

from support.manual import ROOT, blocks

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
]
PACKAGES = ("core", "operator", "coordinator", "shard_image", "cli")
PROJECT_FOLDERS = (".ci", ".github", "bench", "charts", "crds", "deploy", "docs", "examples", "locks")
FOLDERS = (*PACKAGES, *PROJECT_FOLDERS, "scripts", "tests")
FILES = [
    path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and path.suffix != ".so"
]
# Every way to name a file or a folder by the end of its path. A folder ends in a slash.
PATH_ENDS = {
    "/".join(parts[start:end]) + ("/" if end < len(parts) else "")
    for parts in (path.relative_to(ROOT).parts for path in FILES)
    for end in range(1, len(parts) + 1)
    for start in range(end)
}
NOT_IN_THE_REPOSITORY = {"isa_NAME.h", "v1/digests/", "v1/downloads/", "vocab/"}
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`([^`\n]+)`")


def prose_of(page):
    return CODE_BLOCK.sub("", (ROOT / page).read_text())


def anchors_of(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = (ROOT / page).parent / name if name else ROOT / page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def paths_cited_by(page):
    """Paths from the root in any code, and source files and folders that are named in a sentence."""
    spans = CODE_SPAN.findall(prose_of(page))
    code = " ".join([*spans, *CODE_BLOCK.findall((ROOT / page).read_text())])
    words = re.findall(r"[\w.*:/-]+", code)
    from_root = [word for word in words if "/" in word and word.split("/")[0] in FOLDERS]
    in_a_sentence = [span for span in spans if re.fullmatch(r"\w[\w*/]*(\.(py|h|cpp|cmake|proto)|/)", span)]
    return {*from_root, *in_a_sentence}


def exists(path):
    if "*" in path:
        return any(fnmatchcase(end, path) for end in PATH_ENDS)
    return path in PATH_ENDS or f"{path}/" in PATH_ENDS


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", CODE_SPAN.sub("", prose_of(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_that_it_cites_exist(page):
    assert sorted(path for path in paths_cited_by(page) - NOT_IN_THE_REPOSITORY if not exists(path)) == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_classes_that_it_cites_exist(page):
    source = "".join(
        path.read_text()
        for path in FILES
        if path.suffix in (".py", ".pyi") and path.relative_to(ROOT).parts[0] in PACKAGES
    )
    # A name that is no class must be a string of the source, such as a reason.
    known = {*re.findall(r"\b(?:class|def) (\w+)", source), *re.findall(r'"(\w+)"', source)}
    cited = re.findall(r"`([A-Z]+[a-z][A-Za-z]*)(?:\.(\w+))?`", prose_of(page))
    assert cited
    assert {name for names in cited for name in names if name} - known == set()


def test_the_example_of_an_architecture_is_the_real_one():
    (example,) = blocks("CONTRIBUTING.md", "python")
    assert example in (ROOT / "core/layerline/models/architectures/qwen.py").read_text()


def test_the_architecture_gives_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    enforced = {
        (package, number, name.strip())
        for contract in contracts
        for package in contract.get("containers", ())
        for number, layer in enumerate(contract["layers"], start=1)
        for name in layer.split("|")
    }
    tables = re.findall(r"^### `(\w+)`\n\n((?:\|.*\n)+)", prose_of("docs/architecture.md"), re.MULTILINE)
    documented = {
        (package, int(number), name)
        for package, table in tables
        for number, cell in re.findall(r"^\| (\d+) \|(.*?)\|", table, re.MULTILINE)
        for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)
    }
    assert enforced
    assert documented == enforced


def test_the_pages_that_the_source_names_exist():
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in [*FILES, ROOT / "Makefile", ROOT / "pyproject.toml"]
        if path.suffix != ".md"
        for link in re.findall(
            r"(?<![\w/])((?:docs/[\w-]+|CONTRIBUTING)\.md(?:#[\w-]+)?)", path.read_text(errors="replace")
        )
    }
    assert named
    assert sorted(pair for pair in named if not leads_somewhere("README.md", pair[1])) == []
