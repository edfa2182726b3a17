"""Validation of svmlight lines."""

import pytest
from helpers import fit, write_text

from torchreg import InputError


def test_repeated_index_raises_input_error():
    with pytest.raises(InputError, match=r"row 3: '1:5' is invalid.*at most once"):
        fit(write_text("# comment\n1 qid:1 2:1 1:2 # 1:3\n2 1:4 2:1 1:5\n", "t.svm"))
