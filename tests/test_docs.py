"""Every Python sample in the manual runs. The samples of a page share their variables, in the order of the page."""

import contextlib
import re
import sys
from pathlib import Path

import pytest

import unified_attn as ua

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = ("torch", "mlx", "mlx_lm", "transformers")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text("utf-8"))], ids=lambda x: x.name
)
def test_samples_run(page, tmp_path, monkeypatch):
    text, variables = page.read_text("utf-8"), {"__name__": "__main__"}
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        for module in OPTIONAL:
            if any(re.search(rf"\b(import|from) {module}\b", sample) for sample in SAMPLE.findall(text)):
                pytest.importorskip(module)
        if "mlx" in "".join(SAMPLE.findall(text)) and sys.platform != "darwin":
            from tests import metal_standin

            stack.enter_context(metal_standin.installed())
        for sample in SAMPLE.finditer(text):
            lines_before = "\n" * text.count("\n", 0, sample.start(1))  # so that a traceback points into the page
            exec(compile(lines_before + sample[1], str(page), "exec"), variables)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_within_the_project_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), path


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in ua.__all__ if f"ua.{name}" not in reference] == []
