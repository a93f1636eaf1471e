"""What a low-bit model has beyond its transformers class: `save_low_bit` and the fast path."""

import functools
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from lmkin.architecture import Architecture
from lmkin.engine import native
from lmkin.engine.step import NotCovered
from lmkin.errors import UsageError
from lmkin.host.resolve import Location
from lmkin.modeling.lowbit import saving
from lmkin.modeling.lowbit.examination import module_types
from lmkin.modeling.lowbit.fast_path import FastDecoder

# The model that this thread is generating with, and its decoder or why it has none. It is checked once for the call.
_generating: ContextVar[tuple[Any, FastDecoder | str] | None] = ContextVar("lmkin_generating", default=None)


@dataclass
class _State:
    origin: saving.Origin
    architecture: Architecture | str
    module_types: dict[str, type]
    native_passes: int = 0
    last_refusal: str | None = None


class LowBitModel:
    """Mixed into a model's own class."""

    use_fast_path = True
    """Set it to False to run the modules one by one."""

    # transformers asks for this at every step, and would walk the parameters to find it.
    device = torch.device("cpu")

    _low_bit: _State

    def save_low_bit(
        self,
        save_directory: Location,
        *,
        max_shard_size: int | str = "2GB",
        overwrite: bool = False,
        safe_serialization: bool = True,
    ) -> None:
        """Write the model, with its source's tokenizer, for `load_low_bit`. The folder appears whole or not at all.

        An earlier save of the same model is replaced; another model's folder only with `overwrite`.
        `safe_serialization` is accepted for BigDL's sake: the files are always safetensors.
        """
        saving.save(self, self._low_bit.origin, save_directory, max_shard_size=max_shard_size, overwrite=overwrite)

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise UsageError("transformers could not read a low-bit model back. Call save_low_bit instead.")

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _blank_model, (type(self).__bases__[1],), self.__getstate__()


@dataclass(frozen=True)
class RuntimeInfo:
    low_bit: str
    instruction_set: str
    threads: int
    path: str
    """`fast` or `ordinary`: what a plain `generate` would take now."""
    reason: str | None
    """Why the path is the ordinary one."""
    native_passes: int
    """How many forward passes have taken the fast path so far."""
    last_refusal: str | None
    """Why the latest forward pass did not, if it did not."""

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.low_bit}, {self.instruction_set}, {threads}, {self.path} path" + (
            f" ({self.reason})" if self.reason else ""
        )


def runtime_info(model: Any) -> RuntimeInfo | None:
    """How a low-bit model runs, also from inside a peft model. None for any other model."""
    if (model := _inside(model)) is None:
        return None
    state, decoder = model._low_bit, _fast_decoder(model)
    return RuntimeInfo(
        low_bit=state.origin.form.name,
        instruction_set=native.instruction_set(),
        threads=torch.get_num_threads(),
        path="ordinary" if isinstance(decoder, str) else "fast",
        reason=decoder if isinstance(decoder, str) else None,
        native_passes=state.native_passes,
        last_refusal=state.last_refusal,
    )


def make_low_bit(model: PreTrainedModel, origin: saving.Origin, architecture: Architecture | str) -> PreTrainedModel:
    model.__class__ = _low_bit_class(model.__class__)
    model._low_bit = _State(origin, architecture, module_types(model))
    return model


def described_as(model: Any) -> Architecture | None:
    """The network that a low-bit model's fast path runs."""
    described = (inner := _inside(model)) and inner._low_bit.architecture
    return described if isinstance(described, Architecture) else None


def settled_path(model: Any) -> Context:
    """A context in which a low-bit model is not examined again at each pass. It must not change meanwhile."""
    context = copy_context()
    if (inner := _inside(model)) is not None:
        context.run(_generating.set, (inner, _fast_decoder(inner)))
    return context


def _inside(model: Any) -> Any:
    return next((module for module in model.modules() if isinstance(module, LowBitModel)), None)


def _fast_decoder(model: Any) -> FastDecoder | str:
    state = model._low_bit
    if isinstance(state.architecture, str):
        return state.architecture
    try:
        return FastDecoder(model, state.architecture, state.module_types, state.origin.form.name)
    except NotCovered as refusal:
        return str(refusal)


@functools.cache
def _low_bit_class(base: Any) -> Any:
    @functools.wraps(base.forward)  # `generate` reads the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state, generating = self._low_bit, _generating.get()
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or len(args) > 1:
            decoder: FastDecoder | str = "gradients are on, the model is being compiled, or arguments are positional"
        else:
            decoder = generating[1] if generating and generating[0] is self else _fast_decoder(self)
        if not isinstance(decoder, str):
            try:
                output = decoder.forward(*args, **kwargs)
            except NotCovered as refusal:
                decoder = str(refusal)
            else:
                state.native_passes, state.last_refusal = state.native_passes + 1, None
                return output
        state.last_refusal = decoder
        return base.forward(self, *args, **kwargs)

    # transformers and its pipelines know a model's class by its name.
    members = {
        "forward": forward,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    if hasattr(base, "generate"):

        @functools.wraps(base.generate)
        def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
            return settled_path(self).run(base.generate, self, *args, **kwargs)

        members["generate"] = generate
    return type(base.__name__, (LowBitModel, base), members)


def _blank_model(base: type) -> Any:
    return object.__new__(_low_bit_class(base))
