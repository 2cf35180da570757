"""Turns measurements into Markdown, and the headline ones into a chart."""
import statistics
from dataclasses import dataclass, field
from html import escape
from typing import Iterable, Sequence


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def median_of(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return figure(statistics.median(known)) if known else ""


def with_spread(values: Sequence[float]) -> str:
    return f"{median_of(values)} ({figure(min(values))} to {figure(max(values))})"


@dataclass
class Report:
    text: str = ""
    panels: dict[str, dict[str, float]] = field(default_factory=dict)  # By load and server.

    def add(self, paragraph: str) -> None:
        print(paragraph + "\n", flush=True)
        self.text += paragraph + "\n\n"

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
        self.add(f"### {title}\n\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines))

    def chart(self) -> str:
        """An SVG with a group of bars for each load, each group on its own scale."""
        width, left, longest, row = 760, 180, 490, 20
        shapes, y = [], 0
        for title, bars in self.panels.items():
            y += 30
            shapes.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
            for name, iops in sorted(bars.items(), key=lambda bar: -bar[1]):
                y += row
                length = longest * iops / max(bars.values())
                colour = "#1b6ca8" if name.startswith("farblk") else "#b0b6bd"
                shapes += [
                    f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                    f'<rect x="{left}" y="{y - 12}" width="{length:.1f}" height="15" '
                    f'fill="{colour}"/>',
                    f'<text x="{left + length + 6:.1f}" y="{y}">{figure(iops)}</text>']
        return "\n".join([
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + row}" '
            'font-family="sans-serif" font-size="13" fill="#222">',
            '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
