"""The chart's schema, and the plain manifest that is made from the chart."""

import json
import re
import runpy
import shutil
import tomllib

import pytest
import yaml

from support.charts import CHART, helm, template

ROOT = CHART.parents[1]
IMAGES = {"images": {"operator": "o", "shard": "s"}}


def schema_keys(schema):
    return {name: schema_keys(field) for name, field in schema.get("properties", {}).items()}


def leaves(tree, path=""):
    for name, branch in tree.items():
        if isinstance(branch, dict) and branch and name != "resources":
            yield from leaves(branch, f"{path}{name}.")
        else:
            yield path + name


def test_the_schema_the_defaults_and_the_manual_have_the_same_values():
    values = set(leaves(yaml.safe_load((CHART / "values.yaml").read_text())))
    schema = schema_keys(json.loads((CHART / "values.schema.json").read_text()))
    assert set(leaves(schema)) == values | {"global"}
    assert values <= set(re.findall(r"`([\w.]+)`", (ROOT / "docs/kubernetes.md").read_text()))


def test_a_value_of_every_kind_is_taken():
    values = {
        "images": IMAGES["images"]
        | {"gpuShard": "g:1@sha256:0", "rocmShard": "r:1", "pullPolicy": "Never", "pullSecrets": ["a.b"]},
        "gpuRuntimeClassName": "nvidia",
        "watchNamespace": "models",
        "logFormat": "json",
        "restrictions": {"sourceHosts": ["*.example.com"], "images": [], "podTemplateFields": None},
        "resources": {"limits": {"cpu": 0.5, "memory": "1G"}, "requests": None},
        "nodeSelector": {"kubernetes.io/arch": "arm64"},
        "tolerations": [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}],
        "monitoring": {"alerts": True, "labels": {"release": "x"}},
    }
    result = template(values)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 1}, "replicaCount"),
        ({"monitoring": {"podmonitor": True}}, "podmonitor"),
        ({"restrictions": {"sourceHost": []}}, "sourceHost"),
        # Each of these would otherwise allow more than was meant.
        ({"restrictions": {"sourceHosts": "example.com"}}, "sourceHosts"),
        ({"restrictions": {"images": ["a,b"]}}, "images"),
        ({"restrictions": {"hostAccess": "false"}}, "hostAccess"),
        ({"logFormat": "JSON"}, "logFormat"),
        ({"images": IMAGES["images"] | {"pullSecrets": [{"name": "a"}]}}, "pullSecrets"),
    ],
)
def test_a_mistake_is_refused_by_name(values, named):
    result = template(IMAGES | values)
    assert result.returncode and "schema" in result.stderr and named in result.stderr


def test_it_can_be_another_charts_dependency(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/layerline")
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: platform, version: 1.0.0}")
    result = template({"layerline": IMAGES, "global": {"team": "a"}}, tmp_path)
    assert "kind: Deployment" in result.stdout, result.stderr


def test_it_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version


def test_the_plain_manifest_is_fresh():
    generator = runpy.run_path(str(ROOT / "scripts/generate_manifest.py"))
    fresh = generator["TARGET"].read_text() == generator["render"](helm())  # too long for pytest to compare
    assert fresh, "run `make generate`"
