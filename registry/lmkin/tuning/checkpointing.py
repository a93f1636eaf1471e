"""What happens at each checkpoint, and which weights become the result."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lmkin.checkpoints.side_files import copy_files
from lmkin.errors import CheckpointError
from lmkin.tuning import distributed
from lmkin.tuning.metrics import validation_losses
from lmkin.tuning.run_folder import RunFolder
from lmkin.tuning.saving import Description, save_adapter
from lmkin.tuning.seal import damage


class Checkpoints(TrainerCallback):
    """Has the validation loss measured at each checkpoint, and makes the checkpoint a whole adapter."""

    def __init__(self, folder: RunFolder, description: Description, *, keep_best: bool) -> None:
        self._folder, self._description, self._keep_best = folder, description, keep_best

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = control.should_save

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Each process writes its own random state.
        distributed.wait_for_everyone()
        distributed.on_first_process(lambda: self._folder.seal(state.global_step, self._description.write))
        distributed.on_first_process(lambda: self.prune(state))

    def prune(self, state: Any, latest: int = 2) -> None:
        """One checkpoint stays before the last, in case the disk loses part of that."""
        self._folder.prune(latest, self._losses(state))

    def publish(self, model: Any, state: Any) -> int:
        """Save the adapter, and return its step. The last checkpoint stays, so that the run can be made longer."""
        step, best = self._folder.best(self._losses(state)) or (state.global_step, None)

        def write(target: Path) -> None:
            if best is None or step == state.global_step:
                save_adapter(model, target, with_embeddings=self._description.with_embeddings)
            elif fault := damage(best):
                raise CheckpointError(
                    f"the best checkpoint, {best}, cannot be used: {fault}. --resume takes the next best."
                )
            else:
                copy_files({name: best / name for name in ("adapter_config.json", "adapter_model.safetensors")}, target)
            self._description.write(target)
            copy_files(self._description.tokenizer_files, target)

        self._folder.finish(write)
        self.prune(state, latest=1)
        return step

    def _losses(self, state: Any) -> dict[int, float]:
        return validation_losses(state.log_history) if self._keep_best else {}
