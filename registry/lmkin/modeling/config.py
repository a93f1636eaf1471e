"""The config of a family on the shared decoder: the vendor's keys, read through the plugin's description."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from lmkin.architecture import NAME_KEY, Architecture
from lmkin.errors import CheckpointError

DECODED_KEY = "_lmkin_weights_are_decoded"
"""Set on a config whose model gets its weights from `lmkin.weights`, and so needs no packed layers."""

# What transformers and peft ask any config for, and where an Architecture has it.
_STANDARD_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "max_position_embeddings": "max_positions",
}


def layer_type(window: int | None) -> str:
    return "sliding_attention" if window else "full_attention"


class DecoderConfig(PreTrainedConfig):
    """A subclass sets `model_type`, and `describe` to its plugin's `describe_decoder`."""

    describe: ClassVar[Callable[[str, Mapping[str, Any]], Architecture]]
    tokenizer_classes: ClassVar[tuple[str, ...]] = ()
    """The names that the vendor's tokenizer_config.json may give, for `AutoTokenizer` to find."""
    older_model_types: ClassVar[tuple[str, ...]] = ()
    """What early uploads have as their `model_type`, for `AutoConfig` to find."""

    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads it from any config whose class transformers lacks.

    rope_scaling: ClassVar[Any] = None  # transformers would rename the key, and the vendor's code then lose it.

    use_cache: bool = True
    tie_word_embeddings: bool | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # Both point at the vendor's code, which a saved folder will not hold.
        kwargs.pop("auto_map", None)
        kwargs.pop("tokenizer_class", None)
        for alias, key in self.attribute_map.items():
            if key in kwargs:
                kwargs.pop(alias, None)
        scaling = {key: kwargs.pop(key) for key in ("rope_scaling",) if key in kwargs}
        super().__post_init__(**kwargs)
        for key, value in scaling.items():
            setattr(self, key, value)
        if self.tie_word_embeddings is None:
            del self.tie_word_embeddings  # So that the plugin's default applies.
        self.tie_word_embeddings = self.architecture.tied_head if NAME_KEY in kwargs else bool(self.tie_word_embeddings)
        if NAME_KEY in kwargs:
            self._state_windows(self.architecture)

    def _state_windows(self, architecture: Architecture) -> None:
        """transformers' caches and masks go by these two keys, whatever the vendor meant by them."""
        windows = [attention.window for attention in architecture.attentions.values()]
        if any(windows):
            self.sliding_window = max(filter(None, windows))
        if getattr(self, "sliding_window", None):
            self.layer_types = list(map(layer_type, windows))

    @property
    def architecture(self) -> Architecture:
        keys = {key: value for key, value in vars(self).items() if not key.endswith("_internal")}  # transformers' own
        if NAME_KEY not in keys:
            raise CheckpointError(
                f"This {self.model_type} config does not say which model it describes. Load it through lmkin, or set "
                f"its {NAME_KEY} to a name from `lmkin list`."
            )
        described = type(self).describe(keys[NAME_KEY], keys)
        return replace(described, packed_bits=None) if keys.get(DECODED_KEY) else described

    def __getattr__(self, name: str) -> Any:
        if name in _STANDARD_KEYS and NAME_KEY in vars(self):
            return getattr(self.architecture, _STANDARD_KEYS[name])
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
