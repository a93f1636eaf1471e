"""What a ChatGLM folder's files say about it. The two generations have the same tensors and vocabulary file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkin.architecture import size
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import UsageError

_GLM4_VOCABULARY_SIZE = 150_000


def identify(config: Mapping[str, Any], model_dir: Path) -> str | None:
    # The first ChatGLM-6B and GLM-4 share the model type, and are other models.
    if "position_encoding_2d" in config or size(config, "padded_vocab_size", "vocab_size") >= _GLM4_VOCABULARY_SIZE:
        return None
    tokenizer = read_optional_json(model_dir / "tokenizer_config.json")
    origins = [str(config.get("_name_or_path", "")).lower(), str(tokenizer.get("name_or_path", "")).lower()]
    # Saving under transformers 4 replaces the vendor's id by a local path, which is the weakest evidence.
    generations = (
        _generations(r"^(?:thudm|zhipuai|zai-org)/chatglm([23])-6b", origins)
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
    return f"{name}-base" if name == "chatglm3-6b" and origins[0].endswith("/chatglm3-6b-base") else name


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
