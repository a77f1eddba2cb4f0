"""How old a list of a resource's pods may be. No I/O.

An exact list can make the API server read every pod of the namespace from etcd. One from its cache is cheap,
but has to show all that the operator has done or heard of, or a pod would be made twice.
"""


class Freshness:
    def __init__(self) -> None:
        self._newest = 0
        self._known = False  # whether `_newest` is as late as the operator's every write
        self.doubts = 0

    @property
    def floor(self) -> str | None:
        """The oldest resourceVersion that will do, or None if only an exact list will."""
        return str(self._newest) if self._known else None

    def saw(self, version: str) -> None:
        if version.isdecimal():
            self._newest = max(self._newest, int(version))
        else:
            self.doubt()

    def created(self, version: str, doubts: int) -> None:
        """A new pod is later than all that came before its request. `doubts` is the count as it was then."""
        self.saw(version)
        self._known = doubts == self.doubts

    def doubt(self) -> None:
        """After a write whose version is not known."""
        self._known = False
        self.doubts += 1
