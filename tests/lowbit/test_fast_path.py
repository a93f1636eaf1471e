"""The fast path against the ordinary one."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import AttentionInterface, DynamicCache

import lmkin
from lmkin.architecture import Architecture, ModuleNames, Rotary
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from tests.families.modern import CONFIGS, write_modern
from tests.lowbit.support import TYPES, assert_same_logits, random_ids, threads
from tests.support import FAMILIES, MORE_VARIANTS, VARIANTS, checkpoint, expected_tensors, write_llama

GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None, "pad_token_id": 0}
KINDS = ["llama", "baichuan-7b", "baichuan2-13b", "chatglm3-6b-32k", "qwen-7b"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def load(llama):
    def load(variant="llama", low_bit="sym_int4", **options):
        folder = llama if variant == "llama" else checkpoint(variant)
        return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit, **options)

    return load


def both(model, call):
    """The result on the fast path, which must really have run, and then on the ordinary one."""
    start = runtime_info(model).native_passes
    fast = call()
    after = runtime_info(model)
    assert after.native_passes > start
    assert after.last_refusal is None
    model.use_fast_path = False
    ordinary = call()
    model.use_fast_path = True
    assert runtime_info(model).native_passes == after.native_passes
    return fast, ordinary


def left_padded(lengths):
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return random_ids(*mask.shape) * mask, mask


def assert_same_generation(model, ids, mask=None, **options):
    call = functools.partial(model.generate, ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True)
    fast, ordinary = both(model, lambda: call(**GREEDY | {"max_new_tokens": 8} | options))
    assert torch.equal(fast.sequences, ordinary.sequences)
    assert_same_logits(torch.stack(fast.logits), torch.stack(ordinary.logits))


@pytest.mark.parametrize(("variant", "low_bit"), list(zip([*VARIANTS, "llama"], TYPES * 3, strict=False)))
def test_every_family_with_a_left_padded_batch(load, variant, low_bit):
    assert_same_generation(load(variant, low_bit), *left_padded([9, 1, 5]))


@pytest.mark.parametrize("variant", [name for name in MORE_VARIANTS if name != "chatglm-6b"])
def test_the_other_families_on_the_shared_decoder(load, variant):
    assert_same_generation(load(variant), *left_padded([9, 1, 5]))


@pytest.mark.parametrize(("name", "low_bit"), list(zip(CONFIGS, TYPES * 3, strict=False)))
def test_transformers_classes_past_their_windows_and_original_lengths(tmp_path, name, low_bit):
    model = AutoModelForCausalLM.from_pretrained(write_modern(tmp_path, name), load_in_low_bit=low_bit)
    assert_same_generation(model, *left_padded([12, 3]), max_new_tokens=10)
    assert_same_generation(model, *left_padded([35, 20]), max_new_tokens=4)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_sliding_layers_are_reordered_and_cropped(tmp_path, options):
    model = AutoModelForCausalLM.from_pretrained(write_modern(tmp_path, "gemma2"), load_in_4bit=True)
    assert_same_generation(model, random_ids(1, 10).repeat(1, 3), **options)


def test_sliding_layers_pass_between_the_paths(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_modern(tmp_path, "mistral"), load_in_4bit=True)
    ids, cache, steps = random_ids(2, 70), DynamicCache(config=model.config), []
    for index in range(70):
        model.use_fast_path = index not in (0, 15, 16, 40, 60)
        steps.append(model(ids[:, index : index + 1], cache=cache).logits)
    assert_same_logits(torch.cat(steps, dim=1), model(ids).logits)
    assert cache.layers[0].keys.shape[2] == 15


@pytest.mark.parametrize("variant", KINDS)
def test_every_instruction_set_with_gaps_in_the_mask(load, variant, instruction_set):
    model, (ids, mask) = load(variant), left_padded([12, 7, 10, 12])
    mask[0, 4:7] = mask[3, 10:] = 0
    with threads(2):
        fast, ordinary = both(model, lambda: model(ids, attention_mask=mask).logits[mask.bool()])
    assert_same_logits(fast, ordinary)
    assert runtime_info(model).instruction_set == instruction_set


@pytest.mark.parametrize("variant", KINDS)
def test_long_contexts(load, variant):
    model, (ids, mask) = load(variant), left_padded([710, 330])
    fast, ordinary = both(model, lambda: model(ids[:, :700], attention_mask=mask[:, :700], logits_to_keep=300))
    # Over hundreds of tokens, inputs rounded the other way add up, though to far less than the rounding itself.
    assert (fast.logits - ordinary.logits).norm() < 0.01 * ordinary.logits.norm()
    # From one and the same cache, the paths agree closely again.
    steps = both(model, lambda: model(ids[:, 700:], attention_mask=mask, cache=copy.deepcopy(fast.cache)).logits)
    assert_same_logits(*steps)


@pytest.mark.parametrize("case", ["crossing", "long", "longer"])
@pytest.mark.parametrize("variant", ["qwen-7b", "qwen-7b-aug2023"])
def test_qwen_beyond_its_trained_length_follows_the_vendor(load, variant, case):
    model, expected = load(variant, "sym_int8"), expected_tensors(variant)
    output = model(expected[f"{case}_input_ids"], logits_to_keep=1)
    steps = [output.logits]
    for token in expected[f"{case}_greedy_ids"][0, -12:-1]:
        steps.append(model(token.view(1, 1), cache=output.cache).logits)
    vendor = expected[f"{case}_step_logits"]
    assert (torch.cat(steps, dim=1) - vendor).norm() < 0.04 * vendor.norm()
    assert runtime_info(model).native_passes == 12


@pytest.mark.parametrize("variant", KINDS)
def test_a_conversation_continues_on_its_cache(load, variant):
    model = load(variant)

    def converse():
        cache, ids, logits = DynamicCache(), random_ids(1, 0), []
        for turn in range(3):
            ids = torch.cat([ids, random_ids(1, 5, seed=turn)], dim=1)
            out = model.generate(
                ids, cache=cache, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, **GREEDY
            )
            ids, logits = out.sequences, [*logits, *out.logits]
            if turn == 1:
                cache.crop(-3)
        return ids, torch.stack(logits), cache.layers[1].keys, cache.layers[1].values

    (fast_ids, *fast), (ordinary_ids, *ordinary) = both(model, converse)
    assert torch.equal(fast_ids, ordinary_ids)
    for found, expected in zip(fast, ordinary, strict=True):
        assert_same_logits(found, expected)


def test_the_cache_grows_and_passes_between_the_paths(load, monkeypatch):
    monkeypatch.setattr("lmkin.engine.pages._SPARE_TOKENS", 1)
    model, ids, cache = load("baichuan-13b"), random_ids(2, 70), DynamicCache()
    expected, steps = model(ids).logits, []
    for index in range(70):
        model.use_fast_path = index not in (0, 5, 40)
        steps.append(model(ids[:, index : index + 1], cache=cache).logits)
    assert_same_logits(torch.cat(steps, dim=1), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models(load, dtype):
    model, ids = load("chatglm2-6b", torch_dtype=dtype), random_ids(2, 40)
    fast, ordinary = both(model, lambda: model(ids[:, 30:], cache=model(ids[:, :30]).cache))
    assert (fast.logits.dtype, fast.cache.layers[0].keys.dtype) == (dtype, dtype)
    assert (fast.logits - ordinary.logits).float().norm() < 0.04 * ordinary.logits.float().norm()


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"prefill_chunk_size": 4},
        {"prompt_lookup_num_tokens": 3},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
)
def test_other_ways_to_generate(load, options):
    assert_same_generation(load(), random_ids(1, 5).repeat(1, 2), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_not_convert": ["lm_head"]},
        {"rms_norm_eps": 0.5},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}},
    ],
)
def test_load_options_reach_the_fast_path(load, options):
    assert_same_generation(load(**options), *left_padded([9, 4]))


def test_embeddings_as_input_are_left_alone(load):
    model, embeddings = load(), torch.randn(2, 6, 64)
    given = embeddings.clone()
    assert_same_logits(*both(model, lambda: model(inputs_embeds=given).logits))
    assert torch.equal(given, embeddings)


def test_inference_mode():
    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(checkpoint("qwen-7b"), load_in_4bit=True)
        assert_same_generation(model, random_ids(1, 5))


def test_a_token_outside_the_vocabulary_is_an_error(load):
    with pytest.raises(IndexError):
        load()(torch.tensor([[5, 608]]))


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"labels": random_ids(1, 6)},
        {"use_cache": False},
        {"logits_to_keep": torch.tensor([1, 3])},
        {"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)},
    ],
)
def test_other_calls_take_the_ordinary_path(load, options):
    model = load()
    found = model(random_ids(1, 6), **options)
    assert runtime_info(model).native_passes == 0
    assert runtime_info(model).last_refusal
    assert runtime_info(model).path == "fast"
    model.use_fast_path = False
    expected = model(random_ids(1, 6), **options)
    assert found.keys() == expected.keys()
    assert torch.equal(found.logits, expected.logits)
    assert len(found.hidden_states or ()) == 3 * ("output_hidden_states" in options)


def test_a_static_cache_takes_the_ordinary_path(load):
    model, ids = load(), random_ids(1, 6)
    found = model.generate(ids, max_new_tokens=5, cache_implementation="static", **GREEDY)
    assert runtime_info(model).native_passes == 0
    assert torch.equal(found, model.generate(ids, max_new_tokens=5, **GREEDY))


def test_hooks_are_honoured_for_as_long_as_they_are_there(load):
    model, ids = load(), random_ids(1, 6)
    before = model.generate(ids, max_new_tokens=6, **GREEDY)
    hook = model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    assert not torch.equal(model.generate(ids, max_new_tokens=6, **GREEDY), before)
    assert runtime_info(model).reason == "model.layers.0.mlp has a forward hook"
    hook.remove()
    assert runtime_info(model).path == "fast"


def with_own_attention(model):
    AttentionInterface.register("uniform", lambda _, query, *__, **___: (torch.ones_like(query).transpose(1, 2), None))
    model.set_attn_implementation("uniform")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.train(), "training"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()), "act_fn has been replaced"),
        (lambda model: setattr(model.model.norm, "forward", lambda hidden: hidden), "norm has been replaced"),
        (lambda model: model.model.layers.pop(1), "removed"),
        (lambda model: setattr(model.config, "is_causal", False), "both directions"),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), "fewer layers"),
        (with_own_attention, "implementation is uniform"),
    ],
)
def test_a_changed_model_takes_the_ordinary_path(load, change, reason):
    model = load()
    change(model)
    model(random_ids(1, 4))
    assert runtime_info(model).native_passes == 0
    assert reason in runtime_info(model).reason


def test_a_layer_that_has_become_float_stays_on_the_fast_path(load):
    model, ids = load(), random_ids(1, 4)
    model.model.layers[0].mlp.down_proj.weight.data.mul_(2)
    found = model(ids).logits
    assert runtime_info(model).native_passes == 1
    assert_same_logits(found, model(ids, use_cache=False).logits)


def test_changed_norms_are_seen(load):
    model, ids = load(torch_dtype="bfloat16"), random_ids(1, 4)
    before = model(ids).logits
    model.model.norm.weight.mul_(2)
    assert torch.equal(model(ids).logits, 2 * before)


def test_plain_lora_stays_on_the_fast_path(load):
    base, ids = load("qwen-7b"), random_ids(1, 6)
    before = base(ids).logits
    model = peft.PeftModel.from_pretrained(base, FAMILIES / "qwen-7b" / "lora-all-linear")
    assert_same_generation(base, *left_padded([9, 4]))
    fast, ordinary = both(base, lambda: model(input_ids=ids).logits)
    assert_same_logits(fast, ordinary)
    assert (fast - before).norm() > 0.1 * before.norm()
    with model.disable_adapter():
        assert torch.equal(model(input_ids=ids).logits, before)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    assert torch.equal(model(input_ids=ids).logits, before)
    assert runtime_info(model.unload()).path == "fast"


@pytest.mark.parametrize("tied", [False, True])
def test_pefts_trained_token_rows_stay_on_the_fast_path(tmp_path, tied):
    folder, ids = write_llama(tmp_path, tie_word_embeddings=tied), torch.tensor([[5, 9, 7, 30]])
    base = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[7, 5], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    for name, parameter in model.named_parameters():
        if "tokens_delta" in name:
            parameter.normal_()
    fast, ordinary = both(base, lambda: model(input_ids=ids).logits)
    # peft multiplies by a tied head in float, so it does not round the head's input.
    assert (fast - ordinary).norm() < (0.01 if tied else 1e-4) * ordinary.norm()


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens"]}],
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters_take_the_ordinary_path(load, options):
    model = peft.get_peft_model(load(), peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)).eval()
    model(input_ids=random_ids(1, 6))
    assert runtime_info(model).native_passes == 0
    assert "adapter" in runtime_info(model).reason


def test_shared_memory(tmp_path):
    folder = write_modern(tmp_path, "mixtral", tie_word_embeddings=True)
    model, ids = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True), random_ids(1, 6)
    before = model(ids).logits
    assert not any(parameter.is_shared() for parameter in model.parameters())
    assert all(parameter.is_shared() for parameter in model.share_memory().parameters())
    assert torch.equal(model(ids).logits, before)


def test_the_switch_in_the_environment(load, monkeypatch):
    model = load()
    monkeypatch.setenv("LMKIN_FAST_PATH", "0")
    model(random_ids(1, 4))
    assert runtime_info(model).native_passes == 0
    assert str(runtime_info(model)).endswith("ordinary path (the fast path is switched off)")


def test_a_switch_that_no_plugin_describes_takes_the_ordinary_path(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_llama(tmp_path, qk_clip=2), load_in_4bit=True)
    assert "qk_clip" in runtime_info(model).reason


def test_threads_generate_at_once(load):
    model = load("qwen-7b")

    def generate(seed):
        return model.generate(random_ids(1 + seed % 2, 10 + 9 * seed, seed=seed), max_new_tokens=20, **GREEDY).tolist()

    with threads(2), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(6))) == list(map(generate, range(6)))
    assert runtime_info(model).last_refusal is None


@pytest.mark.parametrize("own_forward", [False, True])
def test_a_strangers_family(tmp_path, register, own_forward):
    from lmkin.modeling import DecoderConfig, DecoderForCausalLM

    def describe(model_type, config):
        names = ModuleNames(
            embedding="net.words", blocks="net.stack", final_norm="net.last", head="out", gate_up=("mlp.both",)
        )
        sizes = {"vocab_size": 130, "hidden_size": 48, "num_layers": 2, "mlp_size": 72, "max_positions": 64}
        heads = {"num_heads": 6, "num_kv_heads": 2, "head_dim": 12, "positions": Rotary(dims=8, base=100.0)}
        return Architecture(**sizes, **heads, norm_eps=1e-3, names=names, qkv_bias=True)

    class StrangeConfig(DecoderConfig):
        model_type = "strange"

    StrangeConfig.describe = staticmethod(describe)

    class Strange(DecoderForCausalLM):
        config_class, base_model_prefix = StrangeConfig, "net"

    class Scaled(Strange):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits *= 2
            return output

    class Plugin:
        @lmkin.hookimpl
        def model_specs(self):
            return [lmkin.ModelSpec(name="strange")]

        @lmkin.hookimpl
        def describe_decoder(self, model_type, config):
            return describe(model_type, config)

        @lmkin.hookimpl
        def model_class(self):
            return Scaled if own_forward else Strange

    register(Plugin)
    torch.manual_seed(0)
    Strange(StrangeConfig(lmkin_model_type="strange", initializer_range=0.2)).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained("strange", model_dir=tmp_path, load_in_4bit=True)
    if own_forward:
        assert runtime_info(model).path == "ordinary"
    else:
        assert_same_generation(model, *left_padded([7, 3]))
