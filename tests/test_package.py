import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest

import waypost

ROOT = Path(__file__).parents[1]


WITH_EXAMPLES = ["guide", "recipes", "monitoring", "epochs", "checkpointer", "loading", "retention", "guard"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WITH_EXAMPLES)])
def test_a_pages_examples_run_in_their_order(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
    assert list(tmp_path.rglob("checkpoint.json"))


def headings_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"^#+ (.*)", prose, re.M)}


def test_the_docs_link_only_to_what_exists_and_the_readme_to_every_page():
    pages, in_readme = list(ROOT.glob("docs/*.md")), set()
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *pages]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not heading or heading in headings_of(target)), (page.name, path, heading)
            in_readme |= {target} if page.name == "README.md" else set()
    assert set(pages) <= in_readme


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


def test_a_plain_job_loads_no_kind_mode_or_converter_that_it_does_not_use(tmp_path):
    script = f"""
import sys, torch, waypost
state = {{"model": (model := torch.nn.Linear(2, 2)), "optim": torch.optim.AdamW(model.parameters())}}
for _ in range(2):
    with waypost.Checkpointer({str(tmp_path)!r}, state) as checkpointer:
        checkpointer.save(checkpointer.resume() + 1)
waypost.load({str(tmp_path)!r}, state)
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()

    def within(package):
        return {name.removeprefix(f"waypost.{package}.") for name in loaded if name.startswith(f"waypost.{package}.")}

    unused = {"deepspeed", "fragments", "ddp", "metrics", "loaders", "per_rank", "pieces", "subclasses"}
    assert {"modules", "optimizers"} <= within("state.kinds") and not within("state.kinds") & unused
    assert "in_memory" in within("recovery.tier") and not within("recovery.tier") & {"disk", "in_slots", "in_cache"}
    assert within("convert") == {"probing"} and not within("data")


def sources():
    return {path: path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py")}


def test_no_two_classes_have_one_name():
    names = Counter(name for text in sources().values() for name in re.findall(r"^class ([A-Z]\w*)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == ["Trainer"], "each framework's has its name"


def test_only_one_file_writes_intents_and_records():
    pattern = re.compile(r"(create|write|replace|replace_file)\([^)\n]*(record_key|intent_key|RECORD_NAME|INTENT_NAME)")
    assert [path.name for path, text in sources().items() if pattern.search(text)] == ["commit.py"]
