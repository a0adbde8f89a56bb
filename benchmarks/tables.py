"""Writing measured figures into the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(page, marker, markdown):
    """Print `markdown`, and put it between `<!-- marker -->` and `<!-- /marker -->` of a page."""
    print(markdown)
    path = DOCS / page if (DOCS / page).exists() else Path(page)
    section = re.compile(f"(<!-- {marker} -->).*?(<!-- /{marker} -->)", re.DOTALL)
    text, count = section.subn(lambda m: f"{m[1]}\n{markdown}\n{m[2]}", path.read_text())
    if count != 1:
        raise ValueError(f"{path} should have one section marked {marker}")
    path.write_text(text)
