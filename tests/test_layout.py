import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_folder_imports_only_from_those_above_it():
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    assert set(order) == {path.parent.name for path in ROOT.glob("kgtrain/*/__init__.py")}
    for level, folder in enumerate(order):
        for path in (ROOT / "kgtrain" / folder).rglob("*.py"):
            imported = re.findall(r"(?:from|import) kgtrain\.(\w+)", path.read_text("utf-8"))
            assert not set(imported) & set(order[level + 1 :]), path
