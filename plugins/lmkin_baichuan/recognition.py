"""What a Baichuan folder's files say about it. No key names the generation, and the two compute differently."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkin import ChatOrBase
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.vocabulary import read_sentencepiece
from lmkin.errors import UsageError

_USER, _ASSISTANT = 195, 196
_BY_USER_PIECE = {"<reserved_102>": "baichuan", "<reserved_106>": "baichuan2"}
_BY_VOCABULARY_SIZE = {64000: "baichuan", 125696: "baichuan2"}


def identify(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase:
    generation = _BY_USER_PIECE.get(piece(model_dir, _USER) or "") or _BY_VOCABULARY_SIZE.get(
        config.get("vocab_size", 0)
    )
    scale = "13b" if is_13b(config) else "7b"
    if generation is None and config.get("architectures") == ["BaiChuanForCausalLM"]:
        generation = "baichuan"
    if generation is None:
        raise UsageError(
            f"The files in {model_dir} do not say whether it is Baichuan 1 or 2, which compute differently. Give the "
            f"name, baichuan-{scale} or baichuan2-{scale}, and the folder as model_dir= (--model-dir)."
        )
    name = f"{generation}-{scale}"
    if generation == "baichuan2" and (config.get("quantization_config") or {}).get("load_in_4bit"):
        return f"{name}-chat-4bits" if says_chat(model_dir) else base_or_chat(name, config, model_dir)
    return name if name == "baichuan-7b" else base_or_chat(name, config, model_dir)


def base_or_chat(base: str, config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase:
    """Saving a fine-tune often writes generation_config.json anew, without the role ids."""
    origins = re.findall(r"baichuan[^/\\]*?(chat|base)", str(config.get("_name_or_path", "")).lower())
    if says_chat(model_dir) or origins[-1:] == ["chat"]:
        return f"{base}-chat"
    is_told = origins or (model_dir / "generation_config.json").is_file()
    return base if is_told else ChatOrBase(chat=f"{base}-chat", base=base)


def is_13b(config: Mapping[str, Any]) -> bool:
    """The 13B has no `max_position_embeddings`, unless a tool added one."""
    return "max_position_embeddings" not in config or config.get("hidden_size") == 5120


def says_chat(model_dir: Path) -> bool:
    return "user_token_id" in read_optional_json(model_dir / "generation_config.json")


def role_ids(model_dir: Path) -> tuple[int, int]:
    generation = read_optional_json(model_dir / "generation_config.json")
    return generation.get("user_token_id", _USER), generation.get("assistant_token_id", _ASSISTANT)


def piece(model_dir: Path, index: int) -> str | None:
    if (model_dir / "tokenizer.model").is_file():
        pieces = read_sentencepiece(model_dir / "tokenizer.model").pieces
        return str(pieces[index].piece) if index < len(pieces) else None
    vocabulary = read_optional_json(model_dir / "tokenizer.json").get("model", {}).get("vocab", {})
    return next((text for text, own_index in vocabulary.items() if own_index == index), None)
