"""The lock that steps and requests take in turn."""

import threading

import torch

from layerline_shard.backends.device_copies import wait_for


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


class IdleDeviceLock:
    """Holds the step lock, once the device has run the steps that were queued under it.

    A request takes this before it frees or moves memory that those steps may still use.
    """

    def __init__(self, step_lock: FairLock, device: torch.device) -> None:
        self._step_lock, self._device = step_lock, device

    def __enter__(self) -> None:
        self._step_lock.__enter__()
        try:
            wait_for(self._device)
        except BaseException:
            self._step_lock.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._step_lock.__exit__()
