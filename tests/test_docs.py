import re

import pytest
from support import PYTHON, ROOT, WARM_PYTHON, script

from mlenv import env
from mlenv.detection import in_order

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(processes, name):
    program = script(EXAMPLES[name], "test_example.py")
    runner = (PYTHON, "-m", "pytest") if "def test_" in EXAMPLES[name] else (WARM_PYTHON,)
    assert "Warning" not in processes.start(*runner, program).succeeds()


def test_the_launcher_table_is_the_codes():
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", (ROOT / "docs/launchers.md").read_text())
    assert [(name, set(re.findall(r"`(\w+)`", cell))) for name, cell in rows] == [
        (each.name, each.variables()) for each in in_order()
    ]


def test_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()))
    files = [path for folder in ("mlenv", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert {name for name in named if not any(path.match(name) for path in files)} == set()


def test_the_reference_names_the_whole_api():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in env.__all__ if not re.search(f"`{name}[`(]", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / path).read_text())
        assert anchor in [
            "",
            *(re.sub(r"[^\w ]", "", h).lower().replace(" ", "-") for h in headings),
        ]
