"""The pool's threads, in orders that a real server brings about only rarely."""

import threading

from layerline.sources.http_client.connection_pool import ConnectionPool
from layerline.sources.http_client.transport import Unavailable
from support.processes import eventually


class InStep:
    """A lock that, once it has a barrier, lets no thread go on until all have held it."""

    def __init__(self):
        self.lock, self.barrier = threading.Lock(), None

    def __enter__(self):
        self.lock.acquire()

    def __exit__(self, *_):
        barrier = self.barrier
        self.lock.release()
        if barrier:
            barrier.wait()


def test_a_refused_job_is_not_lost_when_the_last_two_threads_are_both_one_too_many():
    jobs, done, refused = ["served", "refused"], [], []
    started, arrived, taking = threading.Barrier(2), threading.Event(), InStep()

    def transfer(job):
        if job == "served":
            started.wait()
            taking.barrier = threading.Barrier(2, lambda: setattr(taking, "barrier", None))
            yield
            arrived.set()
            eventually(lambda: pool._returned)
        elif not refused:
            refused.append(started.wait())
            arrived.wait()
            raise Unavailable("too many connections")
        done.append(job)

    pool = ConnectionPool(lambda: jobs.pop() if jobs else None, transfer, connections=2)
    pool._taking = taking
    pool.wake()
    eventually(lambda: not pool._threads)
    assert done == ["served", "refused"]
