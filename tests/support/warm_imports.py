"""Imports what the commands need, in the process that `warm_starts` forks them from."""

import gc
import importlib
import os

# The command sets these before its own imports, which come too late here.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
gc.disable()
for name in (
    "layerline_cli.app",
    "layerline_cli.commands.dry_run",
    "layerline_cli.commands.run_conversation",
    "layerline_cli.local.cluster",
    "layerline_cli.local.shard_main",
    "layerline_cli.main",
    "layerline.rpc.certificate_authority",
    "layerline_coordinator.server.main",
    "layerline_shard.device.selection",
    "layerline_shard.server.process",
    "support.warm_starts",
):
    importlib.import_module(name)
gc.freeze()
gc.enable()
