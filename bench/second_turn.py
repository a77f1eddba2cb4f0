"""How soon the second turn of a long chat starts, as a share of the first turn's wait."""

import argparse
import sys
from pathlib import Path
from statistics import median

from harness import prompt_of, settle
from sides import our_server
from tasks import chat, said

CHAT_TOKENS = 2000
TARGET = 0.1
# The second turn does not repeat the first one's output, as when a template drops the reasoning. A recurrent
# state must then go back to a checkpoint.
REPLY = (
    "They describe an old river and its green valley, and say over and over that both were quiet in winter."
)


def second_turn(url, rounds, reply=None):
    """Prints each round, and returns the median share. `reply` takes the place of the first turn's output."""
    shares = []
    print("\nfirst turn, s   second turn, s   share   cached tokens")
    for turn in range(rounds):
        settle()
        messages = [said(f"Summarise these words:{prompt_of(CHAT_TOKENS - 35, turn)}")]
        first = chat(url, messages, 24, cache=True)
        messages += [
            said(reply or first.text, "assistant"),
            said("Thank you. Which season do they name, and how often?"),
        ]
        second = chat(url, messages, 8, cache=True)
        cached = (
            f"{second.usage['prompt_tokens_details']['cached_tokens']} of {second.usage['prompt_tokens']}"
        )
        shares.append(second.wait / first.wait)
        print(f"{first.wait:13.2f} {second.wait:16.3f} {shares[-1]:7.1%}   {cached}", flush=True)
    return median(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not options.model.is_file() or options.rounds < 1:
        parser.error("it needs a model's file and at least one round")
    with our_server(options.model) as url:
        share = second_turn(url, options.rounds, REPLY)
    sys.exit(0 if share < TARGET else f"the second turn took more than {TARGET:.0%} of the first one's time")


if __name__ == "__main__":
    main()
