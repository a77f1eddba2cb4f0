"""The operator's process: the real reconcile loop of one resource, woken by the API server's watches."""

from layerline.control.loop import ControlLoop
from layerline.spec.cluster import KIND
from layerline_operator.controller.reconcile_loop import ReconcileLoop
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.base_pod import OperatorConfig
from simulation.clock import now
from simulation.fakes.process import Process, current_process

OPERATOR = "operator"  # This name stands for it in a network partition.
RESOURCE = ClusterRef("default", "sim", "uid-1")
_CONFIG = OperatorConfig(operator="operator", shard="shard")


class OperatorProcess(Process):
    """Starts with no memory, so that it knows only what the API server and the pods tell it."""

    def __init__(self, cluster):
        super().__init__(cluster, OPERATOR)
        self.control_loops = []
        self._loop = ReconcileLoop(cluster.api, RESOURCE, _CONFIG, lambda: 1.0)
        cluster.api.watchers.append(self._on_change)
        self.spawn(self._loop.run())

    def kill(self):
        self.cluster.api.watchers.remove(self._on_change)
        super().kill()

    def _on_change(self, body, _):
        if body["kind"] == "Pod":
            self._loop.wake(body["metadata"]["resourceVersion"])
        elif body["kind"] == KIND:
            self._loop.wake()


class ReportingControlLoop(ControlLoop):
    """The real control loop, which also shows each of its reports to the simulation."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        current_process.get().control_loops.append(self)

    def has_set_aside(self, shard):
        """Returns whether the shard is left out of plans for having restarted too often."""
        return self._flaps.is_set_aside(shard, now())

    async def tick(self, desired):
        report = await super().tick(desired)
        current_process.get().cluster.note_report(report)
        return report
