"""Times the control loop's first decision for the largest models: the plan, and all its standby plans."""

import sys
import time

from layerline.control.decide import decide
from support import large_fleets

LIMIT_SECONDS = 1.0
CASES = {
    "DeepSeek V4 Flash on 2 of 64 GiB": (large_fleets.flash, large_fleets.TWO),
    "Kimi K2 on 12 unequal machines": (large_fleets.trillion, large_fleets.TWELVE),
}


def main():
    print("case                                  context  standbys  seconds  CPU seconds  stored KiB")
    slowest = 0.0
    for name, (model, machines) in CASES.items():
        header = model()
        began, cpu = time.perf_counter(), time.process_time()
        decision = decide(large_fleets.observe(header, machines), None, None, serving=False, rebalance=False)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        counts = f"{decision.target.sizing.context:9,} {len(decision.directive.standbys):9}"
        print(f"{name:35} {counts} {seconds:8.2f} {cpu:12.2f} {len(decision.model_dump_json()) >> 10:11}")
        slowest = max(slowest, seconds)
    if slowest >= LIMIT_SECONDS:
        sys.exit(f"a decision took {slowest:.2f} s")


if __name__ == "__main__":
    main()
