"""A planned run: load the base, add the adapter, train, and fill the folder."""

import dataclasses
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, TaskType
from transformers import set_seed

from lmkin.adapters.merged import digest
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import BaseQuantization, record_of
from lmkin.checkpoints.atomic import check_room
from lmkin.checkpoints.config_edits import least_dtype
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.side_files import TOKENIZER_FILES, named_templates, side_files
from lmkin.compat.bitsandbytes import import_bitsandbytes
from lmkin.errors import StorageError, UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.loading.model import load_model
from lmkin.modeling.bnb import bnb_config, quantization_of
from lmkin.modeling.classes import is_encoder
from lmkin.modeling.devices import fast_dtype, supported_dtype
from lmkin.text.profile import as_ids, chat_profile, with_stop_ids
from lmkin.tuning import continuing, distributed
from lmkin.tuning.batches import Splitter, Steps
from lmkin.tuning.builders import wrap
from lmkin.tuning.checkpointing import Checkpoints
from lmkin.tuning.control_tokens import rows_to_train
from lmkin.tuning.metrics import Metrics, validation_losses
from lmkin.tuning.plan import DEFAULT_WINDOW, RunPlan, not_causal
from lmkin.tuning.progress import Progress
from lmkin.tuning.run_folder import RunFolder
from lmkin.tuning.saving import Description, write_failures
from lmkin.tuning.settings import ALL_LINEAR, FAMILY_TARGETS, TuneSettings, flag
from lmkin.tuning.targets import aimed
from lmkin.tuning.trainer import AdapterTrainer, training_arguments
from lmkin.weights.folder import is_quantized

logger = logging.getLogger(__name__)

