import os
import pickle

import pytest

import batchline as bl


def make(root, *names):
    """Files that hold their own names."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def test_classes_and_samples_are_in_torchvisions_order(tmp_path):
    ordered = [
        *("10/a.jpg", "9/a.jpg", "Zebra/a.png"),
        *("ant/10.jpg", "ant/2.JPG", "ant/B.Jpeg", "ant/z.webp", "ant/x/a.bmp", "ant/x-y/a.tif", "ant/x/deep/a.tiff"),
        *("ant-eater/a.ppm", "émeu/a.pgm"),
    ]
    folder = bl.ImageFolder(make(tmp_path, *reversed(ordered)))
    assert folder.classes == ["10", "9", "Zebra", "ant", "ant-eater", "émeu"]
    assert list(folder) == [(name.encode(), folder.classes.index(name.split("/")[0])) for name in ordered]
    assert folder.targets.tolist() == [label for _, label in folder]
    assert folder[-1] == folder[len(folder) - 1]


def test_hidden_and_other_files_are_passed_over(tmp_path):
    others = ["cat/._a.jpg", "cat/.cache/b.jpg", ".ipynb_checkpoints/c.jpg", "cat/notes.txt", "loose.jpg"]
    folder = bl.ImageFolder(make(tmp_path, "cat/a.jpg", "cat/album.jpg/d.png", *others))
    assert folder.classes == ["cat"]
    assert [data for data, _ in folder] == [b"cat/a.jpg", b"cat/album.jpg/d.png"]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    make(tmp_path, "store/a.jpg", "root/cat/b.jpg")
    (tmp_path / "root/dog").symlink_to(tmp_path / "store")
    (tmp_path / "root/cat/more").symlink_to(tmp_path / "store")
    assert bl.ImageFolder(tmp_path / "root").targets.tolist() == [0, 0, 1]
    (tmp_path / "root/cat/again").symlink_to(tmp_path / "root/cat")
    with pytest.raises(bl.FormatError, match="cat/again leads back"):
        bl.ImageFolder(tmp_path / "root")


def test_it_survives_pickling_a_change_of_folder_and_odd_names(tmp_path, monkeypatch):
    name = os.fsdecode(b"cat/caf\xe9.jpg")
    try:
        make(tmp_path / "photos", name)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    monkeypatch.chdir(tmp_path)
    folder = pickle.loads(pickle.dumps(bl.ImageFolder("photos")))
    monkeypatch.chdir("photos")
    assert folder[0] == (os.fsencode(name), 0)


def test_a_class_with_no_image_keeps_its_number(tmp_path):
    with pytest.warns(UserWarning, match="hold no image, but count as classes: 'cat'"):
        folder = bl.ImageFolder(make(tmp_path, "ant/a.jpg", "cat/notes.txt", "dog/a.jpg"))
    assert folder.targets.tolist() == [0, 2]


def test_a_folder_with_no_images_says_what_is_expected(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        bl.ImageFolder(tmp_path / "missing")
    with pytest.raises(bl.EmptyError, match="root/class_name"):
        bl.ImageFolder(make(tmp_path, "a.jpg"))
    with pytest.raises(bl.EmptyError, match=r"no file that ends in \.jpg"):
        bl.ImageFolder(make(tmp_path, "cat/a.txt"))


def test_a_file_that_vanished_is_named(tmp_path):
    folder = bl.ImageFolder(make(tmp_path, "cat/a.jpg"))
    (tmp_path / "cat/a.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"cat/a\.jpg"):
        folder[0]


def test_torchvisions_arguments_are_refused_with_the_cure(tmp_path):
    make(tmp_path, "cat/a.jpg")
    for arguments, options in [((len,), {}), ((), {"transform": len}), ((), {"target_transform": len})]:
        with pytest.raises(TypeError, match=r"DataLoader\(folder, transform=\("):
            bl.ImageFolder(tmp_path, *arguments, **options)
    with pytest.raises(TypeError, match="unexpected keyword argument 'colour'"):
        bl.ImageFolder(tmp_path, colour=1)


def test_a_flat_folder_gives_the_files_alone(tmp_path):
    folder = bl.ImageFolder(make(tmp_path, "b.jpg", "a.png", "more/c.jpg", "notes.txt"), classes=False)
    assert list(folder) == [b"a.png", b"b.jpg", b"more/c.jpg"]
    assert (folder.classes, folder.targets.tolist()) == ([], [])
    with pytest.raises(bl.EmptyError, match="holds no file"):
        bl.ImageFolder(make(tmp_path / "empty", "a.txt"), classes=False)


@pytest.mark.parametrize("masks", ["masks", "images/masks"])
def test_masks_pair_with_their_images_by_name(tmp_path, masks):
    make(tmp_path, "images/cat/a.1.jpg", "images/cat/a.jpg", "images/dog/a.JPG")
    make(tmp_path / masks, "cat/a.1.png", "cat/a.png", "dog/a.gif")
    expected = [
        (b"images/cat/a.1.jpg", b"cat/a.1.png", 0),
        (b"images/cat/a.jpg", b"cat/a.png", 0),
        (b"images/dog/a.JPG", b"dog/a.gif", 1),
    ]
    assert list(bl.ImageFolder(tmp_path / "images", masks=tmp_path / masks)) == expected
    flat = bl.ImageFolder(tmp_path / "images", masks=tmp_path / masks, classes=False)
    assert list(pickle.loads(pickle.dumps(flat))) == [sample[:2] for sample in expected]


@pytest.mark.parametrize("classes", [False, True])
def test_a_file_without_its_partner_is_that_samples_error(tmp_path, classes):
    make(tmp_path, "x/cat/a.jpg", "x/cat/b.jpg", "y/cat/a.png", "y/cat/c.png")
    with pytest.warns(UserWarning, match="no mask or no image.*'cat/b.jpg', 'cat/c.png'"):
        folder = bl.ImageFolder(tmp_path / "x", masks=tmp_path / "y", classes=classes)
    with pytest.raises(FileNotFoundError, match=r"x/cat/b\.jpg has no mask"):
        folder[1]
    with pytest.raises(FileNotFoundError, match=r"y/cat/c\.png has no image"):
        folder[2]
    loader = bl.DataLoader(folder, 3, on_error="skip")
    assert [batch[1] for batch in loader] == [[b"y/cat/a.png"]]
    assert loader.stats().errors == 2


def test_masks_that_cannot_be_paired_are_refused_at_once(tmp_path):
    make(tmp_path, "x/a.jpg", "suffixed/a_mask.png", "twice/a.png", "twice/a.bmp")
    for masks, error, message in [
        ("suffixed", bl.EmptyError, r"would be a\.png, but the masks are 'a_mask\.png'"),
        ("twice", bl.FormatError, r"a\.bmp and a\.png .* the same image"),
        ("x", ValueError, "a folder of their own"),
        ("missing", FileNotFoundError, "missing"),
    ]:
        with pytest.raises(error, match=message):
            bl.ImageFolder(tmp_path / "x", masks=tmp_path / masks, classes=False)
