"""Writes the Python code for layerline.protocol.proto into the given folder (by default, beside it)."""

import os
import subprocess
import sys
from pathlib import Path

CORE = Path(__file__).resolve().parents[1] / "core"
target = sys.argv[1] if len(sys.argv) > 1 else CORE
outputs = [f"--{kind}_out={target}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
plugins_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
subprocess.run(
    [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{CORE}",
        *outputs,
        "layerline/protocol/proto/layerline.proto",
    ],
    check=True,
    env=os.environ | {"PATH": plugins_path},
)
