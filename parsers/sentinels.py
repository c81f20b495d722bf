"""The made-up words that we put through a chat template, to see where and how it writes each part of a turn.

No template holds any of them, and none is part of another. They have no digits, since digits in a
rendering are taken for a call's id or counter. They begin with letters that no real word begins with, so a
tokenizer cuts the markup before them as it would before any unknown word.
"""

NAME, OTHER_NAME = "qzx_probe", "xjq_probe"  # Of tools.
KEY, OTHER_KEY = "jxkey", "qzkey"  # In sorted order, since some templates sort a call's keys.
CONTENT, REASONING = "Vqj.", "Zwq."

# Two sets of a call's two values. Fill renders a call with each set, and takes what the renderings share for
# markup. So the values that stand in the same place differ in their first and in their last character.
STRINGS = (("Qzv", "Jxw"), ("Wkq", "Xjz"))
NUMBERS = ((73519, 28460), (40287, 91635))
VALUE, OTHER_VALUE = STRINGS[0]
