import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.format import known_formats, load_format

MINE = '[[calls]]\nopen = "<do {name}>"\nclose = "</do>"\narguments = { reader = "json" }\n'


def test_a_users_file_is_loaded_as_windows_saves_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(MINE, encoding="utf-8-sig", newline="\r\n")
    format = load_format(str(path))
    assert (format.name, format.calls[0].open) == ("mine", ("<do {name}>",))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (MINE.replace("close", "clsoe"), "calls.0.clsoe: unknown key"),
        (MINE.replace("{name}", "x"), "calls.0.open: every spelling must hold {name}"),
        (MINE.replace('"</do>"', "3"), "calls.0.close: should be a string or a list"),
        (MINE.replace('"json"', '"yaml"'), "calls.0.arguments: .*'reader'"),
        (MINE.replace('"json"', '"tags", close = "x"'), "calls.0.arguments.key: must be given"),
        (MINE.replace('"json"', '"envelope"'), "calls.0: open is needed by"),
        ('end = ""', "end: every spelling must hold some text"),
        ("end = ", "at end of document"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_key(tmp_path, text, complaint):
    path = tmp_path / "mine.toml"
    path.write_text(text)
    with pytest.raises(UserError, match=complaint) as raised:
        load_format(str(path))
    assert "\n" not in str(raised.value)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UserError, match=r"unknown format 'hermit'.*hermes"):
        load_format("hermit")
    with pytest.raises(UserError, match="No such file"):
        load_format("hermit.toml")


def test_a_package_adds_a_format_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "any.toml").write_text(MINE)
    (tmp_path / "tide_formats.py").write_text(f"PATH = {str(tmp_path / 'any.toml')!r}")
    (tmp_path / "tide_formats-1.dist-info").mkdir()
    entry_points = tmp_path / "tide_formats-1.dist-info" / "entry_points.txt"
    entry_points.write_text("[mlx_fill.formats]\nmine = tide_formats:PATH\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_format("mine") in known_formats()
    entry_points.write_text("[mlx_fill.formats]\nmine = tide_formats:MISSING\n")
    with pytest.raises(UserError, match="plug-in mine"):
        known_formats()
