"""The contract with plugins.

A hook that takes `model_type` is called only on the plugin that owns that name. A plugin implements what differs from
the host's defaults, and takes only the arguments that it needs. Returning `None` leaves the answer to the host.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pluggy

from lmkin.architecture import Architecture, ModuleNames

if TYPE_CHECKING:
    import torch
    from tokenizers import Tokenizer
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

hookspec = pluggy.HookspecMarker("lmkin")
hookimpl = pluggy.HookimplMarker("lmkin")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model that a plugin offers by name."""

    name: str
    description: str = ""
    dtype: str | None = None
    """The dtype to load in, such as `"bfloat16"`. Without one, the checkpoint's own."""
    overflows_float16: bool = False
    """Its activations need the range of bfloat16, so float32 is taken wherever lmkin would choose float16."""
    family: str | None = None
    parameters: float | None = None
    """About how many parameters it has."""
    config_type: str | None = None
    """The `model_type` in its config.json. A folder with another one is refused under this name."""
    generic: bool = False
    """The name stands for any folder of an architecture, so another plugin's claim on a folder comes first."""


@dataclass(frozen=True, kw_only=True)
class ChatOrBase:
    """An answer of `identify_model` for files that fit both models. The host assumes `chat`, and says so."""

    chat: str
    base: str


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Where a model's files are: an id on a hub, or a local folder."""

    model_id: str
    revision: str | None = None
    ignore_patterns: Sequence[str] = ()
    """Glob patterns of files that are never downloaded."""
    former_ids: Sequence[str] = field(default=(), compare=False)
    """Ids that it had on this hub before it moved. A cached copy under one of them is used."""


@dataclass(frozen=True, kw_only=True)
class StockTokenizer:
    """What a BPE tokenizer class of transformers makes of a tokenizer.json, so that chats can start without it."""

    name: str = "TokenizersBackend"
    """This one takes the file as it is. The others keep only its vocabulary and its frame."""
    config_types: Collection[str] = ()
    """The model types for which `AutoTokenizer` takes it, whichever class their folder names."""
    tokens: Mapping[str, str] = field(default_factory=dict)
    """Its defaults, such as `{"eos_token": "</s>"}`."""
    pattern: str | None = None
    """What splits a byte-level vocabulary's text, in NFC."""
    pieces: Callable[[Tokenizer, Mapping[str, Any]], None] | None = None
    """For sentencepiece's spelling: sets the backend's way with spaces, given tokenizer_config.json."""
    spares_bytes: bool = False
    """A byte-level file that names this class is taken as it is."""


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """How a family writes a call of a tool in its reply."""

    start: str = ""
    """What opens a call, such as `<tool_call>`. If nothing does, a call is the whole reply."""
    end: str = ""
    """What closes it. If nothing does, it runs to the next `start` or to the end of the reply."""
    syntax: Literal["json", "name_then_json", "name_then_python"] = "json"
    """`json` is an object with `name` and `arguments` or `parameters`, or a list of those. In the other two, the name
    has a line of its own, and the arguments follow as a JSON object or as the keywords of a Python call."""
    opens_reply: bool = False
    """A call may also be the first thing in a reply, without `start`."""


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """How a family's chat models converse. Tuning teaches the same format to its base models."""

    template: str = ""
    """For checkpoints that have none of their own."""
    stop_tokens: Sequence[str] = ()
    """The tokens that end a reply. The first is the one that tuning teaches."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """`generate` options for `lmkin chat`, where the checkpoint says nothing of sampling."""
    stop_strings: Sequence[str] = ()
    """Texts that end a reply, in a format whose end is no single token."""
    tool_calls: ToolCallFormat | None = None
    """Only where lmkin cannot learn it from the template. It counts if it reads back the calls that that writes."""
    reasoning: tuple[str, str] | None = None
    """What opens and what closes the reasoning before an answer, if the template does not show it."""


@dataclass(frozen=True, kw_only=True)
class ExportMapping:
    """What a family becomes outside lmkin. The tensors' places follow from its `Architecture`."""

    stock_type: str | None = None
    """The name of an `ExportTarget`. The default is the simplest general one that computes the same."""
    gguf_type: str | None = None
    """The same for GGUF."""
    ollama_template: str | None = None
    """The family's chat template in Go's syntax, where its turns differ by more than their contents."""
    template_edits: Mapping[str, str] = field(default_factory=dict)
    """Replacements in the chat template's source, for parts that only the family's own tokenizer understands."""
    gguf_spellings: Mapping[str, str] = field(default_factory=dict)
    """New names for control tokens that llama.cpp would otherwise find inside words."""
    gguf_visible: Collection[str] = ()
    """Control tokens that llama.cpp must print, since its server reads calls and reasoning from the text."""
    normalizes: bool = False
    """The published tokenizer changes text as llama.cpp cannot, so `lmkin info` says that GGUF needs consent."""
    huge_inputs: bool = False
    """Some layer's inputs pass float16's range, so llama.cpp cannot run the family in Q4_1 or Q5_1."""
    refusal: str | None = None
    """Why no other tool computes this family."""


