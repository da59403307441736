"""Draws docs/speedups.png from the tables of docs/performance.md, so that each figure stands once.

python -m benchmarks.chart
"""

from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from benchmarks.report import Speedups, draw

DOCS = Path(__file__).parents[1] / "docs"
# The sections that are drawn, and what the chart says of their rivals.
SECTIONS = {"The gated layers": "*", "The other operations": ""}
TITLE = (
    "Speed against the best accurate rival, H100 80GB HBM3\n* timed in a separate run"
)


def published_speedups(page: str) -> Speedups:
    found: Speedups = {}
    section = ""
    for node in SyntaxTreeNode(MarkdownIt().enable("table").parse(page)).children:
        if node.type == "heading":
            section = node.children[0].content
        elif node.type == "table" and section in SECTIONS:
            head, *rows = (
                [cell.children[0].content for cell in row.children]
                for part in node.children
                for row in part.children
            )
            for row in (dict(zip(head, it, strict=True)) for it in rows):
                rival = row["Best rival"] + SECTIONS[section]
                found[row["Workload"]] = float(row["Ratio"]), rival
    return found


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text("utf-8")
    draw(published_speedups(page), TITLE, DOCS / "speedups.png")
