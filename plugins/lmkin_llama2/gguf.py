"""The ways in which Llama-shaped models split text, under llama.cpp's names."""

from lmkin import hookimpl

# The letters that have a case, as DeepSeek's first vocabulary lists them.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-"
    "\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-"
    "\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f"
    "\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_UNSPACED = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_ASCII_MARK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    threes, nordic = words + "{1,3}" + rest, " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
    third = "[A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    return {
        # Export writes the last of the names for one rule.
        **dict.fromkeys(("lfm2", "midm-2.0", "falcon-h1", "llama3", "llama-v3"), (threes, "ignore_merges")),
        **dict.fromkeys(("falcon3", "llama-bpe"), (threes, "ignore_merges")),
        **dict.fromkeys(("smaug-bpe", "chatglm-bpe", "glm4", "dbrx"), (threes,)),
        **dict.fromkeys(("minerva-7b", "exaone", "starcoder", "refact", "command-r"), ("Digits", "ByteLevel")),
        **dict.fromkeys(("codeshell", "smollm"), ("Digits", "ByteLevel")),
        **dict.fromkeys(("granite-docling", "trillion", "mellum", "a.x-4.0", "gigachat"), ("ByteLevel",)),
        **dict.fromkeys(("phi-2", "mpt", "olmo", "gpt-2"), ("ByteLevel",)),
        "deepseek-llm": ("[\r\n]", rf"\s?[{_CASED}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", _EAST_ASIAN, "Digits"),
        "deepseek-coder": ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, "Digits"),
        "deepseek-v3": (r"\p{N}{1,3}", _UNSPACED, _ASCII_MARK + third),
        "minicpm5": (r"\p{N}{1,3}", f"{words}+{rest}", "ignore_merges"),
        "poro-chat": (nordic,),
        "viking": (nordic, "Digits"),
    }
