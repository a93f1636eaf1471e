"""Agreement with llama-perplexity, and the way to lm-eval."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest

import lmkin
from lmkin.lowbit import AutoModelForCausalLM
from tests.export.llama_cpp import run_llama_cpp
from tests.support import ROOT, checkpoint, write_llama


def read_scored_window(path):
    """The ids of llama-perplexity's one window, and the loss of each token that it counted, from its logits file."""
    context, vocabulary, _ = map(int, np.fromfile(path, "<i4", count=3, offset=8))
    ids = np.fromfile(path, "<i4", count=context, offset=20)
    row = [("scale", "<f4"), ("lowest", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(path, np.dtype(row), offset=20 + ids.nbytes)
    steps = rows["steps"][np.arange(len(rows)), ids[-len(rows) :]]
    return ids.tolist(), -(rows["lowest"] + rows["scale"] * steps)


def test_llama_perplexity_gives_the_same_figure_for_the_same_tokens(tmp_path):
    folder, context = write_llama(tmp_path / "llama"), 64
    file = lmkin.export_model(folder, tmp_path / "llama.gguf", "gguf")[0]
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    (tmp_path / "text.txt").write_text(text := "the cat sat on a mat and then it ran to the old red barn " * 12)
    options = ["-c", context, "-b", context, "--chunks", 1, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    options += ["--save-all-logits", tmp_path / "logits"]
    run_llama_cpp("llama-perplexity", "-m", file, "-f", tmp_path / "text.txt", *options)
    ids, theirs = read_scored_window(tmp_path / "logits")
    assert ids == tokenizer(text).input_ids[:context]

    def summed_loss(count):
        (tmp_path / "part.txt").write_text(tokenizer.decode(tokenizer(text).input_ids[1:count]))
        result = lmkin.evaluate(file, tmp_path / "part.txt", dtype="float32")
        assert result["tokens"] == count - 1
        return result["loss"] * result["tokens"]

    # It counts only the second half of its window.
    ours = (summed_loss(context) - summed_loss(context // 2 + 1)) / (context // 2 - 1)
    assert ours == pytest.approx(theirs.mean(), abs=2e-3)


@pytest.mark.parametrize("variant", ["llama", "chatglm2-6b"])
def test_the_documented_way_to_lm_eval_scores_a_low_bit_folder_as_we_do(variant, tmp_path):
    source = write_llama(tmp_path / "float") if variant == "llama" else checkpoint(variant)
    AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="iq4_nl").save_low_bit(tmp_path / "out/smol")
    (tmp_path / "task.jsonl").write_text(json.dumps({"start": "the cat", "end": "sat on a mat"}))
    task = {
        "task": "mats",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": "task.jsonl", "cache_dir": "cache"},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": " {{end}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    page = (ROOT / "docs/evaluation.md").read_text(encoding="utf-8").partition("## Task suites")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace(
        '"hellaswag"]', f"{task!r}], bootstrap_iters=0"
    )
    code += "print(lm_eval.utils.make_table(results)); print(results['results']['mats']['perplexity,none'])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    def summed_loss(text):
        (tmp_path / "text.txt").write_text(text)
        result = lmkin.evaluate(tmp_path / "out/smol", tmp_path / "text.txt")
        return result["loss"] * result["tokens"]

    ours = summed_loss("the cat sat on a mat") - summed_loss("the cat")
    assert math.log(float(done.stdout.split()[-1])) == pytest.approx(ours, rel=5e-3)
