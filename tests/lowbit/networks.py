"""Random decoders with awkward sizes, for the engine and written out in plain torch."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from lmkin.architecture import (
    Alibi,
    Architecture,
    Attention,
    Block,
    DynamicNtk,
    Experts,
    LongRope,
    Mixture,
    Mlp,
    ModuleNames,
    Rotary,
)
from lmkin.engine.adapter import AdapterWeights, TokenRows, Update
from lmkin.engine.decoder import NativeDecoder
from lmkin.engine.matrix import TiledMatrix
from lmkin.engine.network import Parameters
from lmkin.modeling.lowbit.matrix import as_float_matrix
from lmkin.modeling.lowbit.reference import round_inputs
from lmkin.weights.block_formats import HELD_FORMATS
from tests.lowbit.support import TYPES, assert_same_logits, from_blocks, pack, random_blocks

_PLAIN = Architecture(
    vocab_size=50,
    hidden_size=72,
    num_layers=2,
    mlp_size=56,
    norm_eps=1e-5,
    max_positions=64,
    num_heads=6,
    num_kv_heads=2,
    head_dim=40,
    positions=Rotary(dims=20),
)
_FUSED = ModuleNames(qkv=("qkv",), gate_up=("gate_up",))
_LONG_ROPE = LongRope(length=200, short=(1.5,) * 16, long=(3.0,) * 16)
_UNLIKE = (
    Block(
        mixer=Attention(num_heads=3, num_kv_heads=1, head_dim=16, positions=Rotary(dims=16, logn_length=9), window=9),
        feed_forward=Mixture(experts=Experts(count=3, chosen=2), mlp=Mlp(mlp_size=40, activation="gelu")),
    ),
    Block(
        mixer=Attention(num_heads=4, num_kv_heads=4, head_dim=72, positions=Alibi(), qk_norms=True, qkv_bias=True),
        feed_forward=Mlp(mlp_size=130, ungated_mlp=True),
        post_norms=True,
    ),
    Block(
        mixer=Attention(num_heads=10, num_kv_heads=2, head_dim=32, positions=Rotary(dims=8, interleaved=True)),
        feed_forward=Mixture(experts=Experts(count=17, chosen=1, renormalized=False), mlp=Mlp(mlp_size=33)),
    ),
    Block(
        mixer=Attention(num_heads=2, num_kv_heads=1, head_dim=40, positions=Rotary(dims=40, base=70.0)),
        feed_forward=Mlp(mlp_size=32, mlp_bias=True),
    ),
)
ARCHITECTURES = {
    name: replace(_PLAIN, **changes)
    for name, changes in {
        "plain": {"positions": Rotary(dims=20, ntk_length=16, logn_length=16)},
        "alibi": {"positions": Alibi(), "names": _FUSED, "qkv_bias": True, "mlp_bias": True, "activation": "gelu"},
        "grouped": {
            "names": _FUSED,
            "grouped_qkv": True,
            "layer_norm": True,
            "ungated_mlp": True,
            "out_bias": True,
            "head_bias": True,
            "residual_scale": 0.7,
            "logit_scale": 0.5,
            "activation": "gelu_tanh",
            "positions": Rotary(dims=40, interleaved=True, dynamic=DynamicNtk(factor=2.0, length=30)),
        },
        "windows": {
            "windows": (37, None),
            "window_positions": Rotary(dims=8, base=50.0),
            "attention_scale": 0.3,
            "offset_norms": True,
            "qk_norms": True,
            "post_norms": True,
            "embedding_scale": 3.0,
            "head_dim": 32,
            "attention_softcap": 4.0,
            "logit_softcap": 2.0,
            "positions": Rotary(dims=32, amplitude=1.2, long_rope=_LONG_ROPE),
        },
        "experts": {"experts": Experts(count=5, chosen=3), "windows": (1, 5)},
        "many experts": {"experts": Experts(count=35, chosen=2, renormalized=False), "num_layers": 1},
        "unlike blocks": {"num_layers": 4, "own_blocks": _UNLIKE},
    }.items()
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Network:
    """The matrices take the block types and the float types in turn."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.architecture, self._made = (shape := ARCHITECTURES[name]), list(ARCHITECTURES).index(name)
        self.outer = self._parts(shape.outer_layers())
        self.blocks = [self._parts(shape.block_layers(index)) for index in range(shape.num_layers)]

    def decoder(self, threads=1):
        return NativeDecoder(self.architecture, self.outer, self.blocks, threads)

    def adapter(self, rank):
        def floats(*shape):
            return as_float_matrix((torch.randn(shape) / shape[1] ** 0.5).to(_FLOATS[rank % 3]))

        shape, names = self.architecture, self.architecture.names
        paths = {name.removesuffix(".weight"): size for name, size in shape.linear_shapes().items()}
        skipped = (names.experts, names.router, "1.self_attn.k_proj", *[names.head] * (rank % 2))
        updates = {
            path: Update(floats(rank, columns), floats(rows, rank), 0.5)
            for path, (rows, columns) in paths.items()
            if not any(part in path for part in skipped)
        }
        with_rows = (names.embedding, names.head)[: 1 + rank % 2]
        return AdapterWeights(updates, {path: TokenRows([9, 3], floats(2, shape.hidden_size)) for path in with_rows})

    def _parts(self, layers):
        def weight(layer):
            if layer.columns is None:
                return (torch.rand(layer.rows) + (-0.5 if self.architecture.offset_norms else 0.5)).numpy()
            values = torch.randn(layer.rows, layer.columns) / layer.columns**0.5
            self._made += 1
            if self._made % 5 == 0 and layer.role not in ("router", "embedding"):
                form = replace(HELD_FORMATS["mxfp4"], order=torch.randperm(layer.columns).int().numpy().tobytes())
                blocks = random_blocks(form, layer.rows, layer.columns, self._made, layer.columns**-0.5)
                return from_blocks(torch.from_numpy(blocks), form, layer.columns).tiled
            kind = torch.float32 if "router" in layer.roles else (*TYPES, *_FLOATS)[self._made % (len(TYPES) + 3)]
            return pack(values, kind).tiled if kind in TYPES else as_float_matrix(values.to(kind))

        return {
            layer.role: Parameters(weight(layer), torch.randn(layer.rows).numpy() / 3 if layer.bias else None)
            for layer in layers
        }

    def logits(self, tokens, cache, adapter=None, prompt_length=0):
        """It checks the engine's `cache` and then attends to that, so a value rounded the other way cannot spread."""
        shape, adapter = self.architecture, adapter or AdapterWeights()

        def run(parts, layers, prefix, inputs):
            """By role, the outputs of those layers that have an input."""
            outputs = {}
            for layer in layers:
                if (role := layer.role) in inputs:
                    found = _linear(parts[role], inputs[role], adapter, prefix + layer.path)
                    outputs |= {name: found[:, rows] for name, rows in layer.row_numbers().items()}
            return outputs

        hidden = _values(self.outer["embedding"].weight)
        if own := adapter.token_rows.get(shape.names.embedding):
            hidden[own.ids] = _values(own.rows)
        hidden = hidden[tokens] * shape.embedding_scale
        for index, block in enumerate(self.blocks):

            def linear(roles, inputs, block=block, index=index):
                return run(block, shape.block_layers(index), shape.block_prefix(index), dict.fromkeys(roles, inputs))

            qkv = linear("qkv", self._norm(block, "attention_norm", hidden))
            attended = linear(["out"], self._attend(index, qkv, cache, prompt_length))["out"]
            hidden = hidden + shape.residual_scale * self._norm(block, "attention_post_norm", attended)
            mixed = self._feed_forward(shape.blocks[index].feed_forward, linear, self._norm(block, "mlp_norm", hidden))
            hidden = hidden + shape.residual_scale * self._norm(block, "mlp_post_norm", mixed)
        normed = self._norm(self.outer, "final_norm", hidden) * shape.logit_scale
        return _capped(run(self.outer, shape.outer_layers(), "", {"head": normed})["head"], shape.logit_softcap)

    def _norm(self, parts, role, inputs):
        if role not in parts:
            return inputs
        shape, weight = self.architecture, torch.from_numpy(parts[role].weight) + self.architecture.offset_norms
        if shape.layer_norm:
            return functional.layer_norm(inputs, weight.shape, weight, torch.tensor(parts[role].bias), shape.norm_eps)
        return functional.rms_norm(inputs, weight.shape, weight, shape.norm_eps)

    def _attend(self, index, qkv, cache, prompt_length):
        shape = self.architecture.blocks[index].mixer
        scheme, state = shape.positions, cache.mixers[index]
        query, key, value = (qkv[role].unflatten(1, (-1, shape.head_dim)).transpose(0, 1) for role in "qkv")
        query, key = self._norm(self.blocks[index], "q_norm", query), self._norm(self.blocks[index], "k_norm", key)
        places = torch.arange(query.shape[1])
        if isinstance(scheme, Rotary):
            speeds = [scheme.frequencies(prompt_length, max(prompt_length, place + 1)) for place in range(len(places))]
            turns = scheme.amplitude * torch.exp(1j * places[:, None] * torch.tensor(np.array(speeds)))
            dims = torch.arange(scheme.dims)
            first, second = dims.view(-1, 2).T if scheme.interleaved else dims.view(2, -1)
            for heads in (query, key):
                turned = torch.complex(heads[..., first], heads[..., second]) * turns
                heads[..., first], heads[..., second] = turned.real, turned.imag
            if scheme.logn_length:
                query = query * ((places + 1).log() / math.log(scheme.logn_length)).clamp_min(1)[:, None]
        group = shape.num_heads // shape.num_kv_heads
        dtype, heads, size = getattr(torch, cache.dtype), shape.num_kv_heads, shape.head_dim
        keys, values = (torch.from_numpy(buffer).view(dtype) for buffer in state.buffers[:2])
        keys = keys.view(heads, -1, size, 32).mT.flatten(1, 2)[:, : cache.length].float()
        values = values.view(heads, -1, state.capacity, 32).transpose(1, 2).flatten(2)[:, : cache.length, :size].float()
        for cached, own in ((keys, key), (values, value)):
            beyond_rounding = ((cached - own).abs() - own.abs() * torch.finfo(dtype).eps / 2).clamp_min(0)
            assert_same_logits((own + beyond_rounding).transpose(0, 1).flatten(1), own.transpose(0, 1).flatten(1))
        key, value = keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)
        scores = _capped(query @ key.mT * (shape.attention_scale or shape.head_dim**-0.5), shape.attention_softcap)
        distances = places[:, None] - places
        if isinstance(scheme, Alibi):
            scores -= torch.tensor(scheme.slopes(shape.num_heads))[:, None, None] * distances
        scores.masked_fill_((distances < 0) | (distances >= (shape.window or math.inf)), -math.inf)
        return (scores.softmax(-1) @ value).transpose(0, 1).flatten(1)

    def _feed_forward(self, part, linear, inputs):
        shape, experts = (part.mlp, part.experts) if isinstance(part, Mixture) else (part, None)

        def activate(values):
            if shape.activation == "silu":
                return functional.silu(values)
            return functional.gelu(values, approximate="tanh" if shape.activation == "gelu_tanh" else "none")

        def mlp(suffix):
            gate, up, down = (role + suffix for role in ("gate", "up", "down"))
            found = linear([gate, up], inputs)
            return linear([down], activate(found[up]) if shape.ungated_mlp else activate(found[gate]) * found[up])[down]

        if not experts:
            return mlp("")
        weights, chosen = linear(["router"], inputs)["router"].softmax(-1).topk(experts.chosen)
        weights /= weights.sum(-1, keepdim=True) if experts.renormalized else 1
        outputs = torch.stack([mlp(f".{expert}") for expert in range(experts.count)], dim=1)
        return (outputs.take_along_dim(chosen[..., None], dim=1) * weights[..., None]).sum(1)


def _values(matrix):
    return torch.from_numpy(matrix.lookup(np.arange(matrix.rows)))


def _linear(part, inputs, adapter, path):
    outputs = (round_inputs(inputs, part.weight.form) if isinstance(part.weight, TiledMatrix) else inputs) @ _values(
        part.weight
    ).T
    if update := adapter.updates.get(path):
        outputs += update.scale * inputs @ _values(update.a).T @ _values(update.b).T
    if own := adapter.token_rows.get(path):
        outputs[:, own.ids] = inputs @ _values(own.rows).T
    return outputs if part.bias is None else outputs + torch.from_numpy(part.bias)


def _capped(values, cap):
    return cap * (values / cap).tanh() if cap else values
