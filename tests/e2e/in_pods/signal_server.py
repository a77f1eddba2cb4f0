"""Run inside a pod of the tests: sends the named signal to its one layerline process."""

import os
import signal
import sys
from pathlib import Path

(server,) = [
    int(folder.name)
    for folder in Path("/proc").glob("[0-9]*")
    if (folder / "comm").read_text().strip() == "layerline"
]
os.kill(server, signal.Signals[sys.argv[1]])
