"""The plaintext gRPC port that the kubelet probes."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from layerline.rpc.channels import listen

# The unnamed service is liveness: it serves for as long as the process does, whatever its peers do.
READY_SERVICE = "ready"


class HealthPort:
    """Serves liveness and readiness from its own threads, so that no other work can delay a probe."""

    def __init__(self, host: str, port: int) -> None:
        self._servicer = health.HealthServicer()
        self.set_ready(False)
        self._server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, self._server)
        self.port = listen(self._server, host, port, plain=True)
        self._server.start()

    def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        self._servicer.set(READY_SERVICE, status.SERVING if ready else status.NOT_SERVING)

    def close(self) -> None:
        self._server.stop(grace=None)
