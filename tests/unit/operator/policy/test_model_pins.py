"""How a model's pin follows its source, and when it is dropped."""

from layerline.protocol.model_location import ModelLocation
from layerline.sources.status import SourceStatus
from layerline.spec.model import Model
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.source_pod import model_identity
from layerline_operator.policy.model_pins import updated_pins
from layerline_operator.policy.source_readiness import source_problem
from layerline_operator.state.records import ModelPin

OLD, NEW = Model(uri="pvc://claim/old.gguf"), Model(uri="pvc://claim/new.gguf")


def location(revision, url="http://first"):
    return ModelLocation(name="m", content=revision, url=url, size=1)


def wanting(model):
    return {model_identity(model): model}


def serving(model, found, digest=""):
    status = SourceStatus(location=found, stated_digest=digest)
    return {Pod("source", role="source", group=model_identity(model)): status}


PINS = {model_identity(OLD): ModelPin(model=OLD, location=location("r1"))}


def test_a_pin_follows_its_source_to_a_new_address_but_not_to_new_bytes():
    moved = location("r1", "http://second")
    assert updated_pins(PINS, wanting(OLD), serving(OLD, moved), [])[model_identity(OLD)].location == moved
    assert updated_pins(PINS, wanting(OLD), {}, []) == PINS
    strayed = serving(OLD, location("r2"))
    assert updated_pins(PINS, wanting(OLD), strayed, []) == PINS
    assert source_problem(model_identity(OLD), list(strayed), strayed, PINS).reason == "ModelChanged"


def test_the_old_pin_lasts_as_long_as_its_revision_serves():
    def pinned(statuses, in_use):
        return {pin.model.uri for pin in updated_pins(PINS, wanting(NEW), statuses, in_use).values()}

    assert pinned({}, ["r1"]) == {OLD.uri}
    assert pinned(serving(NEW, location("r2")), ["r1", "r2"]) == {OLD.uri, NEW.uri}
    assert pinned(serving(NEW, location("r2")), ["r2"]) == {NEW.uri}
    assert pinned(serving(NEW, location("r1")), ["r1"]) == {NEW.uri}, "the same bytes under another name"


def test_a_pin_keeps_the_digest_that_was_stated_for_its_own_bytes():
    pins = updated_pins(PINS, wanting(OLD), serving(OLD, location("r1"), "sha256:1"), [])
    assert pins[model_identity(OLD)].stated_digest == "sha256:1"
    for later in ({}, serving(OLD, location("r1")), serving(OLD, location("r2"), "sha256:2")):
        assert updated_pins(pins, wanting(OLD), later, []) == pins
