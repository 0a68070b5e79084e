"""Draws the peers' ratios as an SVG bar chart."""

from html import escape

Bars = dict[str, dict[str, float]]  # by case, and then by peer

COLOURS = {"DeepSpeed": "#0072b2", "DDP": "#e69f00", "Compiled DDP": "#cc79a7", "FSDP2": "#009e73"}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 880, 360, 130, 50, 16, 12


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: Bars) -> str:
    scale = (WIDTH - LEFT - RIGHT) / max([1.0, *(r for ratios in bars.values() for r in ratios.values())])
    parts = [text(WIDTH / 2, 20, "A peer's time for a step, as a multiple of deepshard's", "middle")]
    y = TOP
    for case, ratios in bars.items():
        parts.append(text(LEFT - 8, y + len(ratios) * BAR / 2 + 4, case, "end"))
        for peer, ratio in ratios.items():
            size = f'width="{ratio * scale:.0f}" height="{BAR - 2}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[peer]}"/>')
            parts.append(text(LEFT + ratio * scale + 5, y + BAR - 5, f"{ratio:.1f} {peer}"))
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{y - 6}" stroke="black" stroke-dasharray="3"/>')
    parts.append(text(LEFT + scale, TOP - 10, "deepshard", "middle"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif"'
    return "\n".join(
        [f'{head} font-size="13">', '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )
