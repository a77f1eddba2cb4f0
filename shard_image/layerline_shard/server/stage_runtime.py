"""Runs an active stage together with its tensor-parallel group, and holds its outgoing streams."""

import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from layerline.protocol.proto.layerline_pb2 import Step, StepResult
from layerline_shard.device.gpu_faults import end_if_device_failed
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.runner.stage import Stage
from layerline_shard.server.step_streams import NextStageLink, ResultStream

log = logging.getLogger(__name__)


@dataclass
class StageRuntime:
    """Everything that this shard has as one stage of one pipeline.

    `mesh` connects it to the other ranks of its tensor-parallel group, `next` to the next stage, and
    `results` to the coordinator whose id is `attached_by`.
    """

    stage: Stage
    mesh: SocketMesh | None = None
    next: NextStageLink | None = None
    results: ResultStream | None = None
    attached_by: str = ""

    @property
    def is_follower(self) -> bool:
        """Whether this is a rank above 0, which takes its steps from rank 0 and not from the pipeline."""
        return self.mesh is not None and self.mesh.rank > 0

    def send_result(self, result: StepResult) -> None:
        if results := self.results:
            results.put(result)

    def run(self, step: Step) -> Step | StepResult:
        """Runs a step on every rank, and returns the step for the next stage or the result.

        A failure is returned as a result with an error, and disconnects the tensor-parallel group.
        """
        try:
            if not self.mesh:
                return self.stage.run(step)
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
        if self.results:
            self.results.close()
        if self.next:
            self.next.close()

    def _failure(self, step: Step, error: Exception) -> StepResult:
        end_if_device_failed(error, self.stage.backend.device)
        log.error("step %d failed", step.id, exc_info=error)
        return StepResult(id=step.id, error=f"shard {self.stage.name} could not run a step: {error}")
