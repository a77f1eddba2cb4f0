"""Decides whether a resource's pods may be listed from the API server's cache."""


class ListFreshness:
    """Tracks the oldest resourceVersion that a list of one resource's pods may have.

    A consistent list can make the API server read every pod of the namespace from etcd. A list from its cache
    is cheap, but must show all that the operator has done or heard of, or a pod would be created twice.
    """

    def __init__(self) -> None:
        self._newest = 0
        self._known = False  # This says whether `_newest` covers every write of the operator.
        self.num_unknown_writes = 0

    @property
    def min_version(self) -> str | None:
        """The oldest resourceVersion that will do, or None if only a consistent list will."""
        return str(self._newest) if self._known else None

    def note_version(self, version: str) -> None:
        """Records a resourceVersion of a pod, which later lists must not be older than."""
        if version.isdecimal():
            self._newest = max(self._newest, int(version))
        else:
            self.note_unknown_write()

    def created(self, version: str, num_unknown_writes: int) -> None:
        """Records a new pod, whose version is later than that of every write before its request.

        `num_unknown_writes` is the count from when the request was sent. If it has risen since, a write may
        be later than the pod, so the next list must still be consistent.
        """
        self.note_version(version)
        self._known = num_unknown_writes == self.num_unknown_writes

    def note_unknown_write(self) -> None:
        """Records a write whose version is not known.

        Lists must be consistent until a pod is next created.
        """
        self._known = False
        self.num_unknown_writes += 1
