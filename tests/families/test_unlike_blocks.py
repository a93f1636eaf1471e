"""Blocks that differ from one another, through every job, against transformers' layers put together by hand."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer, Qwen3MoeRotaryEmbedding

import lmkin
from lmkin import lowbit
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.architecture import NAME_KEY, Attention, Block, Experts, Mixture, Mlp, Rotary, llama_style
from lmkin.engine.adapter import read_adapter
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.host.resolve import resolve
from lmkin.kit.checks import CHECKS, Subject
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin.modeling.description_check import why_untrusted
from lmkin.testing import write_tiny_checkpoint
from lmkin.weights.folder import open_weights
from tests.families.modern import SIZES, write_modern
from tests.lowbit.support import assert_same_logits, random_ids
from tests.support import edit_json

IDS = random_ids(1, 40)
# Heads, key/value heads, head size, rotary base, window, MLP width, experts.
SHAPES = [
    (4, 2, 16, 1e4, None, 96, 0),
    (2, 1, 48, 50.0, 7, 32, 5),
    (6, 6, 8, 1e6, None, 160, 0),
    (3, 1, 32, 50.0, 7, 64, 3),
]


def describe(name, config):
    def block(heads, kv_heads, size, base, window, width, experts):
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": size}
        mixer = Attention(**sizes, positions=Rotary(dims=size, base=base), window=window, qk_norms=True)
        mlp = Mlp(mlp_size=width)
        mixture = experts and Mixture(experts=Experts(count=experts, chosen=2), mlp=mlp)
        return Block(mixer=mixer, feed_forward=mixture or mlp)

    return llama_style(config, num_layers=len(SHAPES), own_blocks=[block(*shape) for shape in SHAPES])


class UnlikeConfig(DecoderConfig):
    model_type = "unlike"
    describe = describe


class UnlikeForCausalLM(DecoderForCausalLM):
    config_class = UnlikeConfig


class Plugin:
    @lmkin.hookimpl
    def model_specs(self):
        return [lmkin.ModelSpec(name="unlike")]

    @lmkin.hookimpl
    def describe_decoder(self, model_type, config):
        return describe(model_type, config)

    @lmkin.hookimpl
    def model_class(self):
        return UnlikeForCausalLM


def stock_layer(heads, kv_heads, size, base, window, width, experts):
    """One of transformers' blocks with a config of its own, and what it takes beside its input."""
    own = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size, "rope_theta": base}
    own |= {"intermediate_size": width, "moe_intermediate_size": width, "num_experts": experts}
    config = Qwen3MoeConfig(**SIZES | own, num_experts_per_tok=2, norm_topk_prob=True, attn_implementation="eager")
    places = torch.arange(IDS.shape[1])
    distances = places[:, None] - places
    mask = torch.where((distances >= 0) & (distances < (window or len(places))), 0, -torch.inf)[None, None]
    turns = Qwen3MoeRotaryEmbedding(config)(mask, places[None])
    return Qwen3MoeDecoderLayer(config, 0), {"attention_mask": mask, "position_embeddings": turns}


@pytest.fixture
def unlike(tmp_path, register):
    """A folder, and its logits."""
    register(Plugin)
    torch.manual_seed(0)
    embedding, head = torch.randn(2, 288, 64) / 8
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head, "model.norm.weight": torch.ones(64)}
    hidden = embedding[IDS]
    for index, shape in enumerate(SHAPES):
        layer, arguments = stock_layer(*shape)
        for parameter in layer.requires_grad_(False).parameters():
            parameter.copy_(torch.randn_like(parameter) * parameter.shape[-1] ** -0.5 + (parameter.ndim == 1))
        hidden, state = layer(hidden, **arguments), layer.state_dict()
        stacks = (state.pop(f"mlp.experts.{name}", ()) for name in ("gate_up_proj", "down_proj"))
        for expert, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
            matrices = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
            state |= {f"mlp.experts.{expert}.{name}_proj.weight": matrix for name, matrix in matrices}
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in state.items()}
    folder = write_modern(tmp_path / "model", "llama3", rope_scaling=None)
    edit_json(folder / "config.json", model_type="unlike", num_hidden_layers=4, tie_word_embeddings=False)
    edit_json(folder / "config.json", **{NAME_KEY: "unlike"})
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder, torch.nn.functional.rms_norm(hidden, (64,), eps=1e-6) @ head.T


