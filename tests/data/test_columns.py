import pytest

from vramfit.data.columns import filled


@pytest.mark.parametrize("keys", ["instruction response", "question answer", "question response"])
def test_alpacas_columns_go_by_other_names(keys):
    assert filled(dict(zip(keys.split(), "ab", strict=True))) == {"instruction": "a", "output": "b"}


def test_a_second_answer_is_left_to_be_noticed():
    assert filled({"question": "a", "response": "b", "answer": "c"})["answer"] == "c"
