import re
from pathlib import Path

import pytest
from servers import ACCESS_KEY, SECRET_KEY
from storage.faulty import keys_under

from waypost.storage.locations import open_store

MANUAL = (Path(__file__).parents[2] / "docs" / "storage.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", MANUAL, re.DOTALL)


@pytest.mark.parametrize(("example", "files"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_in_the_manual_runs_and_writes_the_files_shown(example, files, moto, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    assert "assert " in example
    exec(example, {})
    for key in files.split():
        assert key in keys_under(open_store("s3://bucket"), key.partition("/")[0] + "/")
