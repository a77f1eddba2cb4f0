"""Draws the results that speed.py saved, with a bar for each ratio to llama.cpp."""

import argparse
import json
import math
from html import escape
from itertools import groupby
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP = 760, 170, 190, 78
LINE, BAR = 22, 14
INK, FAINT, GRID, BLUE = "#1f2328", "#59636e", "#d8dee4", "#2a7ab0"


def text(x, y, words, fill=INK, style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {style}>{escape(words)}</text>'


def grid_line(x, top, bottom):
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{GRID}"/>'


def bar(result, y, x_of):
    ratio = result["ratio"]
    yield text(28, y + 11, result["measure"], FAINT)
    size = f'width="{x_of(ratio) - LEFT:.1f}" height="{BAR}"'
    yield f'<rect x="{LEFT}" y="{y}" {size} fill="{BLUE}"/>'
    yield text(x_of(ratio) + 6, y + 11, f"{ratio:.2f}", style='font-weight="bold"')
    for x, side in ((WIDTH - 90, "ours"), (WIDTH - 16, "theirs")):
        yield text(x, y + 11, f"{result[side]:,.1f}", style='text-anchor="end"')


def chart(results):
    most = math.ceil(max(result["ratio"] for result in results))

    def x_of(ratio):
        return LEFT + (WIDTH - LEFT - RIGHT) * ratio / most

    parts, y = [], TOP
    for title, group in groupby(results, lambda result: result["set_up"]):
        cells = list(group)
        parts.append(text(16, y + 12, title, style='font-weight="bold"'))
        y += LINE
        parts += [grid_line(x_of(ratio), y - 4, y + len(cells) * LINE - 4) for ratio in range(most + 1)]
        for result in cells:
            parts += bar(result, y, x_of)
            y += LINE
        y += 4
    parts += [
        text(x_of(ratio), y + 10, str(ratio), FAINT, 'text-anchor="middle"') for ratio in range(most + 1)
    ]
    heading = "layerline's speed as a multiple of llama.cpp's, on the same cores"
    parts += [
        text(16, 28, heading, style='font-size="16" font-weight="bold"'),
        text(16, 48, "Each bar is the median of the rounds' ratios.", FAINT),
        text(WIDTH - 16, TOP - 6, "Tokens a second", FAINT, 'text-anchor="end"'),
        text(WIDTH - 90, TOP + 12, "layerline", FAINT, 'text-anchor="end"'),
        text(WIDTH - 16, TOP + 12, "llama.cpp", FAINT, 'text-anchor="end"'),
    ]
    frame = f'width="{WIDTH}" height="{y + 24}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">',
            f"<title>{escape(heading)}</title>",
            f'<rect {frame} fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what speed.py --json wrote")
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    options.svg.write_text(chart(json.loads(options.results.read_text())))
