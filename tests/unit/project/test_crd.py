import runpy
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
GENERATOR = runpy.run_path(str(ROOT / "scripts/generate_crd.py"))


def fields(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field.get("items", field), f"{path}.{name}")


@pytest.fixture(scope="module")
def version():
    return yaml.safe_load(GENERATOR["render"]())["spec"]["versions"][0]


@pytest.fixture(scope="module")
def schema(version):
    found = fields(version["schema"]["openAPIV3Schema"])
    return {path: field for path, field in found if path.startswith((".spec", ".status"))}


@pytest.mark.parametrize("path", GENERATOR["TARGETS"], ids=lambda path: str(path.parent.relative_to(ROOT)))
def test_the_committed_copy_is_fresh(path):
    assert path.read_text() == GENERATOR["render"](), "run `make generate`"


def test_every_field_is_described_and_only_replicas_has_a_stored_default(schema):
    assert ".spec.shards.tolerations.key" in schema
    assert [path for path, field in schema.items() if not field.get("description") or "default" in field] == [
        ".spec.replicas"
    ]


def test_every_list_in_the_spec_is_bounded(schema):
    lists = {path: field for path, field in schema.items() if field.get("type") == "array"}
    assert [
        path for path, field in lists.items() if path.startswith(".spec") and "maxItems" not in field
    ] == []


def test_the_printer_columns_name_fields_that_exist(version, schema):
    paths = {column["jsonPath"].partition("[")[0] for column in version["additionalPrinterColumns"]}
    assert paths - schema.keys() == {".metadata.creationTimestamp"}


def test_the_scale_subresource_names_fields_that_exist(version, schema):
    types = [schema[path]["type"] for path in version["subresources"]["scale"].values()]
    assert types == ["integer", "integer", "string"]


def test_the_reference_is_fresh():
    assert GENERATOR["REFERENCE"].read_text() == GENERATOR["render_reference"](), "run `make generate`"
