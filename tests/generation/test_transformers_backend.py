"""Models that the engine does not run get, in a crowd, what `generate` gives them alone."""

import gc

import pytest
import torch
import transformers

from lmkin.chat import Conversation
from lmkin.generation.capacity import Capacity
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.request import Request
from lmkin.generation.transformers_models import text_models
from lmkin.host.resolve import resolve
from lmkin.text.encoding import encode_text
from tests.generation.support import write_adapter
from tests.support import checkpoint, load_for_inference, write_llama

pytestmark = pytest.mark.usefixtures("through_transformers")


def generated(module, prompt, count):
    output = module.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=count, do_sample=False, repetition_penalty=1.0
    )[0].tolist()
    return output[1 if module.config.is_encoder_decoder else len(prompt) :]


def in_a_crowd(models, prompts):
    """They join a step apart and leave at different times, and the last continues the first's text."""
    pipeline, answers = Pipeline(models[0], Capacity.of(4, "1GB")), []

    def run(model, prompt, count, steps):
        answers.append(
            (model, answer := Answer(model, Request(text=prompt, max_tokens=count, options={"temperature": 0})))
        )
        pipeline.add(answer)
        while pipeline and steps:
            pipeline.step()
            steps -= 1

    for place, prompt in enumerate(prompts):
        run(models[place % len(models)], prompt, 9 - place, 1 if place < len(prompts) - 1 else -1)
    run(models[0], [*prompts[0], *answers[0][1].generation.tokens[:4], *prompts[0][-2:]], 3, -1)
    return [(model, answer.generation) for model, answer in answers]


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm3-6b", "chatglm-6b", "qwen-7b"])
def test_families(variant):
    (model,) = open_models(checkpoint(variant), dtype="float32")
    texts = ("Hello", "Hello world, " * 12, "你好吗", "Hello there")
    prompts = [encode_text(model.tokenizer, text)[-model.context_length + 20 :] for text in texts]
    for _, generation in in_a_crowd([model], prompts):
        assert generation.error is None
        assert generation.tokens == generated(model.module, generation.prompt, generation.max_tokens)


def test_short_prompts_beside_a_long_one_stay_within_the_cache_size(tmp_path):
    module, tokenizer = load_for_inference(resolved := resolve(write_llama(tmp_path)))[:2]
    (model,) = text_models([module], [{"tokenizer": tokenizer}], resolved.architecture)
    limit = model.backend.new_cache().bytes_for(480)
    pipeline, held = Pipeline(model, Capacity.of(16, limit)), []
    prompts = [list(range(300, 500)), *([5, 6, 7 + number] for number in range(15))]
    options = {"temperature": 0, "min_new_tokens": 6}
    answers = [Answer(model, Request(text=prompt, max_tokens=6, options=options)) for prompt in prompts]

    def measure(_, args, kwargs):
        keys = [one for one in gc.get_objects() if type(one) is transformers.DynamicLayer and one.is_initialized]
        held.append((2 * sum(one.keys.untyped_storage().nbytes() for one in keys), len(kwargs["input_ids"])))

    for answer in answers:
        pipeline.add(answer)
    pipeline.step()
    gc.freeze()
    hook = model.module.register_forward_pre_hook(measure, with_kwargs=True)
    try:
        while pipeline:
            pipeline.step()
    finally:
        gc.unfreeze()
        hook.remove()
    assert limit / 2 < max(size for size, _ in held) <= limit and max(batch for _, batch in held) == 15
    for answer in answers[:2]:
        assert answer.generation.tokens == generated(model.module, answer.generation.prompt, 6)


SIZES = {"vocab_size": 608, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32}


@pytest.mark.parametrize(
    "config",
    [
        transformers.Gemma2Config(**SIZES, **HEADS, sliding_window=4, tie_word_embeddings=False),
        transformers.LlamaConfig(
            **SIZES, **HEADS, max_position_embeddings=64, rope_parameters={"rope_type": "linear", "factor": 2.0}
        ),
        transformers.GPT2Config(**SIZES, n_head=2, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False),
        transformers.MambaConfig(**SIZES, tie_word_embeddings=False),
        transformers.T5Config(vocab_size=608, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0),
    ],
    ids=lambda config: config.model_type,
)
def test_stock_models(config, tmp_path):
    tokenizer = open_models(write_llama(tmp_path / "llama"))[0].tokenizer
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    module = auto.from_config(config).eval()
    config.save_pretrained(tmp_path / "model")
    models = text_models([module], [{"tokenizer": tokenizer}], resolve(tmp_path / "model").architecture)
    for _, generation in in_a_crowd(models, [[5, 6, 7], list(range(9, 30)), [5, 6, 8, 9], [40]]):
        assert generation.error is None
        assert generation.tokens == generated(module, generation.prompt, generation.max_tokens)
    assert generation.reused == (0 if config.model_type in ("mamba", "t5") else 7)
    penalties = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_length": 4}
    ids = tokenizer("the cat the dog", return_tensors="pt")["input_ids"]
    expected = module.generate(ids, max_new_tokens=8, **penalties)[
        0, 1 if config.is_encoder_decoder else ids.shape[1] :
    ]
    assert Conversation(module, tokenizer).reply("the cat the dog", max_new_tokens=8, **penalties).token_ids == (
        expected.tolist()
    )


@pytest.mark.parametrize(("tied", "low_bit"), [(False, None), (True, None), (True, "sym_int8")])
def test_adapters_share_one_base_and_leave_it_as_it_is(tmp_path, tied, low_bit):
    base = write_llama(tmp_path / "base", tie_word_embeddings=tied)
    folders = [
        None,
        write_adapter(base, tmp_path / "rows", trainable_token_indices=[5, 6]),
        write_adapter(base, tmp_path / "dora", use_dora=True, modules_to_save=["norm"]),
    ]
    models = open_models(base, folders, low_bit=low_bit)
    apart = [load_for_inference(resolve(base), adapter=folder, low_bit=low_bit)[0] for folder in folders]
    crowd = in_a_crowd(models, [[5, 6, 7]] * 3 + [[5, 6]] * 3)
    for model, generation in crowd:
        assert generation.tokens == generated(apart[models.index(model)], generation.prompt, generation.max_tokens)
    assert len({tuple(generation.tokens[:7]) for _, generation in crowd[:3]}) == 3
    layers = [next(part for name, part in one.module.named_modules() if name.endswith("up_proj")) for one in models]
    assert len({id(layer.weight) for layer in layers}) == 1


def test_a_reply_that_outgrows_the_training_length_keeps_its_prompts_frequencies():
    (model,) = open_models(checkpoint("qwen-7b"), dtype="float32")
    prompt = list(range(30, 27 + model.backend.architecture.positions.ntk_length))
    pipeline, options = Pipeline(model), {"temperature": 0, "eos_token_id": None}
    pipeline.add(answer := Answer(model, Request(text=prompt, max_tokens=12, options=options, logprobs=0)))
    while pipeline:
        pipeline.step()
    options = {"do_sample": False, "repetition_penalty": 1.0, "output_logits": True, "return_dict_in_generate": True}
    output = model.module.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, **options)
    expected = [logits.log_softmax(-1).max().item() for logits in output.logits]
    assert [score.logprob for score in answer.generation.scores] == pytest.approx(expected, abs=1e-4)
