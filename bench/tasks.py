"""Chats that are timed as a client sees them, in the same way on either side."""

import json
import time
import urllib.request
from typing import NamedTuple

from harness import direct

NOTICE = (
    "The library on Mill Street will close for repairs on the first Monday of March, and will stay closed "
    "for about six weeks. During that time Margaret will keep a small lending desk in the village hall, "
    "where you can return books and collect the ones that you have ordered. The desk will be open from "
    "ten until four on weekdays. No fines will be charged while the building is closed. The children's "
    "reading hour moves to the school, and Margaret asks that parents bring a cushion. If you would like "
    "to help with packing the shelves, please leave your name with Margaret before the end of February."
)
CODE = '''def summarize(rows):
    """Returns the count, the mean and the largest of the prices."""
    prices = []
    for row in rows:
        if row["price"] is not None:
            prices.append(float(row["price"]))
    if not prices:
        return {"count": 0, "mean": None, "largest": None}
    mean = sum(prices) / len(prices)
    return {"count": len(prices), "mean": mean, "largest": max(prices)}
'''
EDITS = [
    f"Rewrite this notice with the name Margaret changed to Thomas. Keep all else the same.\n\n{NOTICE}",
    f"Rename the variable prices to amounts in this function, and show the whole function.\n\n{CODE}",
    "Correct the spelling mistakes in this text.\n\n"
    + NOTICE.replace("repairs", "repiars").replace("village", "vilage").replace("cushion", "cushon"),
]
PROSE = [
    "Write a short story about a lighthouse keeper who finds a map.",
    "Explain to a curious child why the seasons change.",
    "Describe a busy harbour town at dawn.",
]


class Reply(NamedTuple):
    """A chat's completion, with its timings as the client saw them."""

    text: str
    usage: dict
    wait: float  # for the first token, in seconds
    rate: float  # of the tokens after it


def chat(url, messages, tokens, *, cache=False):
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "cache_prompt": cache}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    started = time.perf_counter()
    with direct.open(request, timeout=3600) as lines:
        events = [
            (time.perf_counter(), json.loads(line[6:])) for line in lines if line.startswith(b"data: {")
        ]
    pieces = [
        (at, c["delta"]["content"]) for at, e in events for c in e["choices"] if c["delta"].get("content")
    ]
    (first, _), (last, ending) = pieces[0], events[-1]
    rate = (ending["usage"]["completion_tokens"] - 1) / (last - first)
    return Reply("".join(text for _, text in pieces), ending["usage"], first - started, rate)


def said(text, role="user"):
    return {"role": role, "content": text}


def answering(questions, tokens):
    """A measure of one client's decode rate. Each turn takes the next question."""
    return lambda url, turn: chat(url, [said(questions[turn % len(questions)])], tokens).rate
