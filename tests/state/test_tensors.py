from types import SimpleNamespace

import pytest
import torch
from kit import assert_same, bits, mlp, train
from torch import nn

import waypost
from waypost.state.memory import DTYPES


def save_blocking(run, state):
    waypost.save(run, state)


def save_staged(run, state):
    with waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.save(0)


both_ways = pytest.mark.parametrize("save", [save_blocking, save_staged])


def random_bits(dtype, *shape):
    high = 2 if dtype is torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@both_ways
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(run, save):
    saved = {name: random_bits(dtype, 3, 50) for name, dtype in DTYPES.items()}
    strided = {name: random_bits(dtype, 50, 3).t() for name, dtype in DTYPES.items()}
    save(run, {"plain": saved, "strided": strided})
    state = {"plain": {name: random_bits(dtype, 50, 3).t() for name, dtype in DTYPES.items()}, "strided": {}}
    waypost.load(run, state)
    assert len(saved) > 30
    assert_same(state, {"plain": saved, "strided": strided})


VIEWS = {
    "transposed": lambda: torch.randn(3, 4).t(),
    "sliced": lambda: torch.randn(6, 8)[1::2, 2:7:2],
    "expanded": lambda: torch.randn(3, 1).expand(3, 4),
    "unfolded": lambda: torch.randn(6).unfold(0, 3, 1),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "conjugated": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "negated": lambda: torch.randn(3, dtype=torch.complex64).conj().imag,
    "scalar": lambda: torch.randn(()),
    "empty": lambda: torch.randn(0, 3),
    "needs grad": lambda: torch.randn(3, requires_grad=True),
    "coo": lambda: torch.randn(3, 4).relu().to_sparse(),
    "csr": lambda: torch.randn(3, 4).relu().to_sparse_csr(),
    "csc": lambda: torch.randn(3, 4).relu().to_sparse_csc(),
}


@both_ways
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_any_strides_come_back(run, save, make):
    saved = make()
    save(run, {"live": saved, "new": [saved]})
    for state in ({"live": make()}, {"live": None}):
        waypost.load(run, state)
        assert_same(state["live"], saved)


@both_ways
def test_zeros_that_have_no_memory_are_stored_as_zeros(run, save):
    save(run, {"x": torch._efficientzerotensor(100_000)})
    assert_same(waypost.checkpoints(run)[0].read("x"), torch.zeros(100_000))


def test_a_strided_tensor_is_loaded_in_place_and_its_neighbours_are_left(run):
    waypost.save(run, {"x": torch.ones(2, 2)})
    base = torch.zeros(2, 4)
    waypost.load(run, {"x": base[:, ::2]})
    assert base.tolist() == [[1, 0, 1, 0]] * 2


def test_a_new_tensor_has_the_saved_memory_order_and_kind(run):
    waypost.save(run, {"x": VIEWS["channels last"](), "p": nn.Parameter(torch.ones(2))})
    state = {"x": None, "p": None}
    waypost.load(run, state)
    assert state["x"].is_contiguous(memory_format=torch.channels_last)
    assert type(state["p"]) is nn.Parameter and state["p"].requires_grad


def test_a_large_strided_tensor_passes_through_the_scratch_memory_in_parts(run):
    saved = torch.randn(3000, 6000)
    waypost.save(run, {"x": saved})
    live = torch.zeros(6000, 3000).t()
    waypost.load(run, {"x": live})
    assert torch.equal(live, saved)


def test_another_dtype_is_refused_unless_cast(run):
    saved = torch.randn(5)
    waypost.save(run, {"x": saved})
    live = torch.zeros(5, dtype=torch.bfloat16)
    with pytest.raises(waypost.MismatchError, match="x is bfloat16, but was saved as float32"):
        waypost.load(run, {"x": live})
    assert waypost.load(run, {"x": live}, cast=True).cast == ("x",)
    assert_same(live, saved.bfloat16())


@both_ways
def test_saving_and_loading_leave_a_storage_resizable(run, save):
    tensor = torch.ones(4)
    save(run, {"x": tensor})
    waypost.load(run, {"x": tensor})
    tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().nbytes() == 0


def test_saves_and_loads_work_in_and_out_of_inference_mode(run):
    with torch.inference_mode():
        state = {"x": torch.ones(2, 3).t()}
        checkpointer = waypost.Checkpointer(run, state)
        checkpointer.save(1)
        state["x"].zero_()
    checkpointer.save(2)
    assert checkpointer.resume(step=1) == 1 and state["x"].sum() == 6
    checkpointer.close()


def quantized(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = mlp(seed, width=32)
    quantize_(model, Int8WeightOnlyConfig())
    return model


@both_ways
def test_a_torchao_model_round_trips(run, save):
    saved, live, inputs = quantized(0), quantized(1), torch.randn(2, 5)
    assert type(saved[0].weight) is not nn.Parameter and not torch.equal(live(inputs), saved(inputs))
    save(run, {"model": saved})
    waypost.load(run, {"model": live})
    assert torch.equal(live(inputs), saved(inputs))
    made = waypost.checkpoints(run)[0].read("model/0.weight")
    assert type(made) is type(saved[0].weight) and bits(made.dequantize()) == bits(saved[0].weight.dequantize())


def test_a_quantized_model_and_a_plain_one_do_not_load_into_each_other(tmp_path):
    for name, saved, live in (("a", quantized(0), mlp(width=32)), ("b", mlp(width=32), quantized(0))):
        waypost.save(tmp_path / name, {"model": saved})
        with pytest.raises(waypost.MismatchError, match=r"model/0\.weight"):
            waypost.load(tmp_path / name, {"model": live})


def test_torchao_optimizer_state_is_rebuilt(run):
    from torchao.optim import AdamW8bit

    def make():
        model = mlp(width=1024)
        return {"model": model, "optim": AdamW8bit(model.parameters())}

    saved, live = make(), make()
    with torch.compiler.set_stance("force_eager"):
        train(*saved.values(), steps=2, seed=0)
        waypost.save(run, saved)
        waypost.load(run, live)
        for state in (saved, live):
            train(*state.values(), steps=2, seed=5)
    assert type(live["optim"].state[live["model"][0].weight]["exp_avg"]).__name__ == "OptimState8bit"
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


def test_the_generator_of_another_kind_of_accelerator_resumes(run, monkeypatch):
    """As MPS, it has neither `is_initialized` nor `current_device`."""
    generator = torch.Generator()
    runtime = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )

    class OnAnyDevice(type):
        def __call__(cls, *_):
            return type(generator)()

        def __instancecheck__(cls, value):
            return type(value) is type(generator)

    monkeypatch.setattr(torch, "get_device_module", {"mps": runtime}.__getitem__)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch, "Generator", OnAnyDevice("Generator", (), {}))
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(1)
    expected = torch.rand(3, generator=generator)
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.resume()
    assert torch.equal(torch.rand(3, generator=generator), expected)
