"""The step times as an SVG chart, with a group of bars for each race."""

from html import escape

from sides import PEERS
from step_time import Race, in_unit

WIDTH, LEFT, LONGEST_BAR, BAR, GAP = 760, 130, 480, 18, 14
OURS, THEIRS = "#0b62c4", "#9aa5b1"


def label(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13:.0f}"{attributes}>{escape(text)}</text>'


def draw(races: list[Race]) -> str:
    """Each group has a scale of its own, from zero."""
    parts, y = [], GAP
    for race in races:
        parts.append(label(GAP, y, race.title, ' font-weight="bold"'))
        slowest = max(map(race.median, race.seconds))
        for side in race.seconds:
            y += BAR
            seconds, peer = race.median(side), PEERS.get(side)
            length = LONGEST_BAR * seconds / slowest
            ratio = f", {seconds / race.median('autopar'):.2f}x" if peer else ""
            parts += [
                label(LEFT - 8, y, peer.title if peer else side, ' text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y + 2}" width="{length:.0f}" height="{BAR - 4}"'
                f' fill="{THEIRS if peer else OURS}"/>',
                label(LEFT + length + 6, y, " ".join(in_unit(seconds, seconds)) + ratio),
            ]
        y += BAR + GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2933">'
    )
    title = "<title>The median time of a training step; shorter is faster</title>"
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, title, background, *parts, "</svg>\n"])
