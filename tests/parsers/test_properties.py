import random

import pytest

from tests.parsers.properties import check, fragments
from tests.parsers.support import FORMATS


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_text_gives_one_message_at_any_split_and_only_valid_json(format):
    chance, pieces = random.Random(format.name), fragments(format)
    for seed in range(120):
        check(format, "".join(chance.choices(pieces, k=chance.randint(1, 8))), seed)
