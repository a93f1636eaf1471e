"""Reading a config.json, with errors that name the key."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from lmkin.architecture.decoder import Architecture
from lmkin.architecture.positions import DynamicNtk, Llama3Scaling, LongRope, Rotary, Yarn
from lmkin.errors import CheckpointError, UnknownSwitch

NAME_KEY = "lmkin_model_type"
"""In config.json: the name that a saved model was loaded under, since vendors' files may not tell."""

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_READ = (
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "attention_bias", "mlp_bias"),
    *("rms_norm_eps", "hidden_act", "attention_dropout", "sliding_window", "use_sliding_window", "layer_types"),
    *("max_window_layers", "_attn_implementation", "attn_implementation"),
)
# Keys with one of these words change what a network computes. Others name it, or concern training and tools.
_SWITCH = re.compile(
    r"(?:^|_)(?:act|activation|alibi|bias|cap|softcapping|clip|experts?|moe|multiplier|norm|layernorm|qk|residual"
    r"|rope|rotary|scale|scalar|scaling|window|softcap|nope|parallel_attn|parallel_block|per_layer_config)(?:_|$)"
)


def size(config: Mapping[str, Any], *keys: str) -> int:
    """The value of the first of `keys` that the config has, which must be a positive integer."""
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        raise CheckpointError(f"config.json lacks {' or '.join(keys)}.")
    if type(config[key]) is not int or not 0 < config[key] < 2**31:
        raise CheckpointError(f"In config.json, {key} must be a positive integer, not {config[key]!r}.")
    return int(config[key])