@dataclass(frozen=True, kw_only=True)
class ExportTarget:
    """An architecture of transformers or of llama.cpp, which models can be exported as."""

    to: str
    """`"transformers"` or `"gguf"`."""
    name: str
    """Its `model_type`, or its `general.architecture`."""
    names: ModuleNames | None = None
    """The default is the format's usual names, with nothing fused."""
    interleaved: bool = False
    """How it pairs rotary dimensions, as in `Rotary`."""
    features: Collection[str] = ()
    """Those of `Architecture.features()` that it computes."""
    needs: Collection[str] = ()
    """The features that it cannot do without."""
    refusal: Callable[[Architecture], str | None] = lambda architecture: None
    """Any other reason why it would compute something else."""
    settings: Callable[[Architecture], Mapping[str, Any]] = lambda architecture: {}
    """Its own keys for config.json, or for the GGUF's metadata, where `None` takes a usual key out."""
    separate_head: bool = False
    """It needs a head of its own, also where the model's is tied."""
    general: bool = False
    """It is offered to families that name no target."""
    reopen: Callable[[dict[str, Any], Mapping[str, Any]], Mapping[str, Any]] = lambda config, metadata: config
    """For GGUF, the way back: the config.json of the model in such a file. It is given one with Llama's keys and
    this name as its `model_type`, and the file's metadata without the `<name>.` in front of the keys. `qkv_bias` is set
    where the attention's output has no bias."""
    window_period: int = 0
    """For GGUF, if it has `windows` in some blocks: unless a file says otherwise, the last of every this many sees all
    tokens. `reopen` then gets `sliding_window` and `layer_types`."""
    tiled_heads: bool = False
    """For GGUF: value head h of a `GatedDelta` uses key head `h % key_heads`."""
    stripping_names: Collection[str] = ()
    """llama.cpp drops the white space after control tokens if a file's `general.name` holds one of these."""

    def computes(self, feature: str) -> bool:
        return feature in self.features or feature in self.needs

    def strips_spaces(self, title: str) -> bool:
        return any(word in title.lower() for word in self.stripping_names)


@hookspec
def model_specs() -> Iterable[ModelSpec] | None:
    """The models that this plugin owns."""


@hookspec
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    """The name of the model that a folder holds, or `None` if it is not this plugin's.

    `config` is the parsed config.json. Raise `lmkin.errors.UsageError` if the folder is this plugin's but its files do
    not say which model it is.
    """


@hookspec
def identify_tokenizer(tokenizer_class: str, model_dir: Path) -> str | None:
    """The name of a model whose tokenizer a folder has, or `None` if `tokenizer_class` is not this plugin's.

    It is asked about a model in another family's layout, whose tokenizer_config.json names the vendor's code.
    """


@hookspec(firstresult=True)
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    """Where the model is on `hub`, which is `"huggingface"` or `"modelscope"`."""


@hookspec(firstresult=True)
def get_tokenizer(
    model_type: str, model_dir: Path, default: Callable[[], PreTrainedTokenizerBase]
) -> PreTrainedTokenizerBase | None:
    """The tokenizer, with its chat template. `default()` gives `AutoTokenizer`'s."""


@hookspec
def stock_tokenizers() -> Iterable[StockTokenizer] | None:
    """transformers' tokenizer classes for this plugin's families. Any other family's folder may name one too."""


@hookspec(firstresult=True)
def special_tokens(model_type: str) -> Mapping[str, str] | None:
    """Tokenizer attributes to set, such as `{"pad_token": "<unk>"}`."""


@hookspec(firstresult=True)
def lora_targets(model_type: str) -> Sequence[str] | None:
    """The names of the modules that LoRA adapts by default."""


@hookspec(firstresult=True)
def load_weights(
    model_type: str,
    model_dir: Path,
    torch_dtype: torch.dtype | None,
    model_kwargs: dict[str, Any],
    default: Callable[..., PreTrainedModel],
) -> PreTrainedModel | None:
    """The model. `default(**more_kwargs)` is the host's loader, which refuses a missing, extra or misshapen tensor."""


@hookspec(firstresult=True)
def model_class(model_type: str) -> type[PreTrainedModel] | None:
    """The model's class, for an architecture that transformers lacks."""


@hookspec(firstresult=True)
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture | None:
    """The network as data, which the shared decoder, merging, the low-bit fast path and export work from."""


@hookspec(firstresult=True)
def sample_config(model_type: str) -> Mapping[str, Any] | None:
    """The keys that `describe_decoder` needs beyond Llama's sizes, to tell which jobs work before any download."""


@hookspec(firstresult=True)
def chat_format(model_type: str, model_dir: Path) -> ChatFormat | None:
    """The family's chat template and stop tokens, also when the model is a base model."""


@hookspec(firstresult=True)
def export_mapping(model_type: str) -> ExportMapping | None:
    """How `lmkin export` writes the model for stock transformers and for llama.cpp."""


@hookspec
def export_targets() -> Iterable[ExportTarget] | None:
    """Architectures of other tools, which any family can be exported as."""


@hookspec
def gguf_splitters() -> Mapping[str, Sequence[str]] | None:
    """llama.cpp's built-in ways to split text, by name: for each step of the pre-tokenizer, its pattern or type.

    A last step `ignore_merges` says that it takes a word of the vocabulary whole. The one step `byte_fallback` says
    that it does not split, and that tokens are spelled as sentencepiece's are.
    """


@hookspec
def ollama_parsers() -> Mapping[str, Sequence[str]] | None:
    """Ollama's own code for forms of calls, by name: markers that only that form has, then its end of a turn."""
