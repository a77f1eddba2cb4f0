"""Manifests as people save them, for `layerline plan -f`."""

import json
import textwrap
from pathlib import Path

import pytest
import yaml

from layerline.errors import LayerlineError
from layerline_cli.commands.manifest_file import read_specs

EXAMPLE = Path(__file__).parents[4] / "examples/smol.yaml"
TEXT = EXAMPLE.read_text()
SERVICE = "apiVersion: v1\nkind: Service\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "ic.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_specs(tmp_path / "ic.yaml")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        f"---\n# Source: a chart\n---\n{SERVICE}---\n{TEXT}---\n",
        "apiVersion: v1\nkind: List\nitems:\n-\n" + textwrap.indent(TEXT, "  "),
        json.dumps(yaml.safe_load(TEXT), indent=4),
        TEXT.replace("- {name: big", "- &big {name: big").replace("{name: small", "{<<: *big, name: small"),
    ],
    ids=["notepad", "helm", "list", "json", "merge"],
)
def test_it_reads_the_same(read, content):
    assert read(content) == read_specs(EXAMPLE)


def test_each_resource_of_several_is_read(read):
    specs = read(f"{TEXT}---\n{TEXT.replace('360M', '135M')}")
    assert [spec.model.uri.split("-")[1] for spec in specs] == ["360M", "135M"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (TEXT.replace("  model:", "\tmodel:"), r"line 7 is '\tmodel:'"),
        (TEXT.replace("kind: ", "kind:\xa0"), "line 3 has a no-break space"),
        (f"```yaml\n{TEXT}```", "line 1 is '```yaml'"),
        (TEXT + TEXT, "apiVersion is given twice; line 13"),
        (TEXT + "\0", "unacceptable character"),
        ("- " * 10_000, "not valid YAML"),
        (TEXT.replace("v1alpha1", "v1"), "apiVersion must be layerline.dev/v1alpha1"),
        (f"{TEXT}---\n{TEXT.replace('shards', 'shard')}", "ic.yaml, InferenceCluster #2: spec.shards"),
        (TEXT.replace("768Mi", "4GB"), "memory: '4GB' is not a Kubernetes quantity"),
        (TEXT.replace("768Mi", "4G, cpu: 1.5"), 'cpu: Kubernetes takes a fraction only in quotes: "1.5"'),
        (TEXT + "  limits: {max_total_tokens: 64}", "spec.limits.max_total_tokens"),
        (SERVICE, "has no InferenceCluster"),
        ("", "has no InferenceCluster"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) or len(value) > 50 else ascii(value),
)
def test_a_bad_file_names_its_cause_on_one_line(read, content, message):
    with pytest.raises(LayerlineError) as caught:
        read(content)
    assert message in str(caught.value) and "\n" not in str(caught.value)
