"""What training changes in a Transformers trainer, its callbacks and PEFT, beyond what the stock checkpoint holds."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

from waypost.interop import seams
from waypost.interop.carried import CarriedValues, Carrier, Companions
from waypost.state.markers import PerRank

with seams.importing("transformers"):
    from transformers.trainer import Trainer
    from transformers.trainer_callback import ExportableState

SUMS = {
    "loss": "_tr_loss",
    "logged_step": "_globalstep_last_logged",
    "flos": "current_flos",
    "total_loss": "_total_loss_scalar",
    "first_step": "_initial_global_step",
}
"""By the names under which they are stored: the attributes that the loop sets anew at each start."""
_NOT_CARRIED = frozenset(
    {
        *inspect.signature(Trainer.__init__).parameters,
        *SUMS.values(),
        *("model_wrapped", "deepspeed", "_signature_columns", "_train_batch_size"),
        "current_gradient_accumulation_steps",
        "_last_loaded_step",  # TRL's note of the weights that it has given to this process's vLLM.
    }
)


class TrainerExtras:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._trained: dict[str, Any] | None = None
        self._values: CarriedValues | None = None

    def _holders(self) -> dict[str, Carrier]:
        trainer, counts = self._trainer, Counter[str]()
        holders = {"trainer": Carrier(trainer, _NOT_CARRIED)}
        for callback in trainer.callback_handler.callbacks:
            kind = type(callback)
            # Those of Transformers hold progress bars and connections, and export whatever else they have.
            if not (isinstance(callback, ExportableState) or _is_built_in(kind)):
                counts[kind.__name__] += 1
                holders[f"{kind.__name__}{counts[kind.__name__]}"] = Carrier(callback, keeps_logs=False)
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if allocator := getattr(getattr(model, "base_model", None), "rankallocator", None):  # AdaLoRA's.
            holders |= {
                "model.ranks": Carrier(allocator, ("model",)),
                "model.ranks.config": Carrier(allocator.peft_config),
            }
        return holders

    def trained(self) -> dict[str, Any]:
        """The tensors of modules beside the model that the optimizer steps too, such as a loss's."""
        if self._trained is None:
            self._trained = Companions(self._holders(), self._trainer.model).trained_by(self._trainer.optimizer)
        return self._trained

    def begin(self) -> None:
        """Once the callbacks have heard that training begins. What changes from here on is training's doing."""
        holders = self._holders()
        self._values, self.companions = CarriedValues(holders), Companions(holders, self._trainer.model)
        self.companions.trained_by(self._trainer.optimizer)

    def items(self) -> dict[str, Any]:
        if self._values is None:
            return {}
        values, modules = self._values.state(), self.companions.changed()
        return {"carried": PerRank(values), **({"beside": modules} if modules else {})}

    def load(self, carried: Mapping[str, Any], callbacks: Mapping[str, Any], *, is_resized: bool) -> None:
        """The callbacks stay the script's objects, with the script's settings."""
        assert self._values is not None
        self._values.load(carried, self._trainer.args.device, is_resized=is_resized)
        for name, states in callbacks.items():
            alike = [each for each in self._trainer.callback_handler.callbacks if type(each).__name__ == name]
            for callback, state in zip(alike, states if isinstance(states, list) else [states], strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)


def _is_built_in(kind: type) -> bool:
    """Or a subclass of one, such as of the progress bar."""
    return any(
        each.__module__.startswith("transformers.") and each.__name__ != "TrainerCallback" for each in kind.__mro__
    )
