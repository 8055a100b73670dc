import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *DOCS]


def code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


class Command(NamedTuple):
    text: str
    # What the page shows it to print.
    shown: str


def shell_commands(page):
    """In a transcript a command follows `$ `. Elsewhere it begins a line, and indented lines continue it."""
    commands = []
    for block in code_blocks(page, "sh|console"):
        if block.startswith("$ "):
            found = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
        else:
            found = [(text, "") for text in re.findall(r"^[^\s#].*(?:\n(?: |done\b|fi\b).*)*", block, re.MULTILINE)]
        commands += [Command(re.sub(r" +# .*", "", text), shown) for text, shown in found]
    return commands
