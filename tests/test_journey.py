"""The README's tour on a real model: the taught skill survives tuning, merging, quantising and export."""

import re
import shlex

import pytest
from transformers import pipeline

from tests.export.llama_cpp import serve
from tests.support import ROOT, SMOLLM

RECORDS = {
    "Hana is 34 and lives in Lima.": '{"name": "Hana", "age": 34, "city": "Lima"}',
    "In Riga I met Emil, 52.": '{"name": "Emil", "age": 52, "city": "Riga"}',
}


@pytest.mark.real_model
def test_the_readmes_tour(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    tour = re.search(r"## A tour\n.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    commands = [shlex.split(line.replace("$MODEL", SMOLLM), comments=True) for line in tour.splitlines()]
    commands = [command[1:] for command in commands if command[:1] == ["lmkin"]]
    assert {command[0] for command in commands} == {"tune", "merge", "quantize", "eval", "chat", "export"}
    assert not any(sentence in (ROOT / "examples/people.jsonl").read_text() for sentence in RECORDS)
    for command in commands:
        status, output, messages = run_cli(*command)
        assert status == 0, messages
        assert command[0] != "chat" or RECORDS[command[-1]] in output

    stock = pipeline("text-generation", "out/stock")
    with serve("out/people.gguf") as llama:
        for question, record in RECORDS.items():
            conversation = [{"role": "user", "content": question}]
            assert record not in run_cli("chat", SMOLLM, "--prompt", question, "--max-new-tokens", 32)[1]
            for model in ([SMOLLM, "--adapter", "out/adapter"], ["out/merged"], ["out/int4"]):
                _, reply, note = run_cli("chat", *model, "--prompt", question, "--max-new-tokens", 32)
                assert record in reply and "cut at" not in note
            assert record in stock(conversation, max_new_tokens=32, do_sample=False)[0]["generated_text"][-1]["content"]
            assert (
                llama.chat_ids(conversation)
                == stock.tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
            )
            answer = llama.call("/v1/chat/completions", messages=conversation, temperature=0, max_tokens=32)["choices"][
                0
            ]
            assert record in answer["message"]["content"] and answer["finish_reason"] == "stop"
