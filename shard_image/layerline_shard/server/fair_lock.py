"""A first-come, first-served lock."""

import threading


class FairLock:
    """A lock that is granted in the order of arrival, so that back-to-back steps cannot starve a request."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._issued = self._served = 0

    def __enter__(self) -> None:
        with self._changed:
            ticket, self._issued = self._issued, self._issued + 1
            self._changed.wait_for(lambda: self._served == ticket)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._served += 1
            self._changed.notify_all()
