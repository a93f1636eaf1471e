#!/usr/bin/env python3
"""Copies the files that the docs show into the code blocks that are marked `<!-- file: PATH -->`."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"(<!-- file: (\S+) -->\n```\w+\n).*?(```)", re.DOTALL)

for page in ROOT.glob("docs/*.md"):
    text = BLOCK.sub(lambda block: block[1] + (ROOT / block[2]).read_text("utf-8") + block[3], page.read_text("utf-8"))
    page.write_text(text, "utf-8")
