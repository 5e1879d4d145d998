"""Draw docs/size.svg from the table of KL divergence at each size in docs/performance.md."""

import math
import re

from draw_speed_chart import DOCS, box, text

SERIES = {"llama.cpp with an importance matrix": "#d55e00", "precast --max-size": "#0072b2"}
WIDTH, HEIGHT, LEFT, BOTTOM = 620, 380, 70, 330


def read_table() -> list[tuple[str, int, list[float]]]:
    """Return each GGUF type, its megabytes, and the divergence of each series on prose."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (I?Q\w+) \| (\d+) MB \| ([\d.]+) [^|]*\| ([\d.]+) ", page, re.MULTILINE)
    return [(name, int(size), [float(theirs), float(ours)]) for name, size, theirs, ours in rows]


def across(megabytes: float) -> float:
    return LEFT + (megabytes - 650) * 1.3


def up(divergence: float) -> float:
    return BOTTOM - 80 * math.log(divergence / 0.02)


def main() -> None:
    rows = read_table()
    parts = [
        box(0, 0, WIDTH, HEIGHT, "white"),
        text(LEFT, 20, "KL divergence on prose, SmolLM2-1.7B. Lower is better."),
    ]
    for level in (0.02, 0.05, 0.1, 0.2, 0.5):
        parts += [box(LEFT, up(level), WIDTH - LEFT - 20, 1, "#ddd"), text(LEFT - 8, up(level) + 4, str(level), "end")]
    parts += [text(across(size), BOTTOM + 24, f"{size:,} MB", "middle") for size in range(700, 1001, 100)]
    for number, (name, colour) in enumerate(SERIES.items()):
        points = [(round(across(size)), round(up(values[number]))) for _, size, values in rows]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [box(x - 4, y - 4, 8, 8, colour) for x, y in points]
        parts += [box(LEFT + 270 * number, 31, 12, 12, colour), text(LEFT + 270 * number + 17, 42, name)]
    parts += [text(across(size) + 8, up(values[0]) - 6, name) for name, size, values in rows]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-size="13" '
    body = "\n".join(parts)
    (DOCS / "size.svg").write_text(f'{opening}font-family="sans-serif">\n{body}\n</svg>\n', encoding="utf-8")


if __name__ == "__main__":
    main()
