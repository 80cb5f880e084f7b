"""The manual's examples run, its links lead somewhere, and its site builds."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, mark=""):
    """A page's Python blocks that have this comment above them; by default, those that have none."""
    found = re.findall(r"^(?:<!-- ([^\n]*) -->\n+)?```python\n(.*?)^```", page.read_text(), re.M | re.S)
    return [code for comment, code in found if comment == mark]


def run(folder, *arguments):
    variables = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads spin, which is very slow beside other tests
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run(tmp_path, "page.py")


def test_the_tutorials_killed_run_resumes_to_the_same_weights(tmp_path):
    [script] = blocks(ROOT / "docs" / "tutorial.md", "train.py")
    (tmp_path / "train.py").write_text(script)

    def start(*arguments):
        return subprocess.Popen([sys.executable, "train.py", *arguments], cwd=tmp_path, stdout=subprocess.PIPE)

    with start("first.pkl", "0") as unbroken, start("second.pkl", "2") as killed:
        assert killed.stdout.readline().startswith(b"epoch 0")
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        resumed = run(tmp_path, "train.py", "second.pkl", "4").splitlines()
        expected = unbroken.stdout.read().decode().splitlines()[-1]
    assert resumed[0].startswith("resuming in epoch") and expected.startswith("hash") and resumed[-1] == expected


def test_the_quickstart_resumes_exactly_and_learns(tmp_path):
    output = run(tmp_path, ROOT / "examples" / "quickstart.py")
    assert "unbroken run: True" in output and float(re.search(r"([\d.]+)%", output)[1]) > 93


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_on_github(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and not anchor.startswith("batchline."):  # those are generated, and the site's build checks them
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_site_builds_with_every_public_name_and_needs_no_other_host(tmp_path):
    run(ROOT, "-m", "mkdocs", "build", "--site-dir", tmp_path)
    reference = (tmp_path / "reference.html").read_text()
    # A name has a heading, or a line under its class's "Attributes".
    anchors = set(re.findall(r'(?:<h\d id|<b><code><span title)="batchline\.([\w.]+)"', reference))
    interface = (ROOT / "tests" / "golden" / "interface.txt").read_text()
    assert {name for name in re.findall(r"^[\w.]+", interface, re.M) if "__" not in name} - anchors == set()
    assert ">Spec<" not in reference
    searched = (tmp_path / "search" / "search_index.json").read_text()
    assert "pad_last" in searched and "files/examples" not in searched
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*="(https?:)?//', page.read_text()), page.name


def test_a_broken_link_or_anchor_fails_the_sites_build(tmp_path):
    shutil.copytree(ROOT / "docs" / "site", tmp_path / "docs" / "site")
    (tmp_path / "mkdocs.yml").write_text(f"INHERIT: {ROOT / 'mkdocs.yml'}\nnav: null\nplugins: []\n")
    for name in "README.md", "CHANGELOG.md", "CONTRIBUTING.md":
        (tmp_path / name).write_text("# Title\n")
    (tmp_path / "docs" / "page.md").write_text("[one](gone.md) [two](../README.md#nowhere)\n")
    result = subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and re.search(r"WARNING.*gone\.md", result.stderr), result.stderr
    assert re.search(r"WARNING.*#nowhere", result.stderr), result.stderr
