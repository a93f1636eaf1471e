"""A planned run: load the base, add the adapter, train, and fill the folder."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, TaskType
from transformers import MODEL_FOR_MASKED_LM_MAPPING, TrainerCallback, set_seed

from lmkin.adapters.record import AdapterRecord, BaseQuantization
from lmkin.checkpoints.atomic import check_room
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.side_files import TOKENIZER_FILES, copy_files, side_files
from lmkin.compat.bitsandbytes import import_bitsandbytes
from lmkin.errors import UsageError
from lmkin.modeling.bnb import bnb_config, float_modules
from lmkin.modeling.devices import fast_dtype
from lmkin.modeling.loading import load_model
from lmkin.resolve import ResolvedModel
from lmkin.text.profile import as_ids, chat_profile, with_stop_ids
from lmkin.tuning import distributed
from lmkin.tuning.batches import Splitter, Steps
from lmkin.tuning.builders import add_lora
from lmkin.tuning.control_tokens import rows_to_train
from lmkin.tuning.plan import RunPlan, not_causal
from lmkin.tuning.progress import Progress
from lmkin.tuning.run_folder import RunFolder
from lmkin.tuning.saving import Description, save_adapter
from lmkin.tuning.settings import ALL_LINEAR, FAMILY_TARGETS, TuneSettings, flag
from lmkin.tuning.trainer import AdapterTrainer, training_arguments

logger = logging.getLogger(__name__)

# The settings that decide which weights a run reaches. The others may change when it resumes.
_FIXED = (
    *("rank", "dropout", "control_tokens", "learning_rate", "batch_size", "optimizer", "schedule", "warmup"),
    *("weight_decay", "max_grad_norm", "seed", "held_out"),
)


def train(
    resolved: ResolvedModel, plan: RunPlan, settings: TuneSettings, folder: RunFolder, *, resume: bool
) -> list[dict[str, float]]:
    """Returns Trainer's log."""
    import_bitsandbytes()
    dtype = settings.dtype or _fast_dtype(resolved)
    with distributed.launched_run() as launcher_shards:
        args = training_arguments(settings, folder.path, plan.steps, dtype)
        sharded = _is_sharded(settings, launcher_shards, args.world_size)
        base = fingerprint(resolved.folder)
        identity = _identity(settings, dtype, base, plan)
        distributed.require_agreement({**identity, "the number of steps": plan.steps})
        with distributed.held_by_first_process(folder.lock()):
            checkpoint = None
            if resume:
                checkpoint = distributed.on_first_process(lambda: folder.checkpoint_to_resume(identity, plan.steps))
            quantization = BaseQuantization(method=settings.quantization or "none", dtype=dtype)
            model = _load_base(resolved, plan, quantization, args, sharded=sharded)
            description = _describe(resolved, plan, model, base, quantization)
            model = _adapt(model, resolved, plan, settings)
            distributed.on_first_process(lambda: _check_room(model, folder, is_resumed=checkpoint is not None))
            if sharded:
                distributed.shard_base(model, args.device)
                logger.info("The base is sharded over %d processes.", args.world_size)
            distributed.on_first_process(lambda: folder.begin(identity, plan.steps, checkpoint))
            trainer = _trainer(model, args, plan, settings, sharded=sharded)
            trainer.add_callback(_Checkpoints(folder, description))
            _run(trainer, checkpoint)
            distributed.on_first_process(lambda: folder.finish(lambda to: _save(model, resolved, description, to)))
    return trainer.state.log_history


def _fast_dtype(resolved: ResolvedModel) -> str:
    """bfloat16 where the hardware has it: float16 overflows in training, and a CPU emulates both slowly."""
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if torch.accelerator.is_available():
        return "bfloat16"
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


