"""An event loop that never waits: its clock jumps to whatever is due next."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "every task waits, and nothing is due"
        self._now += timeout
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run(main):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def now():
    return asyncio.get_running_loop().time()


def later(seconds, callback, *arguments):
    return asyncio.get_running_loop().call_later(seconds, callback, *arguments)
