from mlx_fill.fill.sources.counts import Counts
from mlx_fill.fill.sources.library import Library
from mlx_fill.fill.vocabulary import Vocabulary


class Letters(Vocabulary):
    """A token for each byte. It notes what it is asked to tokenise."""

    def __init__(self):
        self.asked = []
        super().__init__([bytes([byte]) for byte in range(256)], self._encode, {}, ())

    def _encode(self, text):
        self.asked.append(text)
        return list(text.encode())


def counts_of(*passages, written="", library=None):
    library = library or Library(Letters(), 1000)
    counts = Counts(Letters(), library, library.read(passages, escapes=False), "")
    for token in written.encode():
        counts.advance(token, ())
    return counts


def next_letter(counts, after=""):
    match = counts.lookup(after.encode())
    return match and chr(match.corpus.tokens[match.place])


def test_what_followed_most_often_wins_over_the_latest():
    assert next_letter(counts_of("1ab", "2ab", "3ab", "4ac", written="a")) == "b"


def test_a_long_match_wins_over_many_short_ones():
    assert next_letter(counts_of("the brown ab", "1ac", "2ac", "3ac", written="the brown a")) == "b"


def test_asking_after_tokens_that_may_come_changes_nothing_and_equals_writing_them():
    passages = ("one two three", "two four")
    counts = counts_of(*passages, written="o")
    before = counts.lookup()
    for after in ("n", "ne tw", "ne two "):
        assert next_letter(counts, after) == next_letter(counts_of(*passages, written="o" + after))
    assert next_letter(counts, "ne two ") == "t" and next_letter(counts, "?") is None
    assert counts.lookup() == before


def test_a_turn_indexes_only_its_new_messages():
    library = Library(letters := Letters(), 1000)
    library.read(["old", "older"], escapes=False)
    library.read(["old", "older", "new\n"], escapes=False)
    assert letters.asked == ["old", "older", "new\n"]


def test_a_full_library_starts_over_with_the_whole_conversation():
    library = Library(Letters(), 100)
    first = counts_of("xy", "." * 40, library=library)
    counts_of("-" * 45, library=library)
    assert next_letter(counts_of("xy", "+" * 40, library=library), "x") == "y"
    assert next_letter(counts_of(library=library), "-") is None
    assert next_letter(first, "-") == "-"


def test_a_conversation_larger_than_the_library_is_not_indexed_again_at_each_turn():
    library = Library(letters := Letters(), 100)
    passages = [f"{number:9}" for number in range(50)]
    library.read(passages, escapes=False)
    letters.asked.clear()
    library.read([*passages, "new"], escapes=False)
    assert letters.asked == ["new"]
