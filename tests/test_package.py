import graphlib
import re
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import waypost

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/recipes.md", "docs/monitoring.md"])
def test_a_pages_examples_run_in_their_order(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
    assert list(tmp_path.rglob("checkpoint.json"))


def test_the_docs_link_only_to_what_exists():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_there():
    assert all(getattr(waypost, name).__doc__ for name in waypost.__all__)


def test_listing_and_verifying_do_not_import_torch():
    run = str(ROOT / "tests" / "fixtures" / "version-1")
    script = f"import sys, waypost; c = waypost.checkpoints({run!r})[-1]; c.verify(); c.keys(); c.metrics; c.config"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], check=True)


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("waypost", cache_dir=None)
    # A package's own file only hands on the names of the others.
    files = [module for module in graph.modules if not graph.find_children(module)]
    imports = {module: graph.find_modules_directly_imported_by(module) & set(files) for module in files}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 100


def test_only_the_device_calls_an_accelerator():
    pattern = re.compile(r"torch\.(cuda|xpu|mps|accelerator)\b|\.is_cuda\b")
    users = [path.name for path in (ROOT / "src").rglob("*.py") if pattern.search(path.read_text(encoding="utf-8"))]
    assert users == ["device.py"]
