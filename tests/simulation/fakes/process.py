"""A simulated process: a host on the network, together with every task that runs in it."""

import asyncio
from contextvars import Context, ContextVar

current_process = ContextVar("current_process", default=None)


class Process:
    """Owns the tasks that it starts and those that they start, so that killing it ends them all."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.alive = True
        self.silent = False  # A silent process is frozen, or its node is off.
        self.tasks = {}  # This is an ordered set, which `create_owned_task` fills.

    def create_task(self, coroutine):
        """Runs the coroutine in this process. The caller must await the task."""
        context = Context()
        context.run(current_process.set, self)
        return asyncio.create_task(coroutine, context=context)

    def spawn(self, coroutine):
        """Runs the coroutine in the background of this process. An exception fails the simulation."""
        return self.cluster.watch(self.create_task(coroutine))

    def kill(self):
        self.alive = False
        for task in list(self.tasks):
            task.cancel()
        self.cluster.network.changed()


def create_owned_task(loop, coroutine, context=None):
    """The event loop's task factory, which records each task with the process that it runs in."""
    task = asyncio.Task(coroutine, loop=loop, context=context)
    if process := current_process.get() if context is None else context.get(current_process):
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
        if not process.alive:
            task.cancel()
    return task
