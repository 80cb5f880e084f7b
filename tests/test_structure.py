"""The rules that keep the source readable, where ruff and mypy do not check them."""

import ast
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "batchline"
NODES = [
    node
    for path in SOURCE.rglob("*.py*")
    if path.suffix != ".pyc" and path.is_file()
    for node in ast.walk(ast.parse(path.read_text()))
]


def test_no_two_classes_share_a_name_but_those_that_follow_pytorchs():
    names = Counter(node.name.lstrip("_") for node in NODES if isinstance(node, ast.ClassDef))
    # Each pair is public: ours, and the one in `batchline.torch` or `batchline.vision`; and `audio`'s and `video`'s.
    assert {name for name, count in names.items() if count > 1} == {
        "DataLoader",
        "CenterCrop",
        "RandomResizedCrop",
        "Decode",
    }


def test_hasattr_is_rare_because_the_layers_meet_at_protocols():
    assert sum(isinstance(node, ast.Name) and node.id == "hasattr" for node in NODES) <= 40
