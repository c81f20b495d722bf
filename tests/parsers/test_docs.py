import re
from pathlib import Path

from mlx_fill.configs.format import load_format
from tests.parsers.support import FORMATS, calls_of, read

DOCS = Path(__file__).parents[2] / "docs"


def example(language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / "adding-a-format.md").read_text(), re.DOTALL)[1]


def test_every_format_is_in_the_table():
    table = (DOCS / "formats.md").read_text().partition("\n## ")[0]
    assert [name for name in FORMATS if f"`{name}`" not in table] == []


def test_the_example_format_reads_a_call(tmp_path):
    (tmp_path / "mine.toml").write_text(example("toml"))
    text = '<actions><do tool="tide"><with key="days">2</with></do></actions>'
    assert calls_of(read(load_format(str(tmp_path / "mine.toml")), text)) == [("tide", {"days": 2})]


def test_the_python_example_runs():
    names = {}
    exec(example("python"), names)
    assert names["events"][-1].complete
