import re
from pathlib import Path

from tests.ray.support import bare_machine, wait_for

ROOT = Path(__file__).parents[1]


def test_the_example_runs_and_leaves_nothing_behind():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    with bare_machine() as machine:
        done = machine.python("-c", example)
        assert done.returncode == 0, done.stderr
        wait_for(lambda: not machine.leftovers())


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = sorted((ROOT / "docs").glob("*.md"))
    readme = ROOT / "README.md"
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
    for page in (readme, *pages):
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page.name