def require(config: Mapping[str, Any], **expected: Any) -> None:
    """Refuse a config in which one of these switches is set otherwise, since it describes another network."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    config = {**config, **rope} if isinstance(rope, Mapping) else config
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise UnknownSwitch(
                f"config.json has {key}={config[key]!r}, which describes another network than this family's "
                f"({key}={value!r})."
            )


def llama_style(
    config: Mapping[str, Any], known: Collection[str] = (), *, interleaved: bool = False, **differences: Any
) -> Architecture:
    """The network of a config with Llama's keys, as transformers 4 or 5 spells them.

    `differences` are fields of `Architecture`, and `interleaved` is that of `Rotary`. `known` are further keys that the
    caller has accounted for: any other switch that is set raises `UnknownSwitch`.
    """
    for key, value in config.items():
        if _SWITCH.search(key) and key not in (*_READ, *known) and value not in (None, False, 0, [], {}):
            raise UnknownSwitch(f"config.json sets {key}={value!r:.60} and its plugin does not know that key.")
    require(config, is_causal=True)
    hidden_size, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_dim = size(config, "head_dim") if config.get("head_dim") else hidden_size // heads
    activation = config.get("hidden_act") or "silu"
    if "activation" not in differences and str(activation) not in _ACTIVATIONS:
        raise UnknownSwitch(f"config.json has hidden_act={activation!r}, which is none of {', '.join(_ACTIVATIONS)}.")
    read = {
        "vocab_size": size(config, "vocab_size"),
        "hidden_size": hidden_size,
        "num_layers": size(config, "num_hidden_layers"),
        "num_heads": heads,
        "num_kv_heads": size(config, "num_key_value_heads", "num_attention_heads"),
        "head_dim": head_dim,
        "mlp_size": differences.get("mlp_size") or size(config, "intermediate_size"),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "max_positions": size({"max_position_embeddings": 2048, **config}, "max_position_embeddings"),
        "positions": None if "positions" in differences else read_rotary(config, head_dim, interleaved=interleaved),
        "windows": differences["windows"] if "windows" in differences else _windows(config),
        "activation": _ACTIVATIONS.get(str(activation)),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
        "tied_head": bool(config.get("tie_word_embeddings")),
        "attention_dropout": config.get("attention_dropout") or 0.0,
    }
    return Architecture(**read | differences)


def read_rotary(config: Mapping[str, Any], head_dim: int, *, interleaved: bool = False) -> Rotary:
    """From `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""
    section = config.get("rope_scaling") or config.get("rope_parameters") or {}
    try:
        outer = ("rope_theta", "partial_rotary_factor")
        rope = {key: config[key] for key in outer if config.get(key)} | _without_nulls(section)
        dims = int(head_dim * rope.pop("partial_rotary_factor", 1.0))
        is_proportional = rope.get("rope_type") == "proportional"  # Its frequencies are spread as over the whole head.
        return Rotary(
            dims=head_dim if is_proportional else dims,
            turning_pairs=dims // 2 if is_proportional and dims < head_dim else None,
            base=float(rope.pop("rope_theta", 10000.0)),
            interleaved=interleaved,
            **_scaling(rope, config),
        )
    except (AttributeError, KeyError, TypeError, ZeroDivisionError, OverflowError) as error:
        raise CheckpointError(f"config.json has broken rotary settings ({error!r}): {section!r:.200}") from None


def full_attention(
    config: Mapping[str, Any], other: str = "sliding_attention", *, usual: Callable[[int], object]
) -> list[bool]:
    """For each block, whether `layer_types` has `full_attention` and not `other`. Without that key, `usual` says."""
    count, kinds = size(config, "num_hidden_layers"), config.get("layer_types")
    if not kinds:
        return [bool(usual(index)) for index in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise CheckpointError(f"In config.json, layer_types must list the types of {count} layers.")
    if unknown := [kind for kind in kinds if kind not in ("full_attention", other)]:
        raise UnknownSwitch(f"config.json has {unknown[0]!r} in layer_types, which lmkin does not know.")
    return [kind == "full_attention" for kind in kinds]


def without_rotary_keys(config: Mapping[str, Any], *keys: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config without these keys in its rotary section, and that section as it was."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(section := config.get(name), dict):
        return dict(config), {}
    return {**config, name: {key: value for key, value in section.items() if key not in keys}}, section


def wrapped(
    config: Mapping[str, Any], describe: Callable[[dict[str, Any]], Architecture], *towers: str
) -> Architecture:
    """The text model of a vision or audio wrapper, which transformers keeps under `model.language_model`.

    `describe` takes its `text_config`. `towers` are the names of the wrapper's other modules.
    """
    if not isinstance(text := config.get("text_config"), dict):
        raise CheckpointError("config.json lacks text_config.")
    inner = describe(text | {key: config[key] for key in ("tie_word_embeddings",) if key in config})
    names, inside = inner.names, "model.language_model."
    outer = ("embedding", "blocks", "final_norm", "layer_embedding", "layer_projection", "layer_projection_norm")
    moved: dict[str, Any] = {role: getattr(names, role).replace("model.", inside, 1) for role in outer}
    older = ((r"^language_model\.model\.", inside), (r"^language_model\.lm_head\.", "lm_head."))
    alone = (r"^model\.(?=(layers|embed_tokens)\.)", inside)  # In an adapter that was trained on the text model alone.
    unused = (*names.unused, *(rf"(model\.)?{re.escape(tower)}\." for tower in towers))
    return replace(inner, names=replace(names, **moved, aliases=(*older, alone, *names.aliases), unused=unused))


def unwrapped(network: Architecture) -> Architecture:
    """A wrapper's text model by itself, as a GGUF file has it. Files and adapters may keep the wrapper's names."""
    inside = (r"^(model\.language_model|language_model\.model)\.", "model.")
    return replace(network, names=replace(network.names, aliases=(inside, *network.names.aliases)))


def unknown_mixer(config: Mapping[str, Any]) -> str | None:
    """The kind of mixer that a config shows, if it is a well-known one that lmkin has no part for."""
    config = text if isinstance(text := config.get("text_config"), dict) else config
    if config.get("kv_lora_rank"):
        return "latent attention (kv_lora_rank)"
    if isinstance(kinds := config.get("layer_types"), list) and set(map(str, kinds)) <= {"attention", "full_attention"}:
        return None
    key = next((key for key in config if re.fullmatch(r"mamba_d_state|(ssm_)?state_size|mamba_state_dim", key)), None)
    return key and f"Mamba blocks ({key})"


def _without_nulls(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _scaling(rope: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    kind, longest = rope.pop("rope_type", rope.pop("type", "default")), config.get("max_position_embeddings", 2048)
    length = rope.pop("original_max_position_embeddings", longest)
    length = config.get("original_max_position_embeddings") or length
    factor = float(rope.pop("factor", 1.0 if kind == "proportional" else longest / length))
    found: dict[str, Any]
    if kind in ("default", "linear", "proportional"):
        found = {"position_divisor": 1.0 if kind == "default" else factor}
    elif kind == "dynamic":
        found = {"dynamic": DynamicNtk(factor=factor, length=longest)}
    elif kind == "llama3":
        low, high = float(rope.pop("low_freq_factor")), float(rope.pop("high_freq_factor"))
        found = {"llama3": Llama3Scaling(factor=factor, length=length, low=low, high=high)}
    elif kind == "yarn":
        yarn = Yarn(factor=factor, length=length, low=rope.pop("beta_slow", 1.0), high=rope.pop("beta_fast", 32.0))
        shares = rope.pop("mscale", 0), rope.pop("mscale_all_dim", 0)
        own, common = (1 + 0.1 * share * math.log(max(factor, 1)) for share in (shares if all(shares) else (1, 0)))
        found = {"yarn": yarn, "amplitude": rope.pop("attention_factor", own / common)}
        found["smooth_yarn"] = not rope.pop("truncate", True)
    elif kind in ("longrope", "su"):
        short, long = (tuple(map(float, rope.pop(key))) for key in ("short_factor", "long_factor"))
        amplitude = rope.pop("attention_factor", math.sqrt(1 + math.log(max(factor, 1), length)))
        found = {"long_rope": LongRope(length=length, short=short, long=long), "amplitude": amplitude}
    else:
        raise UnknownSwitch(f"config.json asks for the rotary scaling {kind!r}, which lmkin does not know.")
    if rope:
        raise UnknownSwitch(f"config.json gives its rotary scaling {', '.join(rope)}, which lmkin does not know.")
    return found


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return ()
    window, first = size(config, "sliding_window"), config.get("max_window_layers") or 0
    windows = tuple(None if full else window for full in full_attention(config, usual=lambda index: index < first))
    return windows if any(windows) else ()
