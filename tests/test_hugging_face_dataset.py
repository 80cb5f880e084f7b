import pytest
from support import check_promises

import batchline as bl

pytest.importorskip("torch")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghij"]
TEXTS = [" ".join(WORDS[3 : 4 + i]) for i in range(10)]


@pytest.fixture(scope="module")
def tokenizer():
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]", mask_token="[MASK]")


@pytest.fixture(scope="module")
def encoded(tokenizer):
    return datasets.Dataset.from_dict({"input_ids": [tokenizer(text)["input_ids"] for text in TEXTS]})


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_are_what_the_collator_makes(tokenizer, encoded, num_workers):
    collator = transformers.DataCollatorWithPadding(tokenizer)
    with bl.DataLoader(encoded, 2, collate_fn=collator, num_workers=num_workers) as loader:
        batch = list(loader)[1]
    assert isinstance(batch, transformers.BatchEncoding)
    assert batch.to("cpu").input_ids.tolist() == [[3, 4, 5, 0], [3, 4, 5, 6]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_a_batch_is_one_fetch(encoded):
    fetched = []
    watched = encoded.with_transform(lambda rows: fetched.append(len(rows["input_ids"])) or rows)
    list(bl.DataLoader(watched, 4, collate_fn={"input_ids": bl.Pad()}))
    assert fetched == [4, 4, 2]


def test_random_masking_keeps_the_promises(tokenizer, encoded):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    check_promises(encoded, batch_size=4, shuffle=True, collate_fn=collator)
