from hypothesis import given, settings
from hypothesis import strategies as st

from dscache.display import words

TEXTS = st.lists(st.sampled_from(["a", "bb", " ", "\n", "語", "long words " * 50]), max_size=8).map("".join)


@settings(max_examples=40)
@given(TEXTS, TEXTS)
def test_the_pieces_give_both_texts_back_and_their_short_form_is_short(before, after):
    pieces = words.whole(before, after)
    assert "".join(text for _, text in words.side(pieces, "removed")) == before
    assert "".join(text for _, text in words.side(pieces, "added")) == after
    assert len(words.as_text(words.marked(before, after))) < 1500


def test_changes_far_apart_are_both_shown():
    middle = " and so on" * 10_000
    shown = words.as_text(words.marked(f"one word{middle} end", f"three words{middle} stop"))
    assert shown.startswith("[-one word-]{+three words+} and") and shown.endswith("on [-end-]{+stop+}")
