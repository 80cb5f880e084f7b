"""Packed rows in a real model, and the example that trains one."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cluster.loopback import free_port, run
from corpora import PARAGRAPHS, listed, pieces, small_tokenizer

import batchline as bl
from batchline import text


@pytest.fixture(scope="module")
def documents():
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError as error:
        pytest.skip(f"GPT-2's tokenizer is unavailable: {error}")
    texts = [words for words in PARAGRAPHS if len(words) < 120][:12]
    found = text.Documents(texts, tokenizer=tokenizer, eos=tokenizer.eos_token_id)
    assert listed(found) == [[*ids, 50256] for ids in tokenizer(texts)["input_ids"]]
    return found


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_gives_a_packed_row_the_loss_of_its_documents_one_by_one(documents, attention):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50257, initializer_range=0.5, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)

    def loss(**inputs):
        return model(**inputs, use_cache=False).loss.item()

    def one_by_one(documents):
        tensors = [torch.as_tensor(tokens)[None] for tokens in documents]
        losses = [loss(input_ids=tokens, labels=tokens) for tokens in tensors]
        return np.average(losses, weights=[len(tokens) - 1 for tokens in documents])

    rows = text.Sequences(documents, 128)
    inside = [piece for row in rows for piece in pieces(row) if piece.any()]
    assert sorted(listed(inside)) == sorted(listed(documents)) and rows.padding_tokens and len(rows) > 1
    expected = one_by_one(documents)
    for dataset, collate in [(rows, None), (rows, text.flatten), (documents, text.flatten)]:
        batch = bl.DataLoader(dataset, 99, collate_fn=collate, output="torch").batch(0)
        assert loss(**batch) == pytest.approx(expected, abs=1e-4)
    assert type(batch["max_length_q"]) is int and batch["cu_seq_lens_q"].dtype == torch.int32
    assert loss(input_ids=batch["input_ids"], labels=batch["labels"]) != pytest.approx(expected, abs=1e-3)


# Each run is a fork of one process, since importing transformers takes longer than they all do.
RUNS = """
import json, multiprocessing, os, shutil, signal, sys
import loopback, transformers
import language_model as example

loopback.bind_stores()
transformers.LlamaForCausalLM, transformers.AutoTokenizer

def train(folder, name, kill_at=None, **variables):
    os.environ.update(variables)
    step = example.Trainer.training_step

    def recorded(self, model, inputs, *rest):
        if self.state.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{name}.rows", "a") as file:
            print(json.dumps(inputs["input_ids"].tolist()), file=file)
        return step(self, model, inputs, *rest)

    example.Trainer.training_step = recorded
    history = example.main("web.jsonl", "books.parquet", folder, "tokenizer", 12).state.log_history
    with open(f"{name}.losses", "w") as file:
        json.dump([entry["loss"] for entry in history if "loss" in entry], file)

def together(*runs):
    processes = [multiprocessing.get_context("fork").Process(target=train, kwargs=run) for run in runs]
    [process.start() for process in processes], [process.join() for process in processes]
    return [process.exitcode for process in processes]

assert together(dict(folder="a", name="unbroken"), dict(folder="b", name="killed", kill_at=5)) == [0, -9]
shutil.copytree("b", "c")
assert together(dict(folder="b", name="resumed")) == [0]
cluster = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR=loopback.ADDRESS, MASTER_PORT=sys.argv[1])
assert together(*(dict(folder="c", name=f"rank{n}", RANK=n, LOCAL_RANK=n, **cluster) for n in "01")) == [0, 0]
"""


def test_the_example_resumes_exactly_when_killed_and_also_on_more_ranks(tmp_path):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(), eos_token="<eos>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "web.jsonl").write_text("".join(json.dumps({"text": words}) + "\n" for words in PARAGRAPHS[:200]))
    pq.write_table(pa.table({"text": PARAGRAPHS[200:300]}), tmp_path / "books.parquet")
    run("-c", RUNS, free_port(), cwd=tmp_path, ACCELERATE_USE_CPU="1")

    losses = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.losses")}
    rows = {
        path.stem: np.array(list(map(json.loads, path.read_text().splitlines()))) for path in tmp_path.glob("*.rows")
    }
    assert losses["resumed"] == losses["unbroken"] and losses["unbroken"][-1] < losses["unbroken"][0] - 0.5
    assert np.array_equal(rows["resumed"], rows["unbroken"][3:]) and len(rows["killed"]) == 5
    assert all(np.array_equal(rows[f"rank{rank}"], rows["unbroken"][3:, rank::2]) for rank in (0, 1))
    assert losses["rank0"] == pytest.approx(losses["unbroken"], abs=1e-3)
