"""A model of Llama-3-8B's shape in Q4_K_M on one GPU: its memory, and its speed beside the card's limits."""

import argparse
import sys
import time
from dataclasses import dataclass
from statistics import median

import torch
from torch.profiler import ProfilerActivity

from layerline.models.profile import profile_of
from layerline.planner.memory_model import MemoryModel
from layerline.protocol.plan import Sizing, pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk, Step
from layerline_shard.backends.device_copies import wait_for
from layerline_shard.device.probe import Probe
from layerline_shard.runner.stage import Stage
from plain_torch import PlainLlama
from support import interpreter, synthetic_model


@dataclass(frozen=True)
class Setup:
    """The device, the model's shape and the load of one run."""

    device: str
    sizes: tuple[int, ...]
    clients: int
    context: int  # of each client when it decodes
    prompt: int
    steps: int
    side: int  # of the matrices that find the card's limits


REAL = Setup("cuda:0", synthetic_model.LLAMA_3_8B, clients=64, context=128, prompt=2048, steps=48, side=16384)
REHEARSAL = Setup("cpu", (1, 64, 256, 256, 2, 1, 32), clients=2, context=2, prompt=4, steps=1, side=64)
_PROFILED_KERNELS = 8


def seconds_of(call, device, times):
    """The median, after a call that may capture a graph."""
    seconds = []
    for turn in range(times + 1):
        wait_for(device)
        started = time.perf_counter()
        call(turn)
        wait_for(device)
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def print_kernels(title, call):
    """Prints where the card's time goes in one call, which is what tuning starts from."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        call()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"{title}: {sum(kernel.self_device_time_total for kernel in kernels):,.0f} µs on the card")
    for kernel in kernels[:_PROFILED_KERNELS]:
        print(f"{kernel.self_device_time_total:12,.0f} µs in {kernel.count:4} of {kernel.key[:60]}")


def limits_of(device, side):
    """Bytes read and multiplications done in a second."""
    square = torch.randn(side, side, device=device, dtype=torch.float16)
    reading = seconds_of(lambda _: [square.sum() for _ in range(8)], device, 5) / 8
    return square.nbytes / reading, side**3 / seconds_of(lambda _: square @ square, device, 5)


def our_rates(stage, setup, pages_each):
    def step(clients, position, length):
        pages = range(pages_for(position + length))
        spans = [
            SequenceChunk(
                position=position,
                length=length,
                pages=[client * pages_each + page for page in pages],
                sampling=Sampling(temperature=0.8, top_p=0.95, seed=client),
            )
            for client in clients
        ]
        tokens = [(position + i) % setup.sizes[-1] for i in range(length * len(spans))]
        result = stage.run(Step(chunks=spans, tokens=tokens))
        if errors := {sample.error for sample in result.samples} - {""}:
            sys.exit(", ".join(errors))

    def decoding(count):
        for client in range(count):
            step([client], 0, setup.context)
        title = f"a decode step of {count}"
        return count / timed(title, lambda turn: step(range(count), setup.context + turn, 1), setup.steps)

    def timed(title, call, times):
        seconds = seconds_of(call, device := stage.backend.device, times)
        if device.type == "cuda":
            print_kernels(title, lambda: call(times))
        return seconds

    prefill = setup.prompt / timed("a prompt", lambda _: step([0], 0, setup.prompt), min(5, setup.steps))
    return decoding(1), decoding(setup.clients), prefill


def plain_rates(setup, device):
    model, rates = PlainLlama(setup.sizes, device), []
    for clients, position, length in [
        (1, setup.context, 1),
        (setup.clients, setup.context, 1),
        (1, 0, setup.prompt),
    ]:
        step = model.captured(clients, position, length)
        rates.append(clients * length / seconds_of(lambda _, step=step: step(), device, min(5, setup.steps)))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model under Triton's interpreter")
    setup = REHEARSAL if parser.parse_args().rehearse else REAL
    interpreter.hasten()
    probe = Probe(setup.device, backend="triton")
    device, own, architecture = probe.backend.device, probe.capabilities, synthetic_model.llama(setup.sizes)
    if own.fallback:
        sys.exit(own.fallback.message)
    profile, pages_each = profile_of(architecture), pages_for(setup.context + setup.steps + 1)
    pages = max(setup.clients * pages_each, pages_for(setup.prompt))
    sizing = Sizing(context=architecture.context, pages=pages, step_tokens=setup.prompt)
    planned = MemoryModel(profile, sizing).estimate(0, architecture.layers, 0, "triton", 1).total

    def unused_bytes():
        """Torch keeps what it once needed, so the fall in this is a peak, the driver's own use included."""
        return torch.cuda.mem_get_info(device)[0] if own.gpus else probe.memory().free

    probe.backend.drop_buffers()
    before, started = unused_bytes(), time.perf_counter()
    model = synthetic_model.hold(architecture, probe.backend, pages)
    print(f"{own.gpus or 'no GPU'}: loaded and compiled in {time.perf_counter() - started:.0f} s")
    ours = our_rates(Stage("gpu", 0, model, range(architecture.layers), probe.backend, 1), setup, pages_each)
    peak = before - unused_bytes()
    print(f"memory: a peak of {peak >> 20:,} MiB, and {planned >> 20:,} MiB planned")
    del model
    probe.backend.drop_buffers()

    bandwidth, compute = limits_of(device, setup.side)
    print(
        f"the card reads {bandwidth / 1e9:,.0f} GB and does {compute / 1e12:,.0f} T multiplications a second"
    )
    read = sum(part.read_bytes for part in (*profile.layers, profile.head))
    macs = sum(layer.macs for layer in profile.layers)
    ceilings = [min(count * bandwidth / read, compute / macs) for count in (1, setup.clients, setup.prompt)]
    try:
        plain = [f"{rate:,.0f}" for rate in plain_rates(setup, device)]
    except torch.OutOfMemoryError:
        plain = ["no room"] * 3
    print("These steps bring whole chunks, and do not overlap.")
    print("tokens a second      ours   ceiling   bf16 torch")
    names = "1 client", f"{setup.clients} clients", "prefill"
    for row in zip(names, ours, ceilings, plain, strict=True):
        print("{:15} {:9,.0f} {:9,.0f} {:>12}".format(*row))
    if own.gpus and not 0.8 * planned < peak <= planned:
        sys.exit("the memory estimate is wrong")


if __name__ == "__main__":
    main()
