"""Draws the latencies in a JSON file of `python -m benchmarks` as bars, in SVG."""

import argparse
import json
import statistics
from html import escape
from pathlib import Path

COLOURS = {"ostinato": "#1f6feb", "ostinato-tuned": "#0a3069", "ostinato-fp16": "#79b8ff"}
PEER = "#9aa4af"
WIDTH, LABELS, BAR, GAP = 720, 150, 14, 10


def draw(results, title):
    cases = {}
    for result in filter(lambda result: result["microseconds"], results):
        name = "{model}, {type}, batch {batch}".format(**result["case"]).removesuffix(", batch 1")
        cases.setdefault(name, {})[result["runtime"]] = statistics.median(result["microseconds"])
    scale = (WIDTH - LABELS - 170) / max(time for times in cases.values() for time in times.values())
    shapes, top = [f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>'], 34
    for name, times in cases.items():
        shapes.append(f'<text x="10" y="{top + 11}">{escape(name)}</text>')
        for runtime, time in sorted(times.items()):
            length, colour = round(time * scale), COLOURS.get(runtime, PEER)
            shapes.append(f'<rect x="{LABELS}" y="{top}" width="{length}" height="{BAR - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{LABELS + length + 5}" y="{top + 10}">{time:.0f} {escape(runtime)}</text>')
            top += BAR
        top += GAP
    font = 'font-family="sans-serif" font-size="12"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" {font}>'
    return "\n".join([frame, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>", ""])


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the results")
    parser.add_argument("svg", type=Path, help="the file to write")
    parser.add_argument("--title", default="Latency in µs", help="the chart's heading")
    arguments = parser.parse_args(command_line)
    arguments.svg.write_text(draw(json.loads(arguments.json.read_text())["results"], arguments.title), "utf-8")


if __name__ == "__main__":
    main()
