"""The commands that each start one component, as the pods do.

Each imports its component only when it runs, because the others may be slow to import or not installed.
"""

import ipaddress
import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from layerline.errors import LayerlineError
from layerline.logs import LogFormat, start_logging
from layerline.protocol.shard_state import BackendName
from layerline.rpc import tls
from layerline_cli.extras import require_extra
from layerline_cli.flags import (
    LOOPBACK,
    ApiKeys,
    Devices,
    Gpu,
    Host,
    SourceFlags,
    StateKeyFile,
    flag,
    port_flag,
    with_groups,
)
from layerline_cli.importing import importing

HealthPort = Annotated[int | None, port_flag("health-port", "A port for plaintext gRPC health checks.")]
TlsDir = Annotated[Path | None, flag("tls-dir", "A folder with ca.crt, tls.crt and tls.key, for mutual TLS.")]
Plaintext = Annotated[bool, flag("plaintext", "Answer anyone on the network, with no TLS.")]
Logs = Annotated[LogFormat, flag("log-format", "How log lines are written.")]


def shard(
    host: Host = LOOPBACK,
    port: Annotated[int, port_flag("port", "For the coordinator and the other shards.")] = 7000,
    health_port: HealthPort = None,
    gpu: Gpu = False,
    devices: Devices = None,
    backend: Annotated[BackendName | None, flag("backend", "In place of the device's fastest.")] = None,
    cache: Annotated[bool, flag("cache", "Keep fetched tensors on disk.", negatable=True)] = True,
    cache_dir: Annotated[Path | None, flag("cache-dir", "Where. [default: ~/.cache/layerline]")] = None,
    cache_size: Annotated[str | None, flag("cache-size", "The most that it may hold, such as 40Gi.")] = None,
    cache_keep_free: Annotated[
        int, flag("cache-keep-free", "The percentage of the disk to leave free.", min=0, max=99)
    ] = 5,
    tls_dir: TlsDir = None,
    plaintext: Plaintext = False,
    log_format: Logs = "text",
) -> None:
    """Start a blank shard."""
    _check_exposure(host, tls_dir, plaintext)
    require_extra("shard", "torch")
    _stop_at_once_if_told()
    with importing():
        from layerline_shard.device.selection import chosen_devices
        from layerline_shard.server.launch_config import LaunchConfig
        from layerline_shard.server.process import run_shard

    start_logging(log_format)
    first, *others = chosen_devices(gpu, devices or ())
    launch = LaunchConfig(
        host=host,
        port=port,
        device=first,
        backend=backend,
        cache=cache,
        cache_dir=cache_dir,
        cache_size=cache_size,
        cache_keep_free=cache_keep_free,
        tls_dir=tls_dir,
        log_format=log_format,
    )
    run_shard(launch, others, health_port=health_port)


def coordinator(
    host: Host = LOOPBACK,
    port: Annotated[int, port_flag("port", "For the HTTP API.")] = 8080,
    control_port: Annotated[int, port_flag("control-port", "For the operator.")] = 7001,
    health_port: HealthPort = None,
    state_file: Annotated[Path | None, flag("state-file", "Keeps the last plan across restarts.")] = None,
    api_keys: ApiKeys = None,
    state_key_file: StateKeyFile = None,
    tls_dir: TlsDir = None,
    plaintext: Plaintext = False,
    log_format: Logs = "text",
) -> None:
    """Start a coordinator that waits for the operator's plan."""
    _check_exposure(host, tls_dir, plaintext)
    tls.use(tls_dir)
    _stop_at_once_if_told()
    import uvloop

    from layerline_coordinator.api.keys import Keys
    from layerline_coordinator.server.main import run_coordinator

    start_logging(log_format)
    uvloop.run(
        run_coordinator(host, port, control_port, health_port, state_file, Keys(api_keys, state_key_file))
    )


@with_groups
def source_pod(
    uri: str,
    host: Host = LOOPBACK,
    port: Annotated[int, port_flag("port", "For status and byte ranges.")] = 7003,
    pinned: Annotated[str | None, flag("pinned", "The revision that the URI resolved to before.")] = None,
    pinned_digest: Annotated[str | None, flag("pinned-digest", "What the origin stated then.")] = None,
    claim_root: Annotated[Path | None, flag("claim-root", "Where claims are mounted, by name.")] = None,
    disk_limit: Annotated[str | None, flag("disk-limit", "The pod's quota, such as 40Gi.")] = None,
    disk_keep_free: Annotated[int, flag("disk-keep-free", "A percentage of the disk.", min=0, max=99)] = 0,
    tls_dir: TlsDir = None,
    plaintext: Plaintext = False,
    log_format: Logs = "text",
    *,
    source: SourceFlags,
) -> None:
    """Resolve a model and serve its bytes. The operator starts this."""
    _check_exposure(host, tls_dir, plaintext)
    tls.use(tls_dir)
    from layerline.quantity import parse_bytes
    from layerline.sources.server.pod import run_source

    start_logging(log_format)
    limit = parse_bytes(disk_limit) if disk_limit else None
    run_source(
        uri,
        host,
        port,
        replace(
            source.options(),
            pinned=pinned,
            pinned_digest=pinned_digest,
            claim_root=claim_root,
            disk_limit=limit,
            disk_keep_free=disk_keep_free,
        ),
    )


