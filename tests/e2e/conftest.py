import contextlib
import json
import os

import pytest

from e2e.harness.kubectl import CommandFailed, get, kubectl
from e2e.harness.resource import Resource
from e2e.harness.site import ON_TESTBED, OPERATOR, Site
from support.requirements import missing

# Two clusters take files as they fall free. With the longest first, they end together.
LONGEST_FILES = (
    "test_faults",
    "test_bad_input",
    "test_upgrades",
    "test_serving",
    "test_replicas",
    "test_images",
)


def pytest_collection_modifyitems(items):
    rank = {name: index for index, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="session")
def site():
    if not (ON_TESTBED or os.environ.get("LAYERLINE_E2E_SHARD_IMAGE")):
        missing("a cluster with the images: run `make e2e`")
    site = Site()
    try:
        site.set_up()
        yield site
    finally:
        site.tear_down()


@pytest.fixture(scope="module")
def create(site):
    """Resources last for the module, since each costs many seconds to start."""
    resources = []

    def create(name, **spec):
        resources.append(Resource(site, name))
        return resources[-1].apply(**spec)

    yield create
    for resource in resources:
        resource.delete()


@pytest.fixture(scope="module")
def gpu(site):
    """The name of a GPU resource that every node claims to have. Elsewhere than here, real ones may exist."""
    name = "nvidia.com/gpu" if ON_TESTBED else "example.com/gpu"

    def advertise(amount):
        patch = json.dumps({"status": {"capacity": {name: amount}, "allocatable": {name: amount}}})
        for node in site.nodes:
            kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

    advertise("4")
    yield name
    advertise(None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (site := getattr(item, "funcargs", {}).get("site")):
        with contextlib.suppress(CommandFailed):
            report.sections.append(("pods", kubectl("get", "pods", "-o", "wide")))
            for body in get("ic")["items"]:
                name = body["metadata"]["name"]
                report.sections.append((name, Resource(site, name).describe()))
            report.sections.append(("operator", kubectl("logs", OPERATOR, "--all-pods", "--tail=20")))
            coordinators = kubectl("logs", "-l", "layerline.dev/role=coordinator", "--prefix", "--tail=20")
            report.sections.append(("coordinators", coordinators))
    return report
