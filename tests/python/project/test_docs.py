"""The Python snippets of the docs and the examples in docstrings run as written."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import lorentzflow as lf

ROOT = Path(__file__).parents[3]
SOURCES = ROOT / "python"


def code_of(page):
    """The page's snippets in order, with each diff applied."""
    text = page.read_text(encoding="utf-8")
    return "\n".join(
        re.sub(r"(?m)^(-.*|[+ ])", "", code) if language == "diff" else code
        for language, code in re.findall(r"```(python|diff)\n(.*?)```", text, re.DOTALL)
    )


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if code_of(page)]
MODULES = [
    ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCES.glob("lorentzflow/**/*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


def needs_peers(name):
    for peer in ("geoopt", "flow_matching"):
        if peer in name.replace("-", "_"):
            pytest.importorskip(f"lorentzflow.compat.{peer}", exc_type=ImportError)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    needs_peers(page.name)
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), f"the snippets of {page.name}", "exec"), {})


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    needs_peers(name)
    module = importlib.import_module(name)
    result = doctest.testmod(module, extraglobs={"torch": torch, **vars(lf), **vars(module)})
    assert result.attempted > 0
    assert result.failed == 0
