import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_in_the_manual_runs_and_checks_its_result(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "\nassert " in example
    exec(example, {})
