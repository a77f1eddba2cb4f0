"""A lock that is granted in the order asked, so that back-to-back steps cannot starve an order."""

import threading


class FairLock:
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
