"""Runs an active stage together with its tensor-parallel group, and holds its outgoing streams."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from layerline.protocol.proto.layerline_pb2 import Step, StepResult
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.queued_pass import PassInputs
from layerline_shard.device.gpu_faults import end_if_device_failed
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.runner.stage import Outcome, QueuedStep, Stage
from layerline_shard.server.step_collector import StepCollector
from layerline_shard.server.step_streams import NextStageLink, ResultStream

log = logging.getLogger(__name__)


@dataclass
class StageRuntime:
    """Everything that this shard has as one stage of one pipeline.

    `mesh` connects it to the other ranks of its tensor-parallel group, `next` to the next stage, and
    `results` to the coordinator whose id is `attached_by`. With a `collector`, steps overlap.
    """

    stage: Stage
    mesh: SocketMesh | None = None
    next: NextStageLink | None = None
    results: ResultStream | None = None
    attached_by: str = ""
    collector: StepCollector | None = None

    @property
    def is_follower(self) -> bool:
        """Whether this is a rank above 0, which takes its steps from rank 0 and not from the pipeline."""
        return self.mesh is not None and self.mesh.rank > 0

    def send_result(self, result: StepResult) -> None:
        if results := self.results:
            results.put(result)

    def greeting(self) -> StepResult:
        """Returns what tells a coordinator that it is attached, and what this stage can do."""
        stage, model = self.stage, self.stage.model
        # Any stage can feed a slot its last token, but these would first wait for the step that samples it.
        waits = (model.queues and model.host_needs_tokens) or model.mtp or stage.proposer
        return StepResult(keeps_slots=True, overlaps=bool(self.collector and stage.is_whole and not waits))

    def start(self, step: Step, received: PassInputs = None) -> Callable[[], None]:
        """Runs or queues a step under the step lock, and returns what to call once that is released.

        The outcome goes to the next stage, or to the coordinator that is attached now.
        """
        if not self.collector:
            return partial(_send, self._pass_on(self._run(step, received)), self.results)
        queued: QueuedStep | StepResult
        try:
            queued = self.stage.queue(step, received)
        except Exception as error:
            queued = self._failure(step, error)
        self.collector.add(partial(self._collect, step, queued, self.results))
        return self.collector.wait_for_room

    def follow(self, step_lock: AbstractContextManager[Any]) -> None:
        """Runs the steps that rank 0 broadcasts, until the mesh is cut or a step fails."""
        assert self.mesh
        with suppress(ConnectionError):
            while True:
                step = Step.FromString(self.mesh.receive_broadcast())
                try:
                    with step_lock:
                        if self.mesh.is_cut:
                            break
                        self.stage.run(step)
                except ConnectionError:
                    break
                except Exception as error:
                    self.send_result(self._failure(step, error))
                    break
                self.mesh.report_done()
        self.leave_tp_group()

    def leave_tp_group(self) -> None:
        """Cuts the mesh without blocking. A step that is waiting for another rank then fails."""
        if self.mesh:
            self.mesh.cut()

    def close(self) -> None:
        if self.collector:
            self.collector.close()
        if self.results:
            self.results.close()
        if self.next:
            self.next.close()

    def _collect(self, step: Step, queued: QueuedStep | StepResult, results: ResultStream | None) -> None:
        try:
            outcome = queued if isinstance(queued, StepResult) else self.stage.collect(queued)
        except Exception as error:
            outcome = self._failure(step, error)
        _send(self._pass_on(outcome), results)

    def _pass_on(self, outcome: Outcome) -> StepResult | None:
        """Sends a step to the next stage, or else returns what the coordinator must hear."""
        if isinstance(outcome, StepResult):
            return outcome
        assert self.next
        # The link may have broken before a coordinator was attached to hear of it.
        if self.next.failure:
            return StepResult(error=self.next.failure)
        self.next.send(outcome)
        return None

    def _run(self, step: Step, received: PassInputs) -> Outcome:
        """Runs a step on every rank, and returns the step for the next stage or the result.

        A failure is returned as a result with an error, and disconnects the tensor-parallel group.
        """
        try:
            if not self.mesh:
                return self.stage.run(step, received)
            if received is not None:  # The other ranks get them with the step.
                step.activations = received if isinstance(received, bytes) else to_host(received).tobytes()
            self.mesh.broadcast(step.SerializeToString())
            outcome = self.stage.run(step)
            # Wait for every rank, because the coordinator assumes that a completed step is in each one's KV
            # cache.
            self.mesh.await_done()
        except ConnectionError:
            outcome = StepResult(
                error=f"shard {self.stage.name} lost another rank of its tensor-parallel group"
            )
            self.leave_tp_group()
        except Exception as error:
            outcome = self._failure(step, error)
            self.leave_tp_group()
        return outcome

    def _failure(self, step: Step, error: Exception) -> StepResult:
        end_if_device_failed(error, self.stage.backend.device)
        log.error("step %d failed", step.id, exc_info=error)
        return StepResult(id=step.id, error=f"shard {self.stage.name} could not run a step: {error}")


def _send(result: StepResult | None, results: ResultStream | None) -> None:
    if results and result is not None:
        results.put(result)
