"""Prefill and decode over HTTP, alternating with natively built llama.cpp. Run it on an idle machine."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from statistics import median

from ceilings import Ceilings, measure_ceilings
from measures import alternate, compare
from rows import FAMILIES, LOW_BIT, MAIN, OTHERS, ROWS
from sides import NO_SPECULATION, THREADS, best_peer_flags, our_server, our_shards, peer_server, peer_workers
from workload import Workload

GROUPS = {"main": list(MAIN), "others": list(OTHERS), "families": list(FAMILIES), "low-bit": list(LOW_BIT)}
COLUMNS = ["Set-up", "Measure", "layerline", "llama.cpp", "Ratio", "Target", "GB/s", "GMAC/s"]


def run_row(name, options):
    """Yields a result for each measure. The peer starts again for each, with the flags that suit it."""
    row = ROWS[name]
    model, spread = options.models / row.model, row.shards > 1
    workload = Workload.of(model)
    with contextlib.ExitStack() as stack:
        shards = stack.enter_context(our_shards(row.shards)) if spread else ()
        workers = stack.enter_context(peer_workers(options.llama_cpp, row.shards)) if spread else ()
        ours = stack.enter_context(our_server(model, *NO_SPECULATION, addresses=shards))
        for cell in row.cells:
            if options.measure and cell.name not in options.measure:
                continue
            flags = best_peer_flags(name, cell.name)
            # One client keeps only one stage at work at a time.
            threads = 1 if spread and cell.clients == 1 else THREADS
            with peer_server(options.llama_cpp, model, *flags, addresses=workers) as theirs:
                rounds = min(options.rounds, cell.most_rounds or options.rounds)
                pairs, ceilings = with_ceilings(cell.measure, [ours, theirs], rounds, threads)
            result = {"row": name, "set_up": row.title, "measure": cell.title, "target": cell.target}
            result |= compare(pairs)._asdict() | {"rounds": pairs, "peer_flags": " ".join(map(str, flags))}
            yield result | limits(cell, workload, result["ours"], ceilings)


def with_ceilings(measure, urls, rounds, threads):
    """The ceilings drift as the rates do, so they too are measured in every round."""

    def take_turn(url, turn):
        return measure(url, turn) if url else measure_ceilings(threads)

    results = alternate(take_turn, [None, *urls], rounds)
    columns = zip(*(ceilings for ceilings, *_ in results), strict=True)
    return [rates for _, *rates in results], Ceilings(*map(median, columns))


def limits(cell, workload, rate, ceilings):
    gigamacs = workload.gigamacs(rate, sampling=bool(cell.clients))
    found = {"gigamacs": {"reached": gigamacs, "ceiling": ceilings.gigamacs}}
    if cell.clients:
        gigabytes = workload.gigabytes(rate, batch=cell.clients, position=cell.position)
        found["gigabytes"] = {"reached": gigabytes, "ceiling": ceilings.gigabytes}
        if cell.bandwidth_target:
            found["gigabytes"]["target"] = cell.bandwidth_target
    return found


def verdicts(result):
    yield f"{result['target']:g}", result["ratio"] >= result["target"]
    if "target" in (reads := result.get("gigabytes", {})):
        yield f"{reads['target']:.0%} of the GB/s", reads["reached"] >= reads["target"] * reads["ceiling"]


def line_of(result):
    def share(limit):
        if not limit:
            return ""
        return f"{limit['reached']:.1f} of {limit['ceiling']:.1f} ({limit['reached'] / limit['ceiling']:.0%})"

    cells = [result["set_up"], result["measure"], f"{result['ours']:.1f}", f"{result['theirs']:.1f}"]
    cells.append(f"{result['ratio']:.2f}")
    cells.append("; ".join(f"{aim}: {'met' if met else 'MISSED'}" for aim, met in verdicts(result)))
    return f"| {' | '.join([*cells, share(result.get('gigabytes')), share(result['gigamacs'])])} |"


def save(path, result):
    """Keeps the file's other results, so that a single row can be run again."""
    results = [*(json.loads(path.read_text()) if path.exists() else []), result]
    latest = {(result["row"], result["measure"]): result for result in results}
    places = [(name, cell.title) for name, row in ROWS.items() for cell in row.cells]
    lines = [json.dumps(latest[place]) for place in places if place in latest]
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    files = ", ".join(dict.fromkeys(row.model for row in ROWS.values()))
    parser.add_argument("models", type=Path, help=f"the folder with {files}")
    parser.add_argument("llama_cpp", type=Path, help="the folder with llama-server and ggml-rpc-server")
    parser.add_argument("--row", nargs="+", choices=[*GROUPS, *ROWS], default=["main"])
    parser.add_argument("--measure", nargs="+", choices=[cell.name for cell in MAIN["one"].cells])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="a file to put the results in, for chart.py")
    options = parser.parse_args()
    names = [name for chosen in options.row for name in GROUPS.get(chosen, [chosen])]
    for path in [options.llama_cpp / "llama-server", *(options.models / ROWS[name].model for name in names)]:
        if not path.is_file():
            parser.error(f"there is no {path}")
    if options.rounds < 1:
        parser.error("it needs at least one round")

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    all_met = True
    for name in names:
        for result in run_row(name, options):
            print(line_of(result), flush=True)
            all_met &= all(met for _, met in verdicts(result))
            if options.json:
                save(options.json, result)
    sys.exit(0 if all_met else "some targets were missed")


if __name__ == "__main__":
    main()