# The settings that decide which weights a run reaches. The others may change when it resumes.
_FIXED = (
    *("rank", "dropout", "control_tokens", "learning_rate", "batch_size", "optimizer", "schedule", "warmup"),
    *("weight_decay", "max_grad_norm", "seed", "held_out"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneResult:
    folder: Path
    losses: list[float]
    """One for each step, those before a resume included."""
    held_out_loss: float | None
    """That of the saved adapter, on the held-out or the validation examples."""
    best_step: int | None
    """With `keep_best`, the step whose weights were saved."""


def train(
    resolved: ResolvedModel, plan: RunPlan, settings: TuneSettings, folder: RunFolder, start: LoraAdapter | None
) -> TuneResult:
    import_bitsandbytes()
    dtype = settings.dtype or _fast_dtype(resolved)
    with distributed.launched_run() as launcher_shards:
        args = training_arguments(settings, folder.path, plan.steps, dtype)
        sharded = _is_sharded(settings, launcher_shards, args.world_size)
        base = fingerprint(resolved.folder)
        identity = _identity(settings, dtype, base, plan, start)
        distributed.require_agreement({**identity, "the number of steps": plan.steps})
        with distributed.held_by_first_process(folder.lock()):
            kept = distributed.on_first_process(lambda: folder.checkpoints_to_keep(identity, plan.steps))
            quantization = BaseQuantization(method=settings.quantization or "none", dtype=dtype)
            model = _load_base(resolved, plan, quantization, args, sharded=sharded)
            description = _describe(resolved, plan, model, base, start)
            resumed = kept[-1] if kept else None
            model = _adapt(model, resolved, plan, settings, start, resumed)
            distributed.on_first_process(lambda: _check_room(model, folder, 3 + settings.keep_best - len(kept)))
            if sharded:
                distributed.shard_base(model, args.device)
                logger.info("The base is sharded over %d processes.", args.world_size)
            distributed.on_first_process(lambda: folder.begin(identity, plan.steps, kept))
            trainer = _trainer(model, args, plan, settings, sharded=sharded)
            trainer.saves_embeddings = description.with_embeddings
            checkpoints = Checkpoints(folder, description, keep_best=settings.keep_best)
            _run(trainer, checkpoints, folder, resumed)
            step = distributed.on_first_process(lambda: checkpoints.publish(model, trainer.state))
    return TuneResult(
        folder=folder.path,
        losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        held_out_loss=validation_losses(trainer.state.log_history).get(step),
        best_step=step if settings.keep_best else None,
    )


def _fast_dtype(resolved: ResolvedModel) -> str:
    """bfloat16 where the hardware has it: float16 overflows in training, and a CPU emulates both slowly."""
    if least := least_dtype(resolved.config):  # Else training would start without what was merged into the base.
        return least if torch.accelerator.is_available() else "float32"
    if torch.accelerator.is_available():
        return str(supported_dtype("bfloat16", resolved)).removeprefix("torch.")
    features = torch.cpu.get_capabilities()
    is_native = features.get("avx512_bf16") or features.get("amx_bf16")
    # Without it, inference takes bfloat16 only where float32 would not fit.
    return "bfloat16" if is_native or fast_dtype(resolved) == torch.bfloat16 else "float32"


def _is_sharded(settings: TuneSettings, launcher_shards: bool, world_size: int) -> bool:
    if settings.fsdp and world_size == 1:
        raise UsageError("--fsdp shards over several processes; start them with torchrun or accelerate launch")
    sharded = (settings.fsdp or launcher_shards) and world_size > 1
    if sharded and settings.quantization == "int8":
        raise UsageError("FSDP2 cannot shard int8 weights; use --quant nf4 or fp4, or leave out --fsdp")
    if settings.batch_size < world_size:
        raise UsageError(
            f"--batch-size counts the examples of all {world_size} processes; make it {world_size} or more"
        )
    return sharded


def _identity(
    settings: TuneSettings, dtype: str, base: str, plan: RunPlan, start: LoraAdapter | None
) -> dict[str, Any]:
    """What the first release did not have is `None` unless it is used, so that its runs still resume."""
    return {
        "the base model": base,
        "the examples or their tokens": plan.digest(),
        **{flag(name): getattr(settings, name) for name in _FIXED},
        "--alpha": settings.lora_alpha,
        "--targets": ",".join(settings.target_names),
        "--quant": settings.quantization,
        "--dtype": dtype,
        "--keep-best": settings.keep_best or None,
        "the adapter of --from-adapter": digest(start.tensors) if start else None,
    }


def _load_base(
    resolved: ResolvedModel, plan: RunPlan, quantization: BaseQuantization, args: Any, *, sharded: bool
) -> Any:
    options: dict[str, Any] = {}
    if quantization.method != "none":
        options["quantization_config"] = bnb_config(quantization, shardable=sharded)
    if args.device.type == "cpu" or (sharded and not options):
        # "auto" would spill to disk, where nothing trains. A base that is to be sharded may not fit one device.
        options["device_map"] = {"": "cpu"}
    model = load_model(resolved, quantization.dtype, tokenizer=plan.tokenizer, **options)
    if not model.can_generate() or model.config.is_encoder_decoder or is_encoder(model.config):
        raise not_causal(resolved)
    is_offloaded = {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values())
    if is_offloaded and args.device.type != "cpu" and not sharded:
        raise UsageError("the model does not fit the devices' memory; use --qlora, or more devices with --fsdp")
    if args.activation_checkpointing and not model.supports_gradient_checkpointing:
        raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing")
    if max(map(len, plan.training)) > DEFAULT_WINDOW and model.supports_gradient_checkpointing:
        args.activation_checkpointing = True  # It gives the same weights, and such activations seldom fit.
    return model


def _describe(
    resolved: ResolvedModel,
    plan: RunPlan,
    model: Any,
    base: str,
    start: LoraAdapter | None,
) -> Description:
    record = record_of(resolved, base, quantization_of(model, as_stored=is_quantized(resolved)))
    described = dataclasses.replace(resolved, folder=plan.folder)
    profile, templates, generation = chat_profile(described, plan.tokenizer), {}, None
    # Plain text teaches no format, but an adapter that had one keeps it.
    if plan.chat or (start and plan.tokenizer.chat_template):
        templates = named_templates(plan.tokenizer.chat_template)
        generation = with_stop_ids(profile.settings, as_ids(plan.chat and plan.chat.stop_ids, profile.stop_ids))
    tokenizer_files = side_files(plan.folder, TOKENIZER_FILES)
    return Description(record, templates, generation, tokenizer_files, continuing.brings_embeddings(start))


def _adapt(
    model: Any,
    resolved: ResolvedModel,
    plan: RunPlan,
    settings: TuneSettings,
    start: LoraAdapter | None,
    resumed: Path | None,
) -> Any:
    if start:
        model = continuing.resume_adapter(model, start)
        logger.info("Starting from %s, with its rank and targets.", start.folder)
    _check_token_ids(model, plan)
    if not start:
        set_seed(settings.seed)  # Every process starts from the same adapter.
        model = (
            _add_new_adapter(model, resolved, plan, settings)
            if resumed is None
            else _add_as_in(resumed, model, settings)
        )
    model.peft_config["default"].base_model_name_or_path = resolved.model_id or str(resolved.folder)
    trainable, total = model.get_nb_trainable_parameters()
    logger.info(
        "Training %s of %s parameters on %d examples for %d steps.",
        *(f"{trainable:,}", f"{total:,}", len({example.source for example in plan.training}), plan.steps),
    )
    return model


def _add_new_adapter(model: Any, resolved: ResolvedModel, plan: RunPlan, settings: TuneSettings) -> Any:
    names = settings.target_names
    config = LoraConfig(
        task_type=TaskType.CAUSAL_LM,
        r=settings.rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.dropout,
        target_modules=None if names == [FAMILY_TARGETS] else ALL_LINEAR if names == [ALL_LINEAR] else names,
        trainable_token_indices=rows_to_train(model, plan.tokenizer, plan.chat, settings.control_tokens),
    )
    return wrap(model, aimed(model, config, resolved.lora_targets(), text_only=True))


def _add_as_in(checkpoint: Path, model: Any, settings: TuneSettings) -> Any:
    """Another release may have chosen other layers and rows for the same settings."""
    config = LoraConfig.from_pretrained(str(checkpoint))
    config.lora_dropout = settings.dropout
    return wrap(model, config)


def _check_token_ids(model: Any, plan: RunPlan) -> None:
    rows = model.get_input_embeddings().weight.shape[0]
    largest = max(int(max(example.ids.max(), example.targets.max())) for example in (*plan.training, *plan.held_out))
    if largest >= rows:
        token = plan.tokenizer.convert_ids_to_tokens(largest)
        raise UsageError(f"the tokenizer gives {token!r} the id {largest}, but the model has only {rows} tokens")


def _check_room(model: Any, folder: RunFolder, checkpoints: int) -> None:
    """Two checkpoints stay while a third is written. Each has the adapter in float32, and two moments of it."""
    check_room(folder.path, max(checkpoints, 1) * 3 * 4 * model.get_nb_trainable_parameters()[0])


def _trainer(model: Any, args: Any, plan: RunPlan, settings: TuneSettings, *, sharded: bool) -> AdapterTrainer:
    splitter = Splitter(
        max_tokens=settings.micro_batch_tokens,
        device_type=args.device.type,
        rank=args.process_index,
        world_size=args.world_size,
        lockstep=sharded,
    )
    steps = Steps(
        plan.training, count=plan.steps, batch_size=settings.batch_size, seed=settings.seed, splitter=splitter
    )
    # A resting expert's adapters, or those of a tower from --from-adapter, get no gradient, and DDP would wait for one.
    args.ddp_find_unused_parameters = bool(model.config.sub_configs) or "expert" in " ".join(model.config.to_dict())
    return AdapterTrainer(model, args, steps, splitter.share(plan.held_out) if plan.held_out else None, sharded=sharded)


def _run(trainer: AdapterTrainer, checkpoints: Checkpoints, folder: RunFolder, resumed: Path | None) -> None:
    progress, metrics = Progress(), Metrics(folder.path, validates=trainer.eval_dataset is not None)
    for callback in (checkpoints, metrics, progress):
        trainer.add_callback(callback)
    if resumed:
        logger.info("Resuming from %s.", resumed)
    trainer.args.eval_on_start = resumed is None
    try:
        with write_failures(folder.path):
            trainer.train(resume_from_checkpoint=str(resumed) if resumed else None)
    except KeyboardInterrupt:
        logger.info("Stopped. The same command with --resume goes on from the last checkpoint.")
        raise
    except StorageError:
        if distributed.is_first_process():
            checkpoints.prune(trainer.state)
        raise
    except torch.OutOfMemoryError as error:
        raise UsageError(
            "the device ran out of memory. Try --gradient-checkpointing, --qlora, or a lower --micro-batch-tokens or "
            "--max-length."
        ) from error
    finally:
        progress.close()
        if distributed.is_first_process():
            with suppress(StorageError):
                metrics.draw()
