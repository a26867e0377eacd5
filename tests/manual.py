"""`python -m tests.manual SITE` checks the built manual for what `mkdocs --strict` lets through."""

import re
import sys
from pathlib import Path

from tests.test_api import public_objects


def faults(site):
    for page in site.rglob("index.html"):
        article = re.search("<article.*</article>", page.read_text("utf-8"), re.DOTALL)[0]
        prose = re.sub(r"<(pre|code)\b.*?</\1>", "", article, flags=re.DOTALL)
        # Markdown takes an example's >>> for a quotation, and leaves what it cannot parse as text.
        for found in re.findall(r"<blockquote>\s*<blockquote>|&gt;&gt;&gt;.*|.*`.*|<p>\|.*", prose):
            yield f"{page.relative_to(site)} is misrendered at {found!r}"
    reference = (site / "api" / "index.html").read_text("utf-8")
    for name, _ in public_objects():
        if f'id="jaxroll.{name}"' not in reference:
            yield f"The API reference lacks {name}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
