"""The entry point of a device worker, which `DeviceWorkers` starts with a `LaunchConfig` as JSON.

The worker exits when its standard input closes, which happens however the shard's first process ends.
"""

import os
import sys
import threading

from layerline.errors import LayerlineError
from layerline.logs import start_logging
from layerline_shard.server.launch_config import LaunchConfig
from layerline_shard.server.process import run_shard


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    launch = LaunchConfig.model_validate_json(sys.argv[1])
    start_logging(launch.log_format, device=launch.device)
    try:
        run_shard(launch)
    except LayerlineError as error:
        sys.exit(f"{launch.device}: {error}")


if __name__ == "__main__":
    main()
