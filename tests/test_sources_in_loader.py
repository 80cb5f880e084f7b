"""Each source in a real loader."""

import importlib.util
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import check_promises, same
from test_batch_files import fill
from test_generated import Signals, draws

import batchline as bl


def batch_files(folder):
    fill(folder, [4, 0, 7, 3])
    return bl.BatchFiles(folder)


def tokens(folder):
    for number in range(2):
        np.save(folder / f"{number}.npy", np.arange(24, dtype=np.int32) + 100 * number)
    return bl.Tokens(folder, 4, stride=3)


def table(folder):
    pytest.importorskip("pyarrow")
    (folder / "t.csv").write_text("a,b,name\n" + "".join(f"{i},{i}.5,row {i}\n" for i in range(14)))
    return bl.Table(folder / "t.csv", {"x": ["a", "b"], "a": "a", "name": "name"})


def packed(_folder):
    return bl.Packed((f"{i}.jpg", i) for i in range(14))


def generated(_folder):
    return bl.Generated(draws, 14)


@pytest.mark.parametrize("make", [batch_files, tokens, table, packed, generated])
def test_it_keeps_the_loaders_promises(tmp_path, make):
    check_promises(make(tmp_path), batch_size=4, shuffle=True)


def test_whole_files_keep_the_promises(tmp_path):
    fill(tmp_path, [4, 2, 7, 3, 1, 2])
    check_promises(bl.BatchFiles(tmp_path, whole=True), batch_size=None, shuffle=True)


def test_endless_signals_with_padded_records_keep_the_promises_and_vary():
    options = {"batch_size": 4, "collate_fn": (None, bl.PadRecords(keys=["name", "snr"], length=2))}
    check_promises(bl.Generated(Signals(), 14), **options)
    loader = bl.DataLoader(bl.Generated(Signals(), 14), **options)
    iq = np.concatenate([iq for _ in range(2) for iq, _records in loader])
    assert iq.dtype == np.complex64
    assert len(np.unique(iq[:, 0])) == 28


def test_all_can_be_sent_to_spawned_workers(tmp_path):
    sources = []
    for make in (batch_files, tokens, table, packed, generated):
        (tmp_path / make.__name__).mkdir()
        sources.append(make(tmp_path / make.__name__))
    options = {"batch_size": 7, "collate_fn": list}
    everything = bl.Concat(*sources)
    with bl.DataLoader(everything, num_workers=1, multiprocessing_context="spawn", **options) as loader:
        assert same(list(loader), list(bl.DataLoader(everything, **options)))


@pytest.mark.parametrize("make", [batch_files, tokens, table])
def test_the_fast_path_gives_what_single_samples_give(tmp_path, make):
    source = make(tmp_path)
    for dataset in (source, bl.Concat(bl.Subset(source, [5, 1, 9]), source)):
        fast = bl.DataLoader(dataset, 5, True, seed=0)
        assert same(list(fast), list(bl.DataLoader(dataset, 5, True, seed=0, transform=lambda sample: sample)))


def test_an_error_names_the_file_and_row(tmp_path):
    def picky(sample):
        return 1 // int(sample[1] + 5)

    with pytest.raises(ZeroDivisionError, match=r"row 1 of .*batch_2\.bin"):
        list(bl.DataLoader(batch_files(tmp_path), 4, transform=picky))


def test_a_data_frame_goes_in_as_it_is_and_ragged_lists_are_padded():
    pd = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"ids": [[1], [2, 3]], "y": [0.5, 1.5]})
    (batch,) = bl.DataLoader(frame, 2, collate_fn={"ids": bl.Pad()})
    assert (batch["ids"].tolist(), batch["y"].tolist()) == ([[1, 0], [2, 3]], [0.5, 1.5])
    with pytest.raises(ValueError, match=r"'ids'.*Pad"):
        list(bl.DataLoader(frame, 2))


def test_a_transform_varies_by_epoch_over_items_that_do_not():
    fixed = bl.Generated(random.random, 4, vary=False)
    loader = bl.DataLoader(fixed, 4, seed=0, transform=lambda item: (item, random.random(), bl.rng().random()))
    (first,), (second,) = loader, loader
    assert first[0].tolist() == second[0].tolist() == list(fixed)
    assert len(np.unique([first[1:], second[1:]])) == 16


def test_worker_threads_repeat_items_and_leave_the_global_generators_alone():
    states = set()

    class Watched(Signals):
        def __next__(self):
            states.add(random.getstate())
            return super().__next__()[0], bl.rng().random()

    dataset = bl.Generated(Watched(), 40)
    threaded = list(bl.DataLoader(dataset, 4, num_workers=3, backend="threads"))
    assert states == {random.getstate()}
    assert same(threaded, list(bl.DataLoader(dataset, 4)))


@pytest.mark.skipif(not importlib.util.find_spec("torchsig"), reason="needs torchsig")
def test_the_torchsig_example(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "torchsig_signals.py"))["main"]()
    assert "resumes with the same signals" in capsys.readouterr().out
