"""adapter_config.json. Every field of peft's `LoraConfig` is in exactly one of the three tables below."""

import math
import re
from typing import Any

from lmkin.adapters.fields import Fields, is_count, is_list_of, is_number
from lmkin.errors import UsageError

CONFIG_FILE = "adapter_config.json"
USED = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform", "target_parameters", "use_dora"),
    *("lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "layer_replication"),
    *("init_lora_weights", "fan_in_fan_out", "use_bdlora", "base_model_name_or_path"),
)
# These shape training, or only say which tensors were saved. A start that changes the base is refused by its name.
WITHOUT_EFFECT = (
    *("revision", "inference_mode", "lora_dropout", "bias", "layers_pattern", "runtime_config", "megatron_core"),
    *("qalora_group_size", "velora_config", "monteclora_config", "eva_config", "loftq_config", "corda_config"),
    *("astra_config", "lora_ga_config", "merge_weights"),
)
REFUSED = {
    "alora_invocation_tokens": "aLoRA acts only on the tokens after its invocation, and merged weights act on all",
    "arrow_config": "Arrow picks adapters for each token",
    "kasa_config": "KaSA trains on a truncated base; use peft's merge_and_unload",
    "megatron_config": "the adapter belongs to Megatron's parallel layers",
    "use_qalora": "QA-LoRA pools the inputs of a GPTQ layer",
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
REBUILT_STARTS = ("pissa", "olora")


def read_start(settings: Fields) -> Any:
    """How the adapter was initialised, if its base can be had again from the files."""
    start = settings.fields.get("init_lora_weights") or True
    start = start.lower() if isinstance(start, str) else start
    if start not in (*PLAIN_STARTS, *REBUILT_STARTS):
        raise UsageError(
            f"{settings.path} has init_lora_weights {start!r}, which changes the base in a way that cannot be "
            "rebuilt from these files. Save the adapter with path_initial_model_for_weight_conversion; or, if the "
            "base that you give is that changed one, set init_lora_weights to true"
        )
    return start


class LoraSettings:
    def __init__(self, settings: Fields) -> None:
        self.settings = settings
        self.path = settings.path
        method = settings.fields.get("peft_type")
        if str(method).upper() != "LORA":
            raise UsageError(f"{self.path} has peft_type {method}; only LORA adapters can be merged")
        settings.refuse(REFUSED, (*USED, *WITHOUT_EFFECT))

        self.start = read_start(settings)

        def table(key: str, valid: Any) -> list[tuple[re.Pattern[str], Any]]:
            found = settings.get(key, lambda v: isinstance(v, dict) and all(map(valid, v.values())), "a table", {})
            return [(settings.compile(key, rf"(.*\.)?({name})$"), value) for name, value in found.items()]

        def names(key: str) -> list[str]:
            return settings.get(key, lambda value: is_list_of(value, str), "a list of names", [])

        self._rank = settings.get("r", is_count, "a positive integer", 8)
        self._alpha = settings.get("lora_alpha", is_number, "a number", 8)
        self._ranks, self._alphas = table("rank_pattern", is_count), table("alpha_pattern", is_number)
        self._rank_stabilized = settings.flag("use_rslora")
        self._targets, self._excluded = settings.patterns("target_modules"), settings.patterns("exclude_modules")
        layers = settings.get(
            "layers_to_transform", lambda v: type(v) is int or is_list_of(v, int), "layer numbers", []
        )
        self._layers = {layers} if isinstance(layers, int) else set(layers)
        self.use_dora, self.lora_bias = settings.flag("use_dora"), settings.flag("lora_bias")
        self.ensure_tying, self.fan_in_fan_out = settings.flag("ensure_weight_tying"), settings.flag("fan_in_fan_out")
        self.modules_to_save, self.target_parameters = names("modules_to_save"), names("target_parameters")
        self.task = settings.get("task_type", lambda value: isinstance(value, str), "a string")
        mapping = settings.get("auto_mapping", lambda value: isinstance(value, dict), "an object", {})
        self.model_class = mapping.get("base_model_class")
        self.base_name = str(settings.fields.get("base_model_name_or_path") or "")
        self.blocks = settings.get(
            "use_bdlora", lambda v: isinstance(v, dict) and is_count(v.get("nblocks", 1)), "an object", {}
        ).get("nblocks", 1)
        self.replication = settings.get(
            "layer_replication",
            lambda spans: is_list_of(spans, list) and all(is_list_of(s, int) and len(s) == 2 for s in spans),
            "a list of [start, end] pairs",
        )
        self.tokens = settings.get(
            "trainable_token_indices",
            lambda v: all(is_list_of(ids, int) for ids in (v.values() if isinstance(v, dict) else [v])),
            "a list of token ids, or a table of such lists",
        )

    @property
    def doubles_attention_output(self) -> bool:
        """peft before 0.22 added the update of `nn.MultiheadAttention.out_proj` twice, and training relied on it."""
        version = str(self.settings.fields.get("peft_version"))
        release = tuple(int(number) for number in re.findall(r"\d{1,9}", version)[:3])
        return release < ((0, 21, 1) if "dev" in version else (0, 22, 0))

    def rank_and_scale(self, *names: str) -> tuple[int, float]:
        """For the module that goes by `names`; the first that a pattern matches decides."""

        def pick(patterns: list[tuple[re.Pattern[str], Any]], default: Any) -> Any:
            return next((value for name in names for pattern, value in patterns if pattern.match(name)), default)

        rank = pick(self._ranks, self._rank)
        return rank, pick(self._alphas, self._alpha) / (math.sqrt(rank) if self._rank_stabilized else rank)

    def saves_whole(self, module: str) -> bool:
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def may_target(self, module: str) -> bool:
        """Whether any release of peft would put LoRA on the module."""
        if self._targets is None or str(self._targets).lower() == "all-linear":
            return not self._is_excluded(module)
        if isinstance(self._targets, str):
            return bool(self._match("target_modules", self._targets, module)) and not self._is_excluded(module)
        in_layers = not self._layers or module in self._targets or bool(self._layers & set(_numbers(module)))
        return module.endswith(tuple(self._targets)) and in_layers and not self._is_excluded(module)

    def surely_targets(self, module: str) -> bool:
        """Whether every release of peft would."""
        return (
            bool(self._match("target_modules", self._targets, module))
            and (not self._layers or (len(_numbers(module)) == 1 and _numbers(module)[0] in self._layers))
            and not (self._layers and self.settings.fields.get("layers_pattern") and not self._in_pattern(module))
            and not self._is_excluded(module)
            and not self.saves_whole(module)
        )

    def token_ids(self, *names: str) -> list[int] | None:
        """The trainable tokens that the config lists for the module going by `names`."""
        if not isinstance(self.tokens, dict):
            return self.tokens
        return next((ids for key, ids in self.tokens.items() for n in names if f".{n}".endswith(f".{key}")), None)

    def _in_pattern(self, module: str) -> bool:
        patterns = self.settings.patterns("layers_pattern")
        return any(f".{name}." in f".{module}" for name in ([patterns] if isinstance(patterns, str) else patterns))

    def _is_excluded(self, module: str) -> bool:
        return bool(self._match("exclude_modules", self._excluded, module))

    def _match(self, key: str, patterns: str | list[str] | None, module: str) -> object:
        if isinstance(patterns, str):
            return self.settings.compile(key, patterns).fullmatch(module)
        return any(f".{module}".endswith(f".{name}") for name in patterns or ())


def _numbers(module: str) -> list[int]:
    return [int(part) for part in module.split(".") if part.isascii() and part.isdigit()]
