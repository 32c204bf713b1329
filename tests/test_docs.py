import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRANSCRIPTS = re.findall(r"```console\n\$ (.*?)\n(.*?)```", (ROOT / "docs/how-it-works.md").read_text(), re.S)


@pytest.mark.parametrize(("command", "shown"), TRANSCRIPTS, ids=[command.split()[-1] for command, _ in TRANSCRIPTS])
def test_the_walkthrough_shows_real_output(command, shown):
    printed = subprocess.run(shlex.split(command), cwd=ROOT, capture_output=True, text=True, check=True).stdout
    lines = iter(printed.splitlines())
    for expected in shown.splitlines():
        pattern = ".*".join(map(re.escape, expected.strip().split("...")))
        assert any(re.fullmatch(pattern, line.strip()) for line in lines), expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
