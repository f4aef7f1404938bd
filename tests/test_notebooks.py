"""Runs each notebook's code cells, top to bottom, in a process of their own. This needs no Jupyter."""

import json
import string

import pytest
from models import llama
from processes import ROOT, python

NOTEBOOKS = sorted((ROOT / "examples" / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def save_small_model(folder):
    """A random model, with a token for each letter."""
    llama().save_pretrained(folder)

    import tokenizers
    import transformers

    vocabulary = {letter: code for code, letter in enumerate("?. " + string.ascii_letters)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".").save_pretrained(folder)


@each_notebook
def test_the_cells_run(notebook, device, tmp_path):
    script = "\n\n".join("".join(cell["source"]) for cell in code_cells(notebook))
    if "matplotlib" in script:
        pytest.importorskip("matplotlib")
    if "transformers" in script:
        save_small_model(tmp_path)
    (tmp_path / "cells.py").write_text(f"{script}\nprint('ran on', device)", encoding="utf-8")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    done = python("cells.py", folder=tmp_path, MODEL=str(tmp_path), MPLBACKEND="agg", **hidden)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"ran on {device.type}\n")


@each_notebook
def test_the_stored_outputs_are_small_and_clean(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell["outputs"]]
    assert [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"] == []
    assert notebook.stat().st_size < 150_000
