"""The manual: its examples run, its links lead somewhere, and it names what the code has."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import PYTHON, ROOT, WARM_PYTHON, free_port, script

from mlenv import env
from mlenv.detection import in_order

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    if page != TUTORIAL
    for number, source in enumerate(blocks(page, "python"))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(processes, name):
    program = script(EXAMPLES[name], "test_example.py")
    runner = (PYTHON, "-m", "pytest") if "def test_" in EXAMPLES[name] else (WARM_PYTHON,)
    assert "Warning" not in processes.start(*runner, program).succeeds()


def test_the_tutorial_prints_what_it_shows(processes):
    """Save its scripts, and type its commands in order."""
    unused = set()
    for source in blocks(TUTORIAL, "python"):
        name = re.match(r"# (\w+\.py)\n", source)[1]
        Path(name).write_text(source.replace("20500", str(free_port())))
        unused.add(name)

    session = "".join(blocks(TUTORIAL, "console"))
    for step in re.split(r"(?m)^\$ ", session)[1:]:
        command, *shown = step.splitlines()
        printed = processes.start("sh", "-c", command).succeeds().splitlines()
        assert sorted(printed) == shown, command
        unused -= set(command.split())
    assert not unused


@pytest.mark.cluster
def test_the_batch_script_trains_on_two_nodes(cluster):
    (source,) = blocks(DOCS / "slurm.md", "sh")
    Path("job").write_text(source)
    shutil.copytree(ROOT / "examples", "examples")
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/activate").write_text(f"PATH={os.path.dirname(sys.executable)}:$PATH\n")

    job = cluster("login", "sbatch", "--wait", "-o", "out", "job", variables={"STEPS": 20})
    status = job.wait(240)
    output = Path("out").read_text()
    assert status == 0, output
    assert "2 ranks on 2 host(s)" in output
    (log,) = Path("logs").glob("*/rank-0.log")
    assert log.read_text().endswith("finished 20 steps\n")


def test_the_launcher_table_is_the_codes():
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", (DOCS / "platforms.md").read_text())
    documented = [(name, set(re.findall(r"`(\w+)`", cell))) for name, cell in rows]
    assert documented == [(each.name, each.variables()) for each in in_order()]


def test_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", (DOCS / "architecture.md").read_text()))
    files = [path for folder in ("mlenv", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert {name for name in named if not any(path.match(name) for path in files)} == set()


def test_the_reference_names_the_whole_api():
    reference = (DOCS / "api.md").read_text()
    assert [name for name in env.__all__ if not re.search(f"`{name}[`(]", reference)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def anchors_of(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors_of(target), f"{path}#{anchor}"
