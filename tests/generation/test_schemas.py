"""A reply that ends with `stop` fits its schema, as an independent validator judges it."""

import json
import time
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lmkin
from lmkin.chat import Conversation
from lmkin.generation.constraint import MAX_DIGITS
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Answer
from lmkin.generation.request import Request, RequestError
from tests.generation.noise import HELLO, babbling, reply_to, schemas, validate, whole
from tests.generation.support import write_chat_model
from tests.support import SMOLLM, checkpoint, real_folder

VOCABULARIES = ["baichuan2-7b", "chatglm-6b", "chatglm3-6b", "codeshell-7b", "glm-4-9b-chat", "internlm-7b"]
VOCABULARIES += ["internlm2-7b", "minicpm-2b", "qwen-7b"]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(gt=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: date
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=8)
    share: float = pydantic.Field(gt=0, lt=1)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


RECORD = {"type": "object", "properties": {"nickname": {"enum": ["Ann", "Bo"]}, "is_happy": {"type": "boolean"}}}
RECORD["required"] = list(RECORD["properties"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def model(base):
    return open_models(base, low_bit="sym_int8")[0]


def with_vocabulary(source):
    tokenizer = lmkin.get_model_tokenizer(source, load_model=False)[1]
    sizes = {"vocabulary": len(tokenizer) + 5, "context_length": 0}
    return babbling(TextModel(backend=None, tokenizer=tokenizer, stop_ids=[tokenizer.eos_token_id], **sizes))


def check_generated_schemas(model, count):
    finishes = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(schema=schemas().map(whole), seed=st.integers(0, 999))
    def check(schema, seed):
        reply = reply_to(model, seed, 150, json_schema=schema)
        finishes.append(reply.finish)
        if reply.finish == "stop":
            validate(reply.parts.text, schema)

    check()
    assert finishes.count("stop") > 0.5 * len(finishes)


@pytest.mark.parametrize("variant", VOCABULARIES)
def test_generated_schemas_on_each_kind_of_vocabulary(variant):
    check_generated_schemas(with_vocabulary(checkpoint(variant)), 15)


@pytest.mark.parametrize("variant", ["chatglm-6b", "baichuan-7b"])
def test_generated_schemas_on_the_vendors_vocabularies(variant, tmp_path):
    check_generated_schemas(with_vocabulary(real_folder(variant, tmp_path)), 5)


@pytest.mark.real_model
def test_generated_schemas_on_a_byte_level_vocabulary():
    check_generated_schemas(with_vocabulary(SMOLLM), 10)


def test_pydantic_takes_what_its_model_gave(model):
    replies = [reply_to(babbling(model), seed, json_schema=Home.model_json_schema()) for seed in range(30)]
    assert {Home.model_validate_json(reply.text).pet.kind for reply in replies} == {"cat", "dog"}


@pytest.mark.parametrize("kind", [pydantic.UUID1, pydantic.UUID4, pydantic.UUID7])
def test_a_uuid_has_its_version(model, kind):
    adapter = pydantic.TypeAdapter(kind)
    replies = [reply_to(babbling(model), seed, json_schema=adapter.json_schema()) for seed in range(5)]
    assert len({adapter.validate_json(reply.text) for reply in replies}) == 5


@settings(max_examples=30)
@given(
    low=st.floats(-1e4, 1e4) | st.integers(-2, 2),
    width=st.sampled_from([1e-6, 0.5, 1, 12.25]),
    names=st.tuples(st.sampled_from(["minimum", "exclusiveMinimum"]), st.sampled_from(["maximum", "exclusiveMaximum"])),
)
def test_no_number_at_the_edge_of_its_range_gets_through(model, low, width, names):
    schema = {"type": "number", names[0]: low, names[1]: low + width}
    constraint = Answer(model, Request(messages=HELLO, json_schema=schema))._constraint

    def is_allowed(text):
        ids, matcher = [constraint._vocabulary.ids[letter.encode()] for letter in text], constraint._matcher.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    near = (Decimal(repr(edge)) + Decimal(shift) for edge in (low, low + width) for shift in ("0", "1e-20", "-1e-20"))
    texts = [*(f"{one:f}" for one in near), "-0", *(str(int(edge)) for edge in (low, low + width))]
    for text in filter(is_allowed, texts):
        validate(text, schema)
    assert is_allowed(f"{low + width / 2:.8f}") or is_allowed(f"{low + width / 3:.8f}")


def insisting(model, schema, text):
    """What comes of a model that wants to write `text`, a letter at a time."""
    answer = Answer(model, Request(messages=HELLO, json_schema=schema))
    constraint, written = answer._constraint, ""
    for letter in text:
        token, forced = constraint._vocabulary.ids[letter.encode()], constraint.forced()
        spelled = constraint._vocabulary.tokens[forced[0]] if forced else b""
        if not (spelled.startswith(letter.encode()) or constraint.allowed(model.vocabulary)[token]):
            break
        constraint.add(token)
        written += letter
    return written


@pytest.mark.parametrize(
    ("schema", "wanted", "allowed"),
    [
        ({"type": "object"}, " " * 9 + "{}", "  "),
        ({"type": "object"}, '{\n"a": 1}', "{"),
        ({"type": "array"}, "[1,  2]", "[1, "),
        ({"type": "number"}, "1e999", "1e99"),
        ({"type": "array"}, "[" + "7" * 99, "[" + "7" * MAX_DIGITS),
        ({"type": "string"}, '"a ' + "7" * 99 + ' 1e999"', '"a ' + "7" * 99 + ' 1e999"'),
        ({"type": "string", "pattern": "^[0-9a-f]{8}$"}, '"3e123456"', '"3e123456"'),
        ({"type": "string"}, '"\\u00e9"', '"\\u00e9"'),
        ({"type": "number", "exclusiveMaximum": 1, "minimum": 0}, "0." + "9" * 30, "0." + "9" * 14),
        ({"type": "string", "format": "date"}, '"2023-02-29"', '"2023-02-2'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2024-02-29"'),
        ({"type": "string", "format": "date"}, '"0000-01-01"', '"000'),
        ({"properties": {"a": {"const": 1}}, "additionalProperties": True}, '{"\\u0061": 2}', '{"\\'),
        ({"properties": {"a": {}, "b": {}}}, '{"c": 2}', '{"'),
        ({"type": "integer", "x-guidance": {"whitespace_flexible": True}, "deprecated": True}, "1 ", "1"),
    ],
)
def test_what_a_parser_would_misread_and_what_would_never_end_cannot_be_written(model, schema, wanted, allowed):
    assert insisting(model, schema, wanted) == allowed


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def doubling(count):
    def level(next_one):
        return {"properties": {name: {"type": "object", "$ref": f"#/$defs/{next_one}"} for name in "ab"}}

    return {"$ref": "#/$defs/0", "$defs": {str(n): level(n + 1) for n in range(count)} | {str(count): {}}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' at #"),
        ({"properties": {"a": {"not": {"type": "null"}}}}, "'not' at #/properties/a"),
        ({"if": {}, "then": {}}, "'if'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf'"),
        ({"type": "string", "pattern": "(?=a)b"}, "'pattern'"),
        ({"type": "string", "pattern": "("}, "'pattern'"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"$ref": "other.json"}, r"'\$ref'"),
        ({"$ref": "#/$defs/absent"}, r"'\$ref'"),
        ({"$ref": "#"}, r"'\$ref'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"type": "array", "minItems": 10**9}, "'minItems'"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
        ({"type": "number", "minimum": "1"}, "'minimum'"),
        ({"type": "number", "multipleOf": 0}, "'multipleOf'"),
        ({"const": 2**60 + 1}, "'const'"),
        ({"enum": []}, "'enum'"),
        ({"type": "text"}, "type"),
        ({"properties": {"a": "string"}}, "#/properties/a"),
        ({"properties": dict.fromkeys(map(str, range(1001)), True)}, "'properties'"),
        ({"prefixItems": [{"properties": dict.fromkeys(map(str, range(1000)), True)}] * 6}, "'properties'"),
        ({"enum": ["a" * 2**19]}, "characters"),
        ({"const": "\ud800"}, "not JSON"),
        (nested(40), "'items'.*nested"),
        (doubling(40), "multiplies"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(model, schema, named):
    began = time.thread_time()
    with pytest.raises(RequestError, match=named) as refusal:
        Answer(model, Request(messages=HELLO, json_schema=schema))
    assert refusal.value.about == "json_schema" and len(str(refusal.value)) < 400 and time.thread_time() - began < 5


def test_a_reply_that_a_stop_string_cuts_does_not_claim_to_be_whole(model):
    assert reply_to(model, json_schema=RECORD, stops=["}"]).finish == "length"
    assert reply_to(model, json_schema=RECORD, max_tokens=3).finish == "length"
    reply = reply_to(model, json_schema=RECORD, options={"eos_token_id": None, "min_new_tokens": 99})
    assert reply.finish == "stop" and validate(reply.text, RECORD)


def test_forced_tokens_take_no_step_and_change_no_reply(model, monkeypatch):
    steps, step = [], model.backend.step
    monkeypatch.setattr(model.backend, "step", lambda feeds: steps.append(feeds) or step(feeds))
    reply = reply_to(model, json_schema=RECORD)
    assert len(steps) < len(reply.token_ids) / 2
    scored = reply_to(model, json_schema=RECORD, logprobs=1)
    assert scored.token_ids == reply.token_ids and len(scored.scores) == len(reply.token_ids)


@pytest.mark.parametrize("fast_path", ["1", "0"])
def test_every_caller_takes_a_schema(base, tmp_path, run_cli, monkeypatch, fast_path):
    monkeypatch.setenv("LMKIN_FAST_PATH", fast_path)
    file, data = tmp_path / "schema.json", tmp_path / "in.jsonl"
    file.write_text(json.dumps({"name": "record", "strict": True, "schema": RECORD}), "utf-8-sig")
    data.write_text('{"prompt": "Hello"}\n{"prompt": "the cat"}')
    conversation = Conversation.open(base, json_schema=RECORD, low_bit="sym_int8")
    text = conversation.reply("Hello").text
    validate(text, RECORD)
    Cat.model_validate_json("".join(conversation.stream("And?", json_schema=Cat)))
    assert run_cli("chat", base, "--prompt=Hello", "--json-schema", file, "--low-bit=sym_int8")[1] == text + "\n"
    assert run_cli("batch", base, data, tmp_path / "out", "--json-schema", file, "--low-bit=sym_int8")[0] == 0
    first, second = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (first["reply"], first["reply_finish_reason"]) == (text, "stop") and validate(second["reply"], RECORD)


def test_mistakes_in_a_schemas_file(base, tmp_path, run_cli):
    file, data = tmp_path / "schema.json", tmp_path / "in.jsonl"
    data.write_text('{"prompt": "Hello"}')
    for text, message in (("{", "not valid JSON"), ('{"name": "string"}', "no keyword"), ('{"not": {}}', "'not'")):
        file.write_text(text)
        for command in (["chat", base, "--prompt=Hi"], ["batch", base, data, tmp_path / "out"]):
            status, _, error = run_cli(*command, "--json-schema", file)
            assert status == 1 and message in error
    file.write_text("{}")
    assert "is the input" in run_cli("batch", base, data, file, "--json-schema", file, "--overwrite")[2]
