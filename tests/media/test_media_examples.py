import runpy
from pathlib import Path

import pytest
from recordings import sound

import batchline as bl

pytest.importorskip("torch")


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]


def test_the_video_classifier_learns():
    assert example("video_classifier.py")() > 0.8


def test_whisper_trains_from_shards(tmp_path):
    transformers, name = pytest.importorskip("transformers"), "openai/whisper-tiny"
    try:
        tokenizer, config = (
            kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoConfig)
        )
    except OSError as error:
        pytest.skip(f"{name} is not available: {error}")
    # The real tokenizer, before a model that is small enough for a test.
    config.update({"d_model": 12, "encoder_layers": 0, "decoder_layers": 1, "decoder_ffn_dim": 8})
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with bl.ShardWriter(str(tmp_path / "%d.tar")) as writer:
        writer.write({"__key__": "a", "flac": sound("flac"), "txt": "A rising tone."})
        writer.write({"__key__": "b", "mp3": sound("mp3"), "txt": "Again."})
    first, second = example("whisper_finetune.py")(tmp_path / "0.tar", steps=2, name=tmp_path)
    assert second < first
