"""The parts that work on each token by itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lmkin.architecture.layers import Layer, inputs
from lmkin.architecture.parts import Part
from lmkin.architecture.records import Record, changed_fields, check_numbers, optional
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from lmkin.architecture.decoder import Architecture

ACTIVATIONS = ("silu", "gelu_tanh", "gelu")


@dataclass(frozen=True, kw_only=True, repr=False)
class Mlp(Part):
    """`down(activation(gate(x)) * up(x))`."""

    kind = "mlp"

    mlp_size: int
    mlp_bias: bool = False
    activation: str = "silu"
    ungated_mlp: bool = False
    """It is `down(activation(up(x)))`."""
    glu_limit: float = optional(0.0)
    """If set, it is `down(g * sigmoid(glu_slope * g) * (u + 1))`, where g is `min(gate(x), glu_limit)` and u is `up(x)`
    clamped to plus or minus `glu_limit`. Biases are added before the clamps."""
    glu_slope: float = optional(1.0)

    def __post_init__(self) -> None:
        _check_activation(self.activation)
        check_numbers(glu_limit=self.glu_limit, glu_slope=self.glu_slope)

    def features(self, network: Architecture) -> set[str]:
        return super().features(network) - {self.kind}

    def layers(self, network: Architecture) -> list[Layer]:
        return self.layers_at(network.names.gate_up, network.names.down, network.hidden_size)

    def layers_at(self, gate_up: tuple[str, ...], down: str, hidden: int) -> list[Layer]:
        roles = dict.fromkeys(("up",) if self.ungated_mlp else ("gate", "up"), self.mlp_size)
        return [
            *inputs(gate_up[-len(roles) :], roles, hidden, self.mlp_bias),
            Layer(down, {"down": hidden}, self.mlp_size, self.mlp_bias),
        ]


@dataclass(frozen=True, kw_only=True, repr=False)
class Experts(Record):
    """A softmax over the router's outputs weighs the `chosen` likeliest of `count` MLPs."""

    count: int
    chosen: int
    renormalized: bool = True
    """The chosen weights are scaled to add up to 1."""
    router_bias: bool = optional(False)
    sigmoid_router: bool = optional(False)
    """Each weight is the sigmoid of its output. `renormalized` then divides by the chosen weights' sum plus 1e-6."""
    choice_bias: bool = optional(False)
    """The vector of this name is added to the weights for choosing, but not for weighing."""
    expert_scales: bool = optional(False)
    """After `renormalized`, expert e's weight is multiplied by `expert_scales[e]`."""
    routed_scale: float = optional(1.0)
    """After `renormalized`, it multiplies every weight."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Mixture(Part):
    """The weighted sum of the chosen experts' outputs, each with its `down`'s bias. Expert 3's roles are `gate.3`,
    `up.3` and `down.3`."""

    kind = "experts"

    experts: Experts
    mlp: Mlp
    """What each expert is."""
    shared_expert: Mlp | None = optional(None)
    """Its output is added for every token. Its roles are `gate`, `up` and `down`."""
    shared_router: bool = optional(False)
    """That output is first multiplied by the sigmoid of the layer of this name, which has one row."""
    own_norms: bool = optional(False)
    """It reads the residual x itself, and gives
    `shared_post_norm(shared_expert(mlp_norm(x))) + experts_post_norm(experts(experts_norm(x)))`. The router reads x
    divided by its RMS (with the norms' epsilon), times the vector `router_scale`, divided by `sqrt(hidden_size)`."""

    def __post_init__(self) -> None:
        check_numbers(routed_scale=self.experts.routed_scale)
        if (self.shared_router or self.own_norms) and not self.shared_expert:
            raise CheckpointError("A mixture with shared_router or own_norms needs a shared_expert.")
        if not 0 < self.experts.chosen <= self.experts.count:
            raise CheckpointError(f"A token cannot choose {self.experts.chosen} of {self.experts.count} experts.")

    @property
    def norms_its_input(self) -> bool:
        return self.own_norms

    def layers(self, network: Architecture) -> list[Layer]:
        names, numbers = network.names, range(self.experts.count)
        router = Layer(
            names.router, {"router": len(numbers)}, network.hidden_size, self.experts.router_bias, in_mixture=True
        )
        plain = self.mlp.layers_at(names.expert_gate_up, names.expert_down, network.hidden_size)

        def holding(experts: Any, layer: Layer, path: str) -> Layer:
            roles = {f"{role}.{expert}": rows for expert in experts for role, rows in layer.roles.items()}
            return replace(layer, path=path, roles=roles, in_mixture=True)

        if names.stacked_experts:
            experts = [holding(numbers, layer, layer.path) for layer in plain]
        else:
            experts = [holding([n], layer, f"{names.experts}.{n}.{layer.path}") for n in numbers for layer in plain]
        return [router, *experts, *self._extras(network)]

    def features(self, network: Architecture) -> set[str]:
        return super().features(network) | (changed_fields(self.experts) - {"renormalized"})

    def _extras(self, network: Architecture) -> list[Layer]:
        names, hidden, experts = network.names, network.hidden_size, self.experts
        layers = (
            self.shared_expert.layers_at(names.shared_gate_up, names.shared_down, hidden) if self.shared_expert else []
        )
        if self.shared_router:
            layers.append(Layer(names.shared_router, {"shared_router": 1}, hidden))
        if self.own_norms:
            roles = ("mlp_norm", "shared_post_norm", "experts_norm", "experts_post_norm")
            layers += [*(network.norm(role, hidden) for role in roles), network.vector("router_scale", hidden)]
        vectors = (role for role in ("choice_bias", "expert_scales") if getattr(experts, role))
        return [*layers, *(network.vector(role, experts.count) for role in vectors)]


@dataclass(frozen=True, kw_only=True, repr=False)
class LayerInput(Part):
    """Brings in an embedding that the token has for this block: `layer_input_out(activation(layer_input_gate(x)) * e)`.

    x is the residual, with no norm before it. The output goes through `layer_input_norm`.

    Every block has this part or none. Block i's e is `(table + projected) / sqrt(2)`, where both are the i-th `size`
    numbers of a row of `num_layers * size`. `table` is the token's row of the outer `layer_embedding`, times
    `sqrt(size)`. `projected` is the outer `layer_projection` of the first block's input (so after `embedding_scale`),
    divided by `sqrt(hidden_size)`, with each block's share normed by the one `layer_projection_norm`.
    """

    kind = "layer_input"

    size: int
    activation: str

    def __post_init__(self) -> None:
        _check_activation(self.activation)

    def layers(self, network: Architecture) -> list[Layer]:
        names, hidden = network.names, network.hidden_size
        return [
            Layer(names.layer_input_gate, {"layer_input_gate": self.size}, hidden),
            Layer(names.layer_input_out, {"layer_input_out": hidden}, self.size),
        ]

    def outer_layers(self, network: Architecture) -> list[Layer]:
        names, width = network.names, network.num_layers * self.size
        return [
            Layer(names.layer_embedding, {"layer_embedding": network.vocab_size}, width),
            Layer(names.layer_projection, {"layer_projection": width}, network.hidden_size),
            network.norm("layer_projection_norm", self.size),
        ]


def _check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"The activation {name!r} is none of {', '.join(ACTIVATIONS)}.")
