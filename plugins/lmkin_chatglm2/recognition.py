"""What a ChatGLM folder's files say about it. ChatGLM 2 and 3 have the same tensors and vocabulary file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkin import ChatOrBase
from lmkin.architecture import size
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import UsageError

_GLM4_VOCABULARY_SIZE = 150_000
_VENDOR = "(?:thudm|zhipuai|zai-org)"


def identify(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    # The first ChatGLM-6B and GLM-4V share the model type, and are other networks.
    if "position_encoding_2d" in config or "vision_config" in config:
        return None
    tokenizer = read_optional_json(model_dir / "tokenizer_config.json")
    origins = [str(config.get("_name_or_path", "")).lower(), str(tokenizer.get("name_or_path", "")).lower()]
    if _is_fourth(config, tokenizer, model_dir):
        if origins[0].endswith("/glm-4-9b") and not tokenizer.get("chat_template"):
            return "glm-4-9b"
        chat = "glm-4-9b-chat-1m" if size(config, "seq_length") > 2**19 else "glm-4-9b-chat"
        return ChatOrBase(chat=chat, base="glm-4-9b")
    # Saving under transformers 4 replaces the vendor's id by a local path, which is the weakest evidence.
    generations = (
        _generations(rf"^{_VENDOR}/chatglm([23])-6b", origins)
        or _by_role_tokens(model_dir)
        or _generations(r"chatglm([23])[-_]6b", origins)
    )
    if len(generations) != 1:
        raise UsageError(
            f"The files in {model_dir} do not say whether it is ChatGLM2 or ChatGLM3, which differ in chat format and "
            "rotary scaling. Give the name, such as chatglm2-6b or chatglm3-6b, and the folder as model_dir= "
            "(--model-dir)."
        )
    name = f"chatglm{generations.pop()}-6b"
    if (config.get("rope_ratio") or 1) != 1:
        return f"{name}-32k"
    if name == "chatglm2-6b" and config.get("quantization_bit") == 4:
        return f"{name}-int4"
    if name == "chatglm2-6b" or re.fullmatch(rf"{_VENDOR}/chatglm3-6b", origins[0]):
        return name
    return f"{name}-base" if origins[0].endswith("/chatglm3-6b-base") else ChatOrBase(chat=name, base=f"{name}-base")


def _is_fourth(config: Mapping[str, Any], tokenizer: Mapping[str, Any], model_dir: Path) -> bool:
    return (
        size(config, "padded_vocab_size", "vocab_size") >= _GLM4_VOCABULARY_SIZE
        or tokenizer.get("tokenizer_class") == "ChatGLM4Tokenizer"
        or any(b'"<|begin_of_image|>"' in path.read_bytes() for path in model_dir.glob("tokenizer*.json"))
    )


def _generations(pattern: str, texts: list[str]) -> set[str]:
    return {generation for text in texts for generation in re.findall(pattern, text)}


def _by_role_tokens(model_dir: Path) -> set[str]:
    """Only ChatGLM3 has them. The vendor's tokenizer code, if it is there, is read as text."""
    code = model_dir / "tokenization_chatglm.py"
    texts = {path: path.read_bytes() for path in (code, *model_dir.glob("*token*.json")) if path.is_file()}
    if any(b"<|observation|>" in text for text in texts.values()):
        return {"3"}
    complete = (texts.get(code, b""), texts.get(model_dir / "tokenizer.json", b""))
    return {"2"} if any(b"[sMASK]" in text for text in complete) else set()