def engine_logits(folder, adapter=None):
    """In pieces, and in float."""
    stepper = open_stepper(open_weights(resolve(folder)))
    cache = stepper.new_cache("float32")
    handle = adapter and stepper.adapt(read_adapter(LoraAdapter(adapter), stepper.architecture))
    pieces = [stepper.step([Feed(cache, piece, len(piece), handle)])[0] for piece in np.split(IDS[0].numpy(), [33, 34])]
    assert cache.bytes_for(10) >= 4 * stepper.architecture.state_size(10) > 0
    return torch.from_numpy(np.concatenate(pieces))[None]


@torch.no_grad()
def test_the_shared_decoder_and_the_engine_give_the_logits_of_transformers_layers(unlike):
    folder, wanted = unlike
    assert_close(lmkin.get_model_tokenizer(folder, "float32")[0](IDS).logits, wanted, atol=1e-4, rtol=0)
    assert_close(engine_logits(folder), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("check", ["hooks", "cache", "padding", "save_and_reload", "merge"])
def test_the_checks_of_every_family_pass(unlike, check):
    CHECKS[check](Subject(resolve(unlike[0])))


@torch.no_grad()
def test_lora_in_the_engine_follows_peft(unlike, tmp_path):
    config = peft.LoraConfig(target_modules=r".*(self_attn|mlp)\.\w+_proj", r=4, init_lora_weights=False)
    model = peft.get_peft_model(lmkin.get_model_tokenizer(unlike[0], "float32")[0], config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_close(engine_logits(unlike[0], tmp_path / "adapter"), model(IDS).logits, atol=2e-4, rtol=0)


def test_an_export_that_cannot_hold_them_is_refused_by_name(unlike, tmp_path):
    with pytest.raises(lmkin.LmkinError, match="own_blocks"):
        lmkin.export_model(unlike[0], tmp_path / "model.gguf", "gguf")


@torch.no_grad()
def test_a_cache_with_unlike_heads_passes_between_the_paths(tmp_path, register, monkeypatch):
    monkeypatch.setitem(globals(), "SHAPES", [(*shape[:-1], 0) for shape in SHAPES])
    register(Plugin)
    config = {**SIZES, "num_hidden_layers": 4, "model_type": "unlike", NAME_KEY: "unlike"}
    model = lowbit.AutoModelForCausalLM.from_pretrained(write_tiny_checkpoint(tmp_path, config), load_in_4bit=True)
    cache, pieces = None, []
    for fast, ids in zip((True, False, True), IDS.tensor_split([20, 30], dim=1), strict=True):
        model.use_fast_path = fast
        output = model(ids, cache=cache)
        cache, pieces = output.cache, [*pieces, output.logits]
    assert lowbit.runtime_info(model).native_passes == 2
    assert_same_logits(torch.cat(pieces, dim=1), model(IDS, use_cache=False).logits)


@torch.no_grad()
@pytest.mark.parametrize("dense", [{"mlp_only_layers": [1]}, {"decoder_sparse_step": 2}])
def test_a_qwen3_mixture_with_some_dense_blocks(dense, tmp_path):
    folder = write_modern(tmp_path / "model", "qwen3_moe", num_hidden_layers=3, **dense)
    assert 0 < len(resolve(folder).architecture.mixtures) < 3 and why_untrusted(resolve(folder)) is None
    wanted = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    assert_close(engine_logits(folder), wanted, atol=1e-4, rtol=0)
    (exported,) = lmkin.export_model(folder, tmp_path / "stock", "transformers")
    assert_close(AutoModelForCausalLM.from_pretrained(exported)(IDS).logits, wanted, atol=1e-4, rtol=0)
    model = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert_same_logits(model(IDS).logits, model(IDS, use_cache=False).logits)
    assert lowbit.runtime_info(model).native_passes == 1
