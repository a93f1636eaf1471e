"""transformers' Trainer, fed whole steps."""

from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers import PrinterCallback, Trainer, TrainingArguments

from lmkin.errors import UsageError
from lmkin.tuning.batches import Share, Steps, collate
from lmkin.tuning.distributed import average_gradients
from lmkin.tuning.loss import summed_loss
from lmkin.tuning.saving import save_adapter
from lmkin.tuning.settings import TuneSettings

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit"}
_SCHEDULES = {"constant": "constant_with_warmup"}


class _Arguments(TrainingArguments):
    # Loading has placed the model, perhaps across several GPUs.
    place_model_on_device = False

    @property
    def n_gpu(self) -> int:
        """Several GPUs in one process share out the layers. Seeing more than one, Trainer would use DataParallel."""
        return min(int(super().n_gpu), 1)


def training_arguments(settings: TuneSettings, folder: Path, steps: int, dtype: str) -> TrainingArguments:
    """Making these also joins the process group, under a launcher."""
    on_cpu = not torch.accelerator.is_available()
    interval = settings.save_steps or min(max(steps // 10, 10), 500)
    return _Arguments(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=_SCHEDULES.get(settings.schedule, settings.schedule),
        # Warm-up starts from a rate of 0, which a run of a few steps cannot spare.
        warmup_steps=int(settings.warmup * steps),
        optim=_OPTIMIZERS.get(settings.optimizer, settings.optimizer),
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        use_cpu=on_cpu,
        bf16=dtype == "bfloat16",
        fp16=dtype == "float16" and not on_cpu,
        activation_checkpointing=settings.gradient_checkpointing,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        save_steps=interval,
        report_to=_reporters(settings.reporters),
    )


def _reporters(names: list[str]) -> list[str]:
    """Trainer would find a misspelt or missing one only after the model is loaded."""
    if not names:
        return []
    from transformers.integrations import get_available_reporting_integrations

    installed = get_available_reporting_integrations()
    if unknown := [name for name in names if name not in (*installed, "all")]:
        raise UsageError(
            f"--report-to {unknown[0]}: there is no such tracker, or its package is not installed. "
            f"Installed: {', '.join(installed) or 'none'}. Try `pip install tensorboard`."
        )
    return list(installed) if "all" in names else names


class AdapterTrainer(Trainer):
    """A step is a `Share`: any number of forward passes, whose loss is the mean over the whole step's tokens."""

    control: Any
    saves_embeddings = False

    def __init__(
        self, model: Any, args: TrainingArguments, steps: Steps, held_out: Share | None, *, sharded: bool = False
    ) -> None:
        super().__init__(model=model, args=args, train_dataset=steps, eval_dataset=held_out)
        self.remove_callback(PrinterCallback)
        self._sharded = sharded
        for module in model.modules():
            if isinstance(module, LoraLayer) and self.accelerator.native_amp:
                # peft would widen each layer's input to float32, only for autocast to narrow it and keep the copy.
                module.cast_input_dtype_enabled = False
        if sharded:
            # Prepared this way, it gets mixed precision and is not wrapped in DDP later.
            self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        # With a generator of its own, the loader draws nothing from the one that dropout uses.
        return torch.utils.data.DataLoader(self.train_dataset, collate_fn=itemgetter(0), generator=torch.Generator())

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], None]:
        return [{"share": next(epoch_iterator)}], None

    def training_step(self, model: Any, inputs: dict[str, Share], num_items_in_batch: Any = None) -> torch.Tensor:
        share = inputs["share"]
        # Gradients are averaged over the processes, and their shares should add up.
        scale = self.args.world_size / share.trained_tokens
        total = torch.zeros((), device=self.args.device)
        if not model.training:
            model.train()
        for examples in share.passes:
            is_last = examples is share.passes[-1]
            with nullcontext() if is_last else self.accelerator.no_sync(model):
                loss = self._summed_loss(model, examples) * scale
                self.accelerator.backward(loss)
            total += loss.detach()
        if self._sharded:
            average_gradients(model.parameters())
        return total

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The mean loss over the held-out tokens. Trainer's own is a mean of batch means, with repeats as filling."""
        if self.eval_dataset is None:
            self.control.should_evaluate = False
            return {}
        self.model.eval()
        total = torch.zeros((), device=self.args.device)
        for examples in self.eval_dataset.passes:
            total += self._summed_loss(self.model, examples)
        self.model.train()
        if self._sharded:
            # Without a backward pass the root stays gathered, and saving would let go of it on one process only.
            self.model.reshard()
        metrics = {"eval_loss": self.accelerator.reduce(total, "sum").item() / self.eval_dataset.trained_tokens}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            save_adapter(self.model, Path(output_dir or self.args.output_dir), with_embeddings=self.saves_embeddings)

    def _summed_loss(self, model: Any, examples: Any) -> torch.Tensor:
        # Outside training, some models scale their positions by the length of each row.
        rows = collate(examples, with_mask=not model.training)
        batch = {name: tensor.to(self.args.device) for name, tensor in rows.items()}
        return summed_loss(model, self.model.get_base_model(), **batch)