def operator(
    operator_image: Annotated[str, flag("operator-image", "For coordinator and source pods.")],
    shard_image: Annotated[str, flag("shard-image", "For shard pods.")],
    gpu_shard_image: Annotated[str | None, flag("gpu-shard-image", "For those with a GPU.")] = None,
    gpu_runtime_class: Annotated[str | None, flag("gpu-runtime-class", "Their RuntimeClass.")] = None,
    rocm_shard_image: Annotated[str | None, flag("rocm-shard-image", "For those with AMD's GPUs.")] = None,
    namespace: Annotated[str | None, flag("namespace", "Watch only this one. [default: all]")] = None,
    image_pull_policy: Annotated[str | None, flag("image-pull-policy", "For the pods it creates.")] = None,
    image_pull_secret: Annotated[list[str] | None, flag("image-pull-secret", "Likewise. Repeat it.")] = None,
    auto_update: Annotated[bool, flag("auto-update", "Replace pods of an earlier release unasked.")] = False,
    health_port: Annotated[int, port_flag("health-port", "For the kubelet's HTTP probe.")] = 8081,
    metrics_port: Annotated[int, port_flag("metrics-port", "For Prometheus.")] = 8082,
    source_hosts: Annotated[str | None, flag("source-hosts", "The only hosts that models come from.")] = None,
    images: Annotated[str | None, flag("images", "The only images that pod templates may name.")] = None,
    pod_template_fields: Annotated[str | None, flag("pod-template-fields", "All that they may set.")] = None,
    host_access: Annotated[bool, flag("host-access", "Let resources use host paths and privileges.")] = False,
    log_format: Logs = "text",
) -> None:
    """Start the Kubernetes operator. Its three lists of what is allowed are separated by commas."""
    require_extra("operator", "kopf")
    from layerline_operator.controller.main import run_operator
    from layerline_operator.manifests.base_pod import OperatorConfig
    from layerline_operator.manifests.restrictions import Restrictions

    start_logging(log_format)
    config = OperatorConfig(
        operator=operator_image,
        shard=shard_image,
        pull_policy=image_pull_policy,
        pull_secrets=tuple(image_pull_secret or ()),
        auto_update=auto_update,
        gpu_shard=gpu_shard_image,
        gpu_runtime_class=gpu_runtime_class,
        rocm_shard=rocm_shard_image,
        log_format=log_format,
        restrictions=Restrictions(
            _listed(source_hosts), _listed(images), _listed(pod_template_fields), host_access
        ),
    )
    run_operator(namespace=namespace, config=config, health_port=health_port, metrics_port=metrics_port)


def certificates(folder: Path) -> None:
    """Write certificates: FOLDER/shard for shards started by hand, and FOLDER/coordinator for `serve`."""
    from layerline.rpc.certificate_authority import issue

    roles = issue("layerline")
    if any((folder / role).exists() for role in roles):
        raise LayerlineError("InvalidSpec", f"{folder} has certificates already; name a new folder")
    try:
        for role in ("shard", "coordinator"):
            (folder / role).mkdir(mode=0o700, parents=True)
            for name, text in roles[role].files().items():
                (folder / role / name).touch(mode=0o600)
                (folder / role / name).write_text(text)
    except OSError as error:
        raise LayerlineError("InvalidSpec", f"cannot write to {folder}: {error.strerror}") from None


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


def _check_exposure(host: str, tls_dir: Path | None, plaintext: bool) -> None:
    """Refuses to listen beyond loopback without TLS, unless --plaintext asks for that."""
    if tls_dir and plaintext:
        raise LayerlineError("InvalidSpec", "give either --tls-dir or --plaintext, not both")
    if not (tls_dir or plaintext or _is_loopback(host)):
        raise LayerlineError(
            "InvalidSpec",
            f"on {host}, anyone could call this process; add --tls-dir (see `layerline certificates "
            "--help`), or --plaintext if the network is private",
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _stop_at_once_if_told() -> None:
    """Makes SIGTERM a clean exit until the component has installed its own handler."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
