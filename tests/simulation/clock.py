"""Virtual time: an event loop that never waits, because its clock jumps to whatever is due next."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    """An event loop with no sockets and no threads, so that a run depends only on its seed."""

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

    def run_in_executor(self, executor, function, *arguments):
        """Runs the function at once, since a thread would finish at an arbitrary virtual time."""
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run(main):
    """Runs a coroutine in virtual time, which starts at 0."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def now():
    return asyncio.get_running_loop().time()


def later(seconds, callback, *arguments):
    return asyncio.get_running_loop().call_later(seconds, callback, *arguments)
