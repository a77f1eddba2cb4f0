"""One InferenceCluster, as its user sees it."""

import json

import httpx
import openai

from e2e.harness.kubectl import HTTP, apply, bearer, get, kubectl, manifest, until
from e2e.harness.site import script


def group(name, memory, count=1, **fields):
    """Its pods share their process namespace, or the shard could not be signalled from inside one."""
    limits = {"memory": memory} | fields.pop("limits", {})
    template = {"spec": {"shareProcessNamespace": True}}
    return {"name": name, "count": count, "resources": {"limits": limits}, "podTemplate": template} | fields


def inference_cluster(name, spec):
    return manifest("layerline.dev/v1alpha1", "InferenceCluster", name, spec=spec)


class Resource:
    """Applies, reads and calls one InferenceCluster of the site."""

    def __init__(self, site, name):
        self.site, self.name = site, name
        self.spec = {"coordinator": site.at_home, "service": {"type": "NodePort"}}
        self.key = "none"  # Its clients send this API key.
        self._url = None

    def apply(self, **fields):
        """Replaces those top-level fields of the spec."""
        if "model" in fields:
            fields["model"] = {"source": self.site.at_home} | fields["model"]
        self.spec |= fields
        apply(inference_cluster(self.name, self.spec))
        return self

    def delete(self):
        kubectl("delete", "ic", self.name, "--ignore-not-found")

    @property
    def status(self):
        """It is empty until the operator has observed the current spec."""
        body = self.site.read(f"inferenceclusters/{self.name}", "apis/layerline.dev/v1alpha1")
        status = body.get("status", {})
        return status if status.get("observedGeneration") == body["metadata"]["generation"] else {}

    def condition(self, kind, status=None):
        conditions = (self.status if status is None else status).get("conditions", ())
        return next((condition for condition in conditions if condition["type"] == kind), {})

    def await_reason(self, reason, kind="Ready"):
        def probe():
            condition = self.condition(kind)
            return condition.get("reason") == reason and condition["message"]

        return until(f"{self.name}'s {kind} to have the reason {reason}", probe)

    def await_ready(self, also=lambda status: True, seconds=180):
        def probe():
            status = self.status
            return self.condition("Ready", status).get("status") == "True" and also(status) and status

        return until(f"{self.name} to be Ready", probe, seconds)

    def pods(self, role=None):
        selector = f"layerline.dev/cluster={self.name}" + (f",layerline.dev/role={role}" if role else "")
        return {
            pod["metadata"]["name"]: pod for pod in self.site.read("pods", labelSelector=selector)["items"]
        }

    def restarts(self):
        return sum(
            container["restartCount"]
            for pod in self.pods().values()
            for container in pod["status"].get("containerStatuses", ())
        )

    def events(self):
        events = self.site.read("events", fieldSelector=f"involvedObject.name={self.name}")["items"]
        return [(event["reason"], event["message"]) for event in events]

    def signal(self, pod, name):
        kubectl("exec", pod, "--", "python", "-S", "-c", script("signal_server.py"), name)

    @property
    def url(self):
        self._url = self._url or self.site.url(self.name)
        return self._url

    def client(self):
        """It makes no retries, which would hide a failed request."""
        http = openai.DefaultHttpxClient(trust_env=False, headers={"Connection": "close"})
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=240, http_client=http
        )

    def ask(self, question="What is the capital of France?"):
        messages = [{"role": "user", "content": question}]
        with self.client() as client:
            reply = client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=16
            )
        return reply.choices[0].message.content

    def cluster_view(self):
        """Returns the coordinator's own account of its shards, which is fresher than the status."""
        return HTTP.get(f"{self.url}/v1/cluster", headers=bearer(self.key)).raise_for_status().json()

    def is_healthy(self):
        try:
            return HTTP.get(f"{self.url}/health", timeout=5).is_success
        except httpx.TransportError:
            return False

    def stages(self):
        return [shard["name"] for shard in self.cluster_view()["shards"] if shard["layers"]]

    def describe(self):
        lines = [f"{reason}: {message}" for reason, message in self.events()[-30:]]
        return "\n".join([json.dumps(get("ic", self.name).get("status")), *lines])


def split(status):
    return [int(count) for count in status["layers"].split("+")]
