import functools
import logging
import re
import subprocess
from pathlib import Path

import pytest

import safe_external_env
from testkit.envs import Rig
from testkit.samplers import needs_runner

ROOT = Path(__file__).parents[1]
REFERENCE = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))  # tests/guides/ runs these.
PAGES = [*REFERENCE, *GUIDES, ROOT / "CHANGELOG.md"]


def page_of_release(version, name):
    """Programs that users copied from an earlier manual must keep working."""
    if not (ROOT / ".git").exists():
        pytest.skip("the release is taken from the repository's history")
    commit = {"0.3.0": "5069b8b"}[version]
    return subprocess.check_output(["git", "show", f"{commit}:docs/{name}.md"], cwd=ROOT, text=True)


def samples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def faults_of(monkeypatch, caplog):
    """Runs samples, and lists what they left wrong in each env that they built, wherever they keep it."""
    envs, init = [], safe_external_env.SafeExternalEnv.__init__

    @functools.wraps(init)
    def remember(env, *arguments, **options):
        init(env, *arguments, **options)
        envs.append(env)

    monkeypatch.setattr(safe_external_env.SafeExternalEnv, "__init__", remember)

    def run(codes, filename="sample", **names):
        names["__name__"] = "sample"
        for code in codes:
            exec(compile(code, filename, "exec"), names)
        errors = [r.message for r in caplog.records if r.name == "safe_external_env" and r.levelno >= logging.ERROR]
        return errors + [f"{env} is left in use" for env in envs if env.open_episodes() or env.is_alive()]

    return run


@needs_runner
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("page", [page for page in REFERENCE if samples(page.read_text())], ids=lambda page: page.name)
def test_a_pages_samples_run_from_top_to_bottom(page, faults_of):
    assert faults_of(samples(page.read_text()), str(page)) == []


def test_a_sample_that_leaves_an_episode_open_or_whose_hook_fails_is_noticed(faults_of):
    with Rig(hook=lambda report: 1 / 0) as env:
        hook, left = faults_of(["env.end_episode(env.start_episode(), None)", "env.start_episode()"], env=env)
    assert "on_episode_closed" in hook
    assert left.endswith("is left in use")


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in REFERENCE)
    assert [name for name in safe_external_env.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for link in re.findall(r'(?:\]\(|src=")([^)"]*)', prose):
        target, _, anchor = link.partition("#")
        if target.startswith("https://"):
            continue
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f"]({page}" not in readme] == []
