"""What the pages point to exists: other pages, files, commands, flags and settings."""

import re
import shlex

import pytest
import typer

from kvcluster._cli import app
from kvcluster._core.settings.config import load_config
from tests.docs.pages import DOCS, PAGES, README, ROOT, code_blocks, shell_commands

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
COMMANDS = typer.main.get_command(app)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in README.read_text()] == []


@each_page
def test_links_and_file_names_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in re.findall(r"`((?:kvcluster|_\w+|tests|scripts|deploy|examples)/[\w/]+\.\w+)`", text):
        assert (ROOT / path).exists() or (ROOT / "kvcluster" / path).exists(), path


@each_page
def test_commands_and_their_flags_exist(page):
    shell = "\n".join(command.text for command in shell_commands(page))
    for line in re.findall(r"(?:^|\$\(|-- |-m )kvcluster ([^|)\n]+)", shell, re.MULTILINE):
        command, words = COMMANDS, shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize(
    "text", [block for page in PAGES for block in code_blocks(page, "toml")], ids=lambda text: text.split()[0]
)
def test_configurations_load(tmp_path, text):
    (tmp_path / "cluster.toml").write_text(text)
    assert load_config(tmp_path / "cluster.toml").model_fields_set
