"""Whole recipes in a loader, from every kind of source."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pictures import encode, photo
from PIL import Image
from support import check_promises, run_script, same

import batchline as bl
from batchline import vision as v2
from batchline._transforms import moves
from batchline.torch import DataLoader

FILES = [encode(photo(40 + i, 70 - i, i), "PNG" if i == 2 else "JPEG") for i in range(7)]
MASKS = [encode(photo(40 + i, 70 - i, i).quantize(5), "PNG") for i in range(7)]
OUTPUT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
RECIPE = v2.Compose(
    [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide(), *OUTPUT, v2.RandomErasing()]
)
VIEWS = v2.Views(
    [v2.RandomResizedCrop(size), v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)]), v2.GaussianBlur(5), *OUTPUT]
    for size in (24, 24, 9)
)
PAIRED = v2.Compose([v2.RandomCrop(48, None, True, {"mask": 255}), v2.RandAugment(), *OUTPUT], image=0, masks=[1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    with bl.ShardWriter(str(root / "part-%d.tar"), max_count=4) as writer:
        for i, (data, mask) in enumerate(zip(FILES, MASKS, strict=True)):
            writer.write({"__key__": f"photo{i}", "jpg": data, "png": mask, "cls": i // 4})
            for folder, content in [("images", data), ("masks", mask)]:
                (root / folder / str(i // 4)).mkdir(parents=True, exist_ok=True)
                (root / folder / str(i // 4) / f"{i}.png").write_bytes(content)
    return root


def loaded(dataset, transform, **options):
    return list(bl.DataLoader(dataset, 4, seed=0, transform=transform, **options))


def test_the_promises_hold_for_classification(root):
    first, second = check_promises(bl.ImageFolder(root / "images"), batch_size=4, transform=(RECIPE, None))
    assert first[0][0].shape == (4, 3, 24, 24) and not same(first[0][0], second[0][0])


def test_the_promises_hold_for_views(root):
    shards = bl.Shards(str(root / "part-*.tar"), fields=("jpg", "cls"))
    views, _ = check_promises(shards, batch_size=4, shuffle=True, transform=(VIEWS, None))[0][0]
    assert [view.shape for view in views] == [(4, 3, 24, 24), (4, 3, 24, 24), (4, 3, 9, 9)]
    assert not torch.equal(views[0], views[1])


def test_the_promises_hold_for_segmentation(root):
    pairs = bl.ImageFolder(root / "images", masks=root / "masks")
    _, masks, _ = check_promises(pairs, batch_size=4, shuffle=True, transform=PAIRED)[0][0]
    assert masks.shape == (4, 48, 48) and 255 in masks and set(masks.unique().tolist()) <= {0, 1, 2, 3, 4, 255}


def test_the_promises_hold_for_detection():
    samples = bl.Packed(
        (data, [[1, 1, 9, 9], [5, 5, 50, 35]][: i % 3], [3, 4][: i % 3]) for i, data in enumerate(FILES)
    )
    chain = v2.Compose([v2.RandomResizedCrop(24), v2.ToTensor()], image=0, boxes=1, labels=2)
    pad = (None, bl.Pad(mask=True), bl.Pad(-1))
    _, (boxes, real), labels = check_promises(samples, batch_size=4, transform=chain, collate_fn=pad)[0][0]
    assert boxes.shape[2] == 4 and torch.equal(real, labels != -1)


@pytest.mark.parametrize("transform", [(RECIPE, None), (VIEWS, None), PAIRED], ids=["one image", "views", "pairs"])
def test_a_batch_is_one_native_call_and_equals_its_samples_collated(transform, monkeypatch):
    samples, calls, render = bl.Packed(zip(FILES, MASKS, strict=True)), [], moves.native.render
    expected = loaded(samples, transform, collate_fn=lambda samples: bl.collate(samples))
    monkeypatch.setattr(moves.native, "render", lambda jobs: calls.append(bl.worker_info()) or render(jobs))
    assert same(loaded(samples, transform, num_workers=2), expected)
    assert len(calls) == 2 and None not in calls  # a process would append to its own copy


def test_every_source_gives_the_same_images(root):
    expected = [images for images, _ in loaded(bl.ImageFolder(root / "images"), (RECIPE, None))]
    cells = [{"bytes": data, "path": None} for data in FILES[:-1]]
    cells.append({"bytes": None, "path": str(root / "images/1/6.png")})
    pq.write_table(pa.table({"cell": cells, "file": FILES}), root / "photos.parquet")
    for source, field in [
        (bl.Shards(str(root / "part-*.tar")), "jpg"),
        (bl.Table(root / "photos.parquet", ["cell"]), "cell"),
        (bl.Table(root / "photos.parquet", ["file"]), "file"),
    ]:
        assert same([batch[field] for batch in loaded(source, {field: RECIPE})], expected), field


def test_a_tables_lists_serve_as_boxes_and_labels(tmp_path):
    columns = {"image": FILES[:2], "boxes": [[[1, 2, 9, 9], [3, 3, 3, 3]], []], "labels": [[7, 8], []]}
    pq.write_table(pa.table(columns), tmp_path / "boxes.parquet")
    chain = v2.Compose([v2.RandomHorizontalFlip(1)], image="image", boxes="boxes", labels="labels")
    [found] = loaded(bl.Table(tmp_path / "boxes.parquet"), chain, collate_fn=list)
    assert [(row["boxes"].tolist(), list(row["labels"])) for row in found] == [([[61, 2, 69, 9]], [7]), ([], [])]


def test_a_stream_gives_the_same_batches_for_any_workers_and_resumes(root):
    stream = bl.Stream.shards(str(root / "part-*.tar")).read_tars().decode().to_tuple("jpg", "png")
    expected = loaded(stream, PAIRED)
    assert same(loaded(stream, PAIRED, num_workers=2), expected)
    assert same(loaded(stream, PAIRED, num_workers=2, backend="processes"), expected)
    one, other = (bl.DataLoader(stream, 4, seed=0, transform=PAIRED) for _ in range(2))
    next(iter(one))
    other.load_state_dict(one.state_dict())
    assert same(list(other), expected[1:])


class OwnDataset:
    def __len__(self):
        return len(FILES)

    def __getitem__(self, index):
        return RECIPE(photo(30, 40, index)), index


def test_a_users_own_dataset_under_the_drop_in():
    runs = [list(DataLoader(OwnDataset(), 4, shuffle=True, seed=0, num_workers=workers)) for workers in (0, 2)]
    assert same(*runs) and runs[0][0][0].shape == (4, 3, 24, 24)
    unseeded = DataLoader(OwnDataset(), 4, num_workers=1)
    assert not same(list(unseeded), list(unseeded))


@pytest.mark.parametrize("side", [8, 700])
def test_a_dataset_may_reuse_its_array(side):
    class Reusing:
        pixels = np.zeros((side, side, 3), np.uint8)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.pixels[:] = index
            return self.pixels, self.pixels[..., 0]

    [(images, masks)] = loaded(Reusing(), v2.Compose([v2.CenterCrop(1)], image=0, masks=1))
    assert images[:, 0, 0, 0].tolist() == masks[:, 0, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (FILES[0][:-99], MASKS[0], "cut short"),
        (FILES[0], MASKS[1], "but its image is"),
        (None, MASKS[0], "jpg"),
        (encode(Image.new("RGB", (8, 8))), encode(Image.new("P", (8, 8)), "PNG"), "is larger than the image"),
    ],
    ids=["cut", "another size", "no image", "small"],
)
def test_a_bad_sample_is_named_by_its_key(tmp_path, image, mask, message):
    with bl.ShardWriter(str(tmp_path / "part-%d.tar")) as writer:
        writer.write({"__key__": "good", "jpg": FILES[0], "png": MASKS[0]})
        writer.write({"__key__": "faulty", "png": mask} | ({} if image is None else {"jpg": image}))
    shards, chain = bl.Shards(str(tmp_path / "part-0.tar")), v2.Compose([v2.RandomCrop(9)], image="jpg", masks="png")
    with pytest.raises(ValueError, match=f"(?s){message}.*faulty"):
        loaded(shards, chain, num_workers=2)
    assert [batch["__key__"] for batch in loaded(shards, chain, on_error="skip")] == [["good"]]


def test_results_of_unlike_sizes_are_explained():
    with pytest.raises(ValueError, match=r"cannot collate.*has shape"):
        loaded(FILES, v2.Resize(16))


def test_a_warm_chain_sets_no_pixels_aside():
    chain = v2.Compose([v2.RandomResizedCrop(300), v2.RandAugment(), v2.GaussianBlur(3), *OUTPUT, v2.RandomErasing(1)])
    loader = bl.DataLoader(bl.Packed([FILES[0]] * 4), 4, transform=chain)
    list(loader)
    tracemalloc.start()
    try:
        list(loader)
        assert tracemalloc.get_traced_memory()[1] < 300 * 300
    finally:
        tracemalloc.stop()


def test_a_numpy_recipe_imports_neither_torch_nor_torchvision():
    run_script("""
        import sys, numpy as np, batchline as bl
        from batchline import vision as v2
        steps = [v2.RandomResizedCrop(8), v2.RandAugment(), v2.ToDtype(np.float32, True), v2.Normalize([0], [1])]
        data = np.zeros((4, 9, 9, 3), np.uint8), np.arange(4)
        [batch] = bl.DataLoader(data, 4, transform=(v2.Compose(steps), None))
        assert v2.MixUp(num_classes=4)(batch)[0].shape == (4, 8, 8, 3) and "torch" not in sys.modules
    """)
