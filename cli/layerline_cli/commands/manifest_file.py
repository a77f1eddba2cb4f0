"""Reads the InferenceClusters in a file that one would give to kubectl."""

from pathlib import Path
from typing import Any

import yaml

from layerline.errors import LayerlineError
from layerline.spec.cluster import GROUP, KIND, VERSION, InferenceClusterSpec, parse_spec
from layerline_cli.local.config import read_text, syntax_error

_API_VERSION = f"{GROUP}/{VERSION}"


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses duplicate keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys, as when a `---` is forgotten."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def read_specs(file: Path) -> list[InferenceClusterSpec]:
    """Returns each InferenceCluster's spec, also from a List, and passes over objects of other kinds."""
    objects: list[object] = []
    for document in _documents(file):
        items = document.get("items") if isinstance(document, dict) else None
        objects += items if isinstance(items, list) else [document]
    resources = [body for body in objects if isinstance(body, dict) and body.get("kind") == KIND]
    if not resources:
        raise LayerlineError("InvalidSpec", f"{file} has no {KIND}")
    return [
        _spec_of(body, f"{file}, {KIND} #{number}" if len(resources) > 1 else str(file))
        for number, body in enumerate(resources, 1)
    ]


def _documents(file: Path) -> list[object]:
    text = read_text(file)
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = text.count("\n", 0, error.problem_mark.index) + 1 if error.problem_mark else None
        raise syntax_error(file, "YAML", str(error.problem), text, line) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise syntax_error(file, "YAML", str(error).partition("\n")[0], text, None) from None


def _spec_of(resource: dict[str, Any], place: str) -> InferenceClusterSpec:
    if resource.get("apiVersion", _API_VERSION) != _API_VERSION:
        raise LayerlineError("InvalidSpec", f"{place}: apiVersion must be {_API_VERSION}")
    try:
        return parse_spec(resource.get("spec"))
    except LayerlineError as error:
        raise LayerlineError(error.reason, f"{place}: {error}") from None
