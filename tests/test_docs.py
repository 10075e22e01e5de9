"""The manual's samples run."""

import re

import pytest

from support import ROOT

SAMPLES = {
    f"{page.name} {index}": code
    for page in sorted((ROOT / "docs").glob("*.md"))
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    )
    if code.startswith("import torch")  # the others are single lines, which other tests cover
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(SAMPLES[name], name, "exec"), {})
