"""How old a list of a resource's pods may be. No I/O.

An exact list can make the API server read every pod of the namespace from etcd. One from its cache is cheap,
but has to show all that the operator has done or heard of, or a pod would be made twice.
"""


class ListFreshness:
    def __init__(self) -> None:
        self._newest = 0
        self._known = False  # whether `_newest` is as late as the operator's every write
        self.num_unknown_writes = 0

    @property
    def min_version(self) -> str | None:
        """The oldest resourceVersion that will do, or None if only an exact list will."""
        return str(self._newest) if self._known else None

    def note_version(self, version: str) -> None:
        if version.isdecimal():
            self._newest = max(self._newest, int(version))
        else:
            self.note_unknown_write()

    def created(self, version: str, num_unknown_writes: int) -> None:
        """A new pod is later than all that came before its request. `doubts` is the count as it was then."""
        self.note_version(version)
        self._known = num_unknown_writes == self.num_unknown_writes

    def note_unknown_write(self) -> None:
        """After a write whose version is not known."""
        self._known = False
        self.num_unknown_writes += 1
