"""Runs every snippet of the README and of docs/, and follows their links.

A page runs from top to bottom, in a folder that holds copies of `examples/` and `benchmarks/`. Its `python` blocks
share one namespace, and its `sh` blocks run under `bash -e`. Other blocks are not run. Words may follow the language:

    file=NAME   The block is saved under that name first, whatever its language.
    slow        It runs only under `-m thorough` and `-m gpu`.
    gpu         It runs only under `-m gpu`.
    install     It installs, downloads, or runs the tests themselves, so only its syntax is checked.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from support import python_path, require, require_program

import tkdsl as tk
from tkdsl.backends.cuda.launch.driver import require_gpu
from tkdsl.lowering.cpu import passes as cpu
from tkdsl.lowering.gpu import passes as gpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```([^\n`]*)\n(.*?)^\1```$", re.M | re.S)
LANGUAGES = {"python", "sh", "text", "c", "cpp", "cuda", "cmake", "json"}
MARKS = {"slow", "gpu", "install"}
INSTALLS = re.compile(r"\b(pip3?|apt|apt-get) install\b")


class Snippet(NamedTuple):
    line: int
    language: str
    marks: set
    file: str | None
    code: str


def snippets(page):
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        language, *words = fence[2].split() or [""]
        file = next((word.removeprefix("file=") for word in words if word.startswith("file=")), None)
        marks = {word for word in words if not word.startswith("file=")}
        yield Snippet(text.count("\n", 0, fence.start()) + 1, language, marks, file, textwrap.dedent(fence[3]))


def runs():
    for page in PAGES:
        found = [snippet.marks for snippet in snippets(page) if snippet.language in ("python", "sh")]
        if set() in found:
            yield pytest.param(page, set(), id=page.stem)
        if {"slow"} in found:
            yield pytest.param(page, {"slow"}, id=f"{page.stem}-slow", marks=pytest.mark.thorough)
        if any("gpu" in marks and "install" not in marks for marks in found):
            yield pytest.param(page, {"slow", "gpu"}, id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("examples", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    before = set(sys.modules)
    with mock.patch.dict(os.environ, PATH=programs, PYTHONPATH=python_path(ROOT)):
        yield tmp_path
    for name in set(sys.modules) - before:
        if name == "examples" or str(tmp_path) in str(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
            del sys.modules[name]


def require_what_they_need(code, allowed):
    require("cupy")
    for name in set(re.findall(r"\b(?:import|from) (torch|jax|triton|transformers)\b", code)):
        require(name)
    for name in set(re.findall(r"^(nvcc|cmake|torchrun)\b", code, re.M)):
        require_program(name)
    if "gpu" in allowed:
        try:
            require_gpu()
        except tk.BackendError as error:
            pytest.skip(error.message)


@pytest.mark.parametrize("page, allowed", list(runs()))
def test_the_snippets_run(page, allowed, folder):
    chosen, namespace = [snippet for snippet in snippets(page) if snippet.marks <= allowed], {"__name__": "page"}
    require_what_they_need("".join(snippet.code for snippet in chosen), allowed)
    assert not any(INSTALLS.search(snippet.code) for snippet in chosen), "a snippet that installs must be marked so"
    for snippet in chosen:
        path = folder / (snippet.file or f"{page.stem}_line_{snippet.line}.{snippet.language[:2]}")
        path.write_text(snippet.code, encoding="utf-8")
        if snippet.language == "python":
            exec(compile(snippet.code, path, "exec"), namespace)
        elif snippet.language == "sh":
            done = subprocess.run(["bash", "-e", path], capture_output=True, text=True, timeout=1800)
            assert done.returncode == 0, f"{page.name}:{snippet.line}\n{snippet.code}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_snippet_says_what_it_is_and_parses(page):
    for snippet in snippets(page):
        assert snippet.language in LANGUAGES and snippet.marks <= MARKS, f"{page.name}:{snippet.line}"
        if snippet.language == "python":
            compile(snippet.code, f"{page.name}:{snippet.line}", "exec")
        elif snippet.language == "sh":
            subprocess.run(["bash", "-n"], input=snippet.code, text=True, check=True)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    if not (target := page.parent / path if path else page).exists():
        return False
    headings = re.findall(r"^#+ (.*)", prose(target), re.M) if anchor else []
    return not anchor or anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_path_exists(page):
    """A path is relative to the root, or to a folder that the text beside it names."""
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|cuh?|diff|md))?)`", prose(page))
    folders = [ROOT, ROOT / "lowering", ROOT / "lowering" / "fusion", ROOT / "backends" / "sim"]
    missing = {path for path in paths if not any((folder / path).exists() for folder in folders)}
    assert missing <= {"failures/", "wheels/"}  # These are made at run time.


def passes_under(*headings):
    sections = prose(ROOT / "docs" / "architecture.md").split("\n### ")
    tables = "".join(section for section in sections if section.startswith(headings))
    return re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", tables, re.M)))


def test_the_architecture_page_lists_every_pass_in_order():
    assert passes_under("Every target", "The GPU") == [each.__name__ for each in gpu.KERNEL_PASSES + gpu.GRID_PASSES]
    assert passes_under("Every target", "The CPU") == [each.__name__ for each in cpu.KERNEL_PASSES + cpu.TILE_PASSES]
