"""The docs' examples run, their links lead somewhere, and every public name is in them."""

import inspect
import re
from importlib import import_module

import pytest

import streamrt as srt
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["", ".testing", ".caffe2", ".trace", ".torch", ".ray"]


def examples(page):
    """Return a page's Python blocks as one script, less those that follow a comment."""
    blocks = re.findall(
        r"(-->\s*)?^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )
    return "\n".join(code for skipped, code in blocks if not skipped)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run(device, page, tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")  # for its sample files
    (tmp_path / "example.py").write_text(examples(page))
    source = """
        import os, runpy, sys
        os.chdir(sys.argv[1])
        runpy.run_path("example.py", run_name="__main__")
    """
    code, _, errors = run_python(source, str(tmp_path))
    assert (code, errors) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_documented(module):
    module = import_module(f"streamrt{module}")
    words = set(
        re.findall(
            r"\w+", " ".join(re.findall(r"`[^`\n]+`", "".join(p.read_text() for p in PAGES)))
        )
    )
    missing = []
    for name in module.__all__:
        thing = getattr(module, name)
        members = vars(thing) if inspect.isclass(thing) and module is srt else {}
        public = {key: value for key, value in members.items() if not key.startswith("_")}
        for key, value in {name: thing, **public}.items():
            described = callable(value) or isinstance(value, property)
            if key not in words or (described and not inspect.getdoc(value)):
                missing.append(f"{name}.{key}" if key != name else name)
    assert missing == []
