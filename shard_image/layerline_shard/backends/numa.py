"""Where a CPU shard's memory and threads go on a machine with several NUMA nodes."""

import os
import weakref
from contextlib import suppress
from pathlib import Path

from layerline.errors import LayerlineError
from layerline_shard.backends.cpu._native import Mapping

NODES = Path("/sys/devices/system/node")
_CURRENT_CPU_FIELD = 36  # in a thread's stat, counted from the end of its name


def interleave(mapping: Mapping) -> None:
    try:
        mapping.interleave()
    except OSError as error:
        raise LayerlineError(
            "NumaRefused",
            f"memory could not be interleaved over the NUMA nodes ({error.strerror}). A container's "
            "seccomp profile must allow get_mempolicy and mbind, as the default ones do with the capability "
            "SYS_NICE. Or set numa to local or off, which need neither",
        ) from None


class NumaConfinement:
    """Keeps all of this process's threads on one node, for as long as it lives.

    Linux takes a page from the node of the thread that first writes it, and from another only when that
    one is full. So the memory follows, with no call that a container would forbid.
    """

    def __init__(self, nodes: Path) -> None:
        allowed = os.sched_getaffinity(0)
        try:
            self.cpus = _best_node(nodes, allowed)
            _move_threads(self.cpus)
        except OSError as error:
            raise LayerlineError(
                "NumaRefused",
                f"the shard's threads could not be kept on one NUMA node ({error}). Set numa to off",
            ) from None
        weakref.finalize(self, _move_threads, allowed)


_confinements = weakref.WeakSet[NumaConfinement]()


def confine_to_one_node() -> NumaConfinement:
    """Two revisions of a model share one, and the threads are free again when neither holds it."""
    confinement = next(iter(_confinements), None) or NumaConfinement(NODES)
    _confinements.add(confinement)
    return confinement


def _best_node(folder: Path, allowed: set[int]) -> set[int]:
    """The one with the most usable CPUs. Among equals the present one, as Linux spreads shards out."""
    nodes = [_listed(path.read_text()) & allowed for path in sorted(folder.glob("node*/cpulist"))]
    if not any(nodes):
        raise OSError(f"{folder} lists none of its CPUs")
    status = Path("/proc/thread-self/stat").read_text().rpartition(")")[2].split()
    return max(nodes, key=lambda cpus: (len(cpus), int(status[_CURRENT_CPU_FIELD]) in cpus))


def _listed(ranges: str) -> set[int]:
    """From a list such as 0-3,8."""
    bounds = [part.split("-") for part in ranges.replace(",", " ").split()]
    return {cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _move_threads(cpus: set[int]) -> None:
    """Threads that start later inherit it."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
