"""No run is started under the name of another run's step."""

import os

import pytest
import torch

import waypost
from waypost import tools
from waypost.interop.dcp import Writer

WRITERS = {
    "Checkpointer": lambda location: waypost.Checkpointer(location, {"n": 0}),
    "a tier alone": lambda location: waypost.Checkpointer(None, {"n": 0}, local=waypost.Local(location)),
    "save": lambda location: waypost.save(location, {"n": 0}, step=30),
}


def train(location, total, *, step=None, **options):
    """The first step that it makes."""
    with waypost.Checkpointer(location, {"n": torch.zeros(())}, every=10, **options) as checkpointer:
        checkpointer.resume(step=step)
        return list(checkpointer.steps(total))[0]  # noqa: RUF015


@pytest.mark.parametrize("name", ["run@20", "run@25", "run@020/", "run/@20", "run/step_00000005-a0001"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_refuses_the_name_of_a_step(run, writer, name):
    train(run, 20)
    before = sorted(run.parent.rglob("*"))
    with pytest.raises(ValueError, match=r"names step \d+ of .*resume\(step=\d+\).*Fork"):
        WRITERS[writer](f"{run.parent}/{name}")
    assert sorted(run.parent.rglob("*")) == before


def test_it_does_though_the_script_has_made_that_folder(run):
    train(run, 20)
    os.makedirs(f"{run}@20/logs")
    with pytest.raises(ValueError, match="names step 20"):
        train(f"{run}@20", 25)


def test_so_do_a_dcp_writer_and_the_tools(run):
    import torch.distributed.checkpoint as dcp

    with waypost.Checkpointer(run, {"model": torch.nn.Linear(2, 2)}, every=10) as checkpointer:
        list(checkpointer.steps(20))
    with pytest.raises(BaseException, match="names step 20"):
        dcp.save({"n": torch.zeros(1)}, storage_writer=Writer(f"{run}@20"), no_dist=True)
    for write in (lambda dest: tools.copy(run, dest), lambda dest: tools.average([f"{run}@10", f"{run}@20"], dest)):
        with pytest.raises(ValueError, match="names a step"):
            write(f"{run}@20")
    assert not os.path.exists(f"{run}@20")


def test_in_a_bucket_too(moto, no_cloud):
    train(url := moto.new_url(), 10, storage_options=moto.options())
    with pytest.raises(ValueError, match="names step 10"):
        train(f"{url}@10", 20, storage_options=moto.options())


def test_both_remedies_go_on_from_that_step(run, tmp_path):
    train(run, 30)
    assert train(tmp_path / "branch", 25, init_from=waypost.Fork(f"{run}@20")) == 21
    assert train(run, 25, step=20) == 21


def test_a_name_that_is_no_step_is_a_run_and_stays_one(tmp_path):
    assert train(tmp_path / "pass@1", 10) == 1
    train(tmp_path / "pass", 10)
    assert train(tmp_path / "pass@1", 20) == 11
