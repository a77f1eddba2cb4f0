"""Finds, follows and edits one InferenceCluster."""

import json
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from layerline.errors import LayerlineError
from layerline.spec.cluster import GROUP, KIND, PLURAL
from layerline_cli.plugin.kubectl import Kubectl

Document = dict[str, Any]

POLL_SECONDS = 1.0
_TYPE = f"{PLURAL}.{GROUP}"
_NAME = re.compile(rf"(?:(?:ic|{KIND.lower()}s?)(?:\.{re.escape(GROUP)})?/)?([a-z][a-z0-9-]*)")
_OBSERVING_SECONDS = 30.0
_UNOBSERVED = "the operator has not seen the latest edit"


@dataclass(frozen=True)
class Resource:
    """An InferenceCluster as it was read at one moment. Edits return a new one."""

    kubectl: Kubectl
    body: Document

    @classmethod
    def find(cls, kubectl: Kubectl, name: str | None) -> "Resource":
        """Reads the resource of that name or, with no name, the namespace's only one."""
        if name is not None:
            if not (named := _NAME.fullmatch(name)):
                raise LayerlineError("InvalidRequest", f"{name!r} is not the name of an {KIND}")
            return cls(kubectl, json.loads(kubectl.run("get", _TYPE, named[1], "--output=json")))
        found = [
            cls(kubectl, body) for body in json.loads(kubectl.run("get", _TYPE, "--output=json"))["items"]
        ]
        place = f"the namespace {kubectl.namespace}" if kubectl.namespace else "the current namespace"
        if not found:
            raise LayerlineError("NotFound", f"{place} has no {KIND}; name another with -n")
        if len(found) > 1:
            names = ", ".join(resource.name for resource in found)
            raise LayerlineError("InvalidRequest", f"{place} has several {KIND}s; name one of {names}")
        return found[0]

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def spec(self) -> Document:
        return dict(self.body["spec"])

    @property
    def status(self) -> Document:
        return dict(self.body.get("status", {}))

    @property
    def observed(self) -> bool:
        """Whether the status is about this spec."""
        return bool(self.status.get("observedGeneration") == self.body["metadata"]["generation"])

    @property
    def trouble(self) -> str | None:
        """Why the resource is not Ready, or None if it is."""
        if not self.observed:
            return _UNOBSERVED
        ready = self.condition("Ready")
        return None if ready.get("status") == "True" else f"{ready.get('reason')}: {ready.get('message')}"

    def condition(self, kind: str) -> Document:
        return next((one for one in self.status.get("conditions", ()) if one["type"] == kind), {})

    def reread(self) -> "Resource":
        return self.find(self.kubectl, self.name)

    def follow(self, seconds: float | None, awaited: str) -> Iterator["Resource"]:
        """Yields this resource, and then a new reading at each poll. Raises when the time is up."""
        resource, started = self, time.monotonic()
        while True:
            yield resource
            if seconds is not None and time.monotonic() - started >= seconds:
                why = f" ({resource.trouble})" if resource.trouble else ""
                raise LayerlineError("Timeout", f"waited {seconds:g} s for {awaited}{why}")
            time.sleep(POLL_SECONDS)
            resource = resource.reread()

    def once_observed(self) -> "Resource":
        """Waits until the operator has seen the latest edit, and returns the resource as it is then."""
        return next(seen for seen in self.follow(_OBSERVING_SECONDS, "the operator") if seen.observed)

    def merge(self, spec: Document) -> "Resource":
        return self._patch("merge", {"spec": spec})

    def rewrite(self, operations: list[Document]) -> "Resource":
        """Applies a JSON patch, or raises `Conflict` if the spec has been edited since it was read."""
        generation = self.body["metadata"]["generation"]
        unedited = {"op": "test", "path": "/metadata/generation", "value": generation}
        try:
            return self._patch("json", [unedited, *operations])
        except LayerlineError:
            if self.reread().body["metadata"]["generation"] == generation:
                raise
            raise LayerlineError(
                "Conflict", f"{self.name} was edited just now; look, and try again"
            ) from None

    def _patch(self, kind: Literal["merge", "json"], patch: object) -> "Resource":
        # The patch goes in a file, since a chat template may not fit in an argument.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "patch.json")).write_text(json.dumps(patch, ensure_ascii=False), "utf-8")
            flags = f"--type={kind}", f"--patch-file={path}", "--output=json"
            return Resource(self.kubectl, json.loads(self.kubectl.run("patch", _TYPE, self.name, *flags)))
