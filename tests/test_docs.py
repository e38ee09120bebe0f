import re
import shutil

import pytest

from dinokit.pde import generate, load_problem
from launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return generate(load_problem("wells", cells=6), tmp_path_factory.mktemp("wells"), samples=30)


@pytest.mark.parametrize("page", ["problems", "training", "formats"])
def test_the_python_of_a_page_runs(page, wells, tmp_path, monkeypatch):
    shutil.copytree(wells.path, tmp_path / "runs" / "wells")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_examples_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    examples = [ROOT / name for name in re.findall(r"examples/[\w/]+\.\w+", text)]
    assert [path for path in links + examples if not path.exists()] == []
