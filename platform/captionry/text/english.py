"""The two English-specific word lists. They match almost no words of other languages."""

# A caption that ends with one of these is incomplete. "On" and "by" are excluded: "looks on" and "walks by" are valid.
_BAD_ENDINGS = "a an the and or of with in at to from for into onto is are his their its while that"
_OTHER_FUNCTION_WORDS = """on by up down off out over under near next through as it he she her him them they this these
there who be being has have having 's some other another each one very around behind before after along across against
past"""

BAD_ENDINGS = frozenset(_BAD_ENDINGS.split())
FUNCTION_WORDS = BAD_ENDINGS | frozenset(_OTHER_FUNCTION_WORDS.split())
