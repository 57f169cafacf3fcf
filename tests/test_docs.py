import re
from pathlib import Path

import pytest

import safe_external_env

from .support.samplers import needs_runner

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@needs_runner
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_a_pages_samples_run_from_top_to_bottom(page):
    names = {"__name__": "sample"}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), names)
    envs = [value for value in names.values() if isinstance(value, safe_external_env.SafeExternalEnv)]
    assert all(env.episode_stats().open == 0 for env in envs)


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in safe_external_env.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
