"""Runs an asynchronous test on the simulation's event loop, so that its sleeps take no time."""

import functools

from simulation import clock


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        clock.run(test(*arguments, **options))

    return run
