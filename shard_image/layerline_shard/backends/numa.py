"""Places a CPU shard's memory and threads on a machine with several NUMA nodes."""

import os
import weakref
from contextlib import suppress
from pathlib import Path

from layerline.errors import LayerlineError
from layerline_shard.backends._native import Mapping

NODES = Path("/sys/devices/system/node")
_CURRENT_CPU_FIELD = 36  # the index in a thread's stat file, counted from the end of the thread's name


def interleave(mapping: Mapping) -> None:
    """Spreads the mapping's pages over the NUMA nodes. Raises `NumaRefused` if the system forbids it."""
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
    """Keeps all of this process's threads on one NUMA node, for as long as this object lives.

    Linux takes a page from the node of the thread that first writes it, and from another only when that node
    is full. The memory therefore follows the threads, without any call that a container would forbid.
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
    """Returns the process's confinement. Revisions share it, and it ends when none refers to it."""
    confinement = next(iter(_confinements), None) or NumaConfinement(NODES)
    _confinements.add(confinement)
    return confinement


def _best_node(folder: Path, allowed: set[int]) -> set[int]:
    """Returns the allowed CPUs of the node that has the most of them.

    Ties go to the node that this thread is on, because Linux spreads shards over the nodes.
    """
    nodes = [_parse_cpu_list(path.read_text()) & allowed for path in sorted(folder.glob("node*/cpulist"))]
    if not any(nodes):
        raise OSError(f"{folder} lists none of its CPUs")
    status = Path("/proc/thread-self/stat").read_text().rpartition(")")[2].split()
    return max(nodes, key=lambda cpus: (len(cpus), int(status[_CURRENT_CPU_FIELD]) in cpus))


def _parse_cpu_list(ranges: str) -> set[int]:
    """Parses a list of CPUs such as 0-3,8."""
    bounds = [part.split("-") for part in ranges.replace(",", " ").split()]
    return {cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _move_threads(cpus: set[int]) -> None:
    """Sets the affinity of every thread in this process. Threads that start later inherit it."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
