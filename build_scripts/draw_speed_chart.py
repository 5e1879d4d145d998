"""Draw docs/speed.svg from the table of ratios in docs/performance.md."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00")
LEFT, UNIT, BAR, GAP, TOP = 230, 90, 16, 18, 56


def read_table() -> tuple[list[str], dict[str, list[float]]]:
    """Return the models, and for each kind of work their ratios, which the table has in bold."""
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    models = [cell.replace("`", "") for cell in rows[0][1:]]
    ratios = {row[0]: [float(ratio) for ratio in re.findall(r"\*\*([\d.]+)x\*\*", " ".join(row))] for row in rows}
    return models, {work: values for work, values in ratios.items() if values}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def main() -> None:
    models, ratios = read_table()
    width = LEFT + UNIT * max(3.2, *(max(values) for values in ratios.values())) + 60
    height = TOP + sum(len(values) * BAR + GAP for values in ratios.values()) + 16
    parts = [box(0, 0, width, height, "white"), text(LEFT, 20, "Tokens a second, as a multiple of the peer's")]
    for number, (model, colour) in enumerate(zip(models, COLOURS, strict=True)):
        parts += [box(LEFT + 100 * number, 31, 12, 12, colour), text(LEFT + 100 * number + 17, 42, model)]
    y = TOP
    for work, values in ratios.items():
        parts.append(text(LEFT - 10, y + len(values) * BAR / 2 + 4, work, "end"))
        for ratio, colour in zip(values, COLOURS, strict=False):
            parts += [box(LEFT, y, UNIT * ratio, BAR - 2, colour), text(LEFT + UNIT * ratio + 5, y + 12, f"{ratio}x")]
            y += BAR
        y += GAP
    parts += [box(LEFT + UNIT, TOP - 4, 1, y - TOP - 8, "black"), text(LEFT + UNIT, y + 4, "the peer", "middle")]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-size="13" '
    body = "\n".join(parts)
    (DOCS / "speed.svg").write_text(f'{opening}font-family="sans-serif">\n{body}\n</svg>\n', encoding="utf-8")


if __name__ == "__main__":
    main()
