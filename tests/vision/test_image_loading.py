"""The crops and ImageFolder in a loader."""

import numpy as np
import pytest
from pictures import decode, encode, photo
from PIL import ImageEnhance
from support import check_promises, run_script, same

import batchline as bl

FILES = [
    encode(photo(40 + i, 70 - i, i).convert("L" if i == 4 else "RGB"), "PNG" if i % 5 == 2 else "JPEG")
    for i in range(11)
]


@pytest.fixture
def root(tmp_path):
    for i, data in enumerate(FILES):
        folder = tmp_path / "photos" / ("cat" if i < 6 else "dog")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{i:02d}.jpg").write_bytes(data)
    return tmp_path / "photos"


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_the_loaders_promises_hold(root, output):
    if output == "torch":
        pytest.importorskip("torch")
    crop = bl.RandomResizedCrop((64, 96), flip=True, output=output)
    first, second = check_promises(bl.ImageFolder(root), batch_size=4, transform=(crop, None))
    assert tuple(first[0][0].shape) == ((4, 3, 64, 96) if output == "torch" else (4, 64, 96, 3))
    assert not same(first[0][0], second[0][0])


def test_a_crop_depends_only_on_seed_epoch_and_position(root):
    def images(batch_size, **options):
        crop = bl.RandomResizedCrop(16, flip=True)
        loader = bl.DataLoader(bl.ImageFolder(root), batch_size, seed=1, transform=(crop, None), **options)
        return np.concatenate([x for x, _ in loader])

    # With a collate_fn the crop is called, where otherwise it writes into the batch.
    assert np.array_equal(images(4), images(3, collate_fn=lambda samples: bl.collate(samples)))


def test_two_crops_of_one_sample_differ():
    crop = bl.RandomResizedCrop(16)
    one, other = next(iter(bl.DataLoader([(FILES[0], FILES[0])], seed=0, transform=(crop, crop))))
    assert not np.array_equal(one, other)


def test_a_chain_through_pillow_and_torchs_generator(root):
    torch = pytest.importorskip("torch")
    chain = [
        bl.RandomResizedCrop(16, output="pil"),
        lambda image: ImageEnhance.Brightness(image).enhance(torch.rand(()).item()),
        lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1),
    ]
    epochs = check_promises(bl.ImageFolder(root), batch_size=4, shuffle=True, transform=(chain, None))
    assert epochs[0][0][0].shape == (4, 3, 16, 16)


def test_pillow_images_stay_in_a_list():
    batch = next(iter(bl.DataLoader(FILES, 3, transform=bl.CenterCrop(8, output="pil"))))
    assert [image.size for image in batch] == [(8, 8)] * 3


def test_a_subclass_keeps_its_own_call():
    class Inverted(bl.CenterCrop):
        def __call__(self, image):
            return 255 - super().__call__(image)

    assert np.array_equal(bl.DataLoader(FILES, transform=Inverted(8)).batch(0)[0], 255 - bl.CenterCrop(8)(FILES[0]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [100, -100], ids=["in the header", "in the pixels"])
def test_a_damaged_file_is_named_or_left_out(root, workers, length):
    (root / "cat/03.jpg").write_bytes(FILES[3][:length])
    crop = bl.CenterCrop(8)
    options = {"batch_size": 4, "transform": (crop, None), "num_workers": workers}
    with pytest.raises(bl.FormatError, match=r"(?s)cut short.*cat/03\.jpg"):
        list(bl.DataLoader(bl.ImageFolder(root), **options))
    loader = bl.DataLoader(bl.ImageFolder(root), on_error="skip", **options)
    assert np.array_equal(np.concatenate([x for x, _ in loader]), [crop(decode(d)) for d in FILES[:3] + FILES[4:]])
    assert loader.stats().errors == 1


def test_a_damaged_image_in_a_shard_is_named_by_its_key(tmp_path):
    with bl.ShardWriter(str(tmp_path / "part-%06d.tar")) as writer:
        for i, data in enumerate(FILES):
            writer.write({"__key__": f"photo{i}", "jpg": data[:-100] if i == 5 else data, "cls": i})
    shards = bl.Shards(str(tmp_path / "part-000000.tar"), fields=("jpg", "cls"), cache_dir=tmp_path / "cache")
    with pytest.raises(bl.FormatError, match=r"(?s)cut short.*(?=.*photo5)(?=.*part-000000\.tar)"):
        list(bl.DataLoader(shards, 4, transform=(bl.RandomResizedCrop(8), None), num_workers=2))


def test_it_runs_on_threads(root, monkeypatch):
    workers = []  # a process would append to its own copy
    monkeypatch.setattr("batchline._transforms.crops.draw_key", lambda: workers.append(bl.worker_info()) or 0)
    list(bl.DataLoader(bl.ImageFolder(root), 4, transform=(bl.RandomResizedCrop(8), None), num_workers=2))
    assert len(workers) == len(FILES)
    assert None not in workers


def test_without_pillow_the_constructor_names_the_extra():
    result = run_script("import sys; sys.modules['PIL'] = None; import batchline; batchline.CenterCrop(8)", check=False)
    assert "batchline[vision]" in result.stderr