def _identity(settings: TuneSettings, dtype: str, base: str, plan: RunPlan) -> dict[str, Any]:
    return {
        "the base model": base,
        "the examples or their tokens": plan.digest(),
        **{flag(name): getattr(settings, name) for name in _FIXED},
        "--alpha": settings.lora_alpha,
        "--targets": ",".join(settings.target_names),
        "--quant": settings.quantization,
        "--dtype": dtype,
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
    is_encoder = type(model.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(model.config, "is_decoder", False)
    if not model.can_generate() or model.config.is_encoder_decoder or is_encoder:
        raise not_causal(resolved)
    if (
        args.device.type != "cpu"
        and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values())
        and not sharded
    ):
        raise UsageError("the model does not fit the devices' memory; use --qlora, or more devices with --fsdp")
    if args.activation_checkpointing and not model.supports_gradient_checkpointing:
        raise UsageError(f"{type(model).__name__} does not support --gradient-checkpointing")
    rows = model.get_input_embeddings().weight.shape[0]
    largest = max(int(max(example.ids.max(), example.targets.max())) for example in (*plan.training, *plan.held_out))
    if largest >= rows:
        token = plan.tokenizer.convert_ids_to_tokens(largest)
        raise UsageError(f"the tokenizer gives {token!r} the id {largest}, but the model has only {rows} tokens")
    return model


def _describe(
    resolved: ResolvedModel, plan: RunPlan, model: Any, base: str, quantization: BaseQuantization
) -> Description:
    if quantization.method != "none":
        quantization = dataclasses.replace(quantization, float_modules=float_modules(model))
    record = AdapterRecord(
        model_type=resolved.model_type,
        hub=resolved.hub,
        model_id=resolved.model_id or str(resolved.folder),
        revision=resolved.revision,
        fingerprint=base,
        quantization=quantization,
    )
    if plan.chat is None:
        return Description(record, None, None)
    profile = chat_profile(resolved, plan.tokenizer)
    stops = as_ids(plan.chat.stop_ids, profile.stop_ids)
    return Description(record, plan.chat.template, with_stop_ids(profile.settings, stops))


def _adapt(model: Any, resolved: ResolvedModel, plan: RunPlan, settings: TuneSettings) -> Any:
    names = settings.target_names
    config = LoraConfig(
        task_type=TaskType.CAUSAL_LM,
        r=settings.rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.dropout,
        target_modules=None if names == [FAMILY_TARGETS] else ALL_LINEAR if names == [ALL_LINEAR] else names,
        trainable_token_indices=rows_to_train(model, plan.tokenizer, plan.chat, settings.control_tokens),
    )
    # Every process starts from the same adapter.
    set_seed(settings.seed)
    model = add_lora(model, config, resolved.lora_targets())
    model.peft_config["default"].base_model_name_or_path = resolved.model_id or str(resolved.folder)
    trainable, total = model.get_nb_trainable_parameters()
    logger.info(
        "Training %s of %s parameters on %d examples for %d steps.",
        *(f"{trainable:,}", f"{total:,}", len(plan.training), plan.steps),
    )
    return model


def _check_room(model: Any, folder: RunFolder, *, is_resumed: bool) -> None:
    """Two checkpoints stay while a third is written. Each has the adapter in float32, and two moments of it."""
    check_room(folder.path, (1 if is_resumed else 3) * 3 * 4 * model.get_nb_trainable_parameters()[0])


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
    # A vision tower's adapters, or a resting expert's, get no gradient, and DDP would wait for one.
    args.ddp_find_unused_parameters = bool(model.config.sub_configs) or "expert" in " ".join(model.config.to_dict())
    return AdapterTrainer(model, args, steps, splitter.share(plan.held_out) if plan.held_out else None, sharded=sharded)


def _run(trainer: AdapterTrainer, checkpoint: Path | None) -> None:
    progress = Progress()
    trainer.add_callback(progress)
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint)
    trainer.args.eval_on_start = checkpoint is None
    try:
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    except KeyboardInterrupt:
        logger.info("Stopped. The same command with --resume goes on from the last checkpoint.")
        raise
    except torch.OutOfMemoryError as error:
        raise UsageError(
            "the device ran out of memory. Try --gradient-checkpointing, --qlora, or a lower --micro-batch-tokens or "
            "--max-length."
        ) from error
    finally:
        progress.close()


def _save(model: Any, resolved: ResolvedModel, description: Description, folder: Path) -> None:
    save_adapter(model, folder)
    description.write(folder)
    copy_files(side_files(resolved.folder, TOKENIZER_FILES), folder)


class _Checkpoints(TrainerCallback):
    """Measures the held-out loss at each checkpoint, and makes the checkpoint a whole adapter."""

    def __init__(self, folder: RunFolder, description: Description) -> None:
        self._folder, self._description = folder, description

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = control.should_save

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Each process writes its own random state.
        distributed.wait_for_everyone()
        distributed.on_first_process(lambda: self._folder.seal(state.global_step, self._description.write))
