"""Rewriting command-line flags in messages as Python keywords."""

import pytest

from torchreg.config.options import OPTION_TYPES
from torchreg.errors import convert_flags_to_keywords


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use --date-format %d/%m/%Y.", 'Use date_format="%d/%m/%Y".'),
        ("Use --date-format X", 'Use date_format="X"'),
        ("Drop --no-intercept.", "Drop intercept=False."),
        ("Use --validation 0 or fewer --folds.", "Use validation=0 or fewer folds."),
        ("Use --missing fill or drop.", 'Use missing="fill" or "drop".'),
        ("The column's '--exclude' needs --exclude 'a --b'.", "The column's '--exclude' needs exclude='a --b'."),
        ("a--b.csv (see --l1 0.1,1)", "a--b.csv (see l1=[0.1, 1])"),
        ("--interaction-only would be ignored", "interaction_only=True would be ignored"),
    ],
)
def test_flags_are_converted_to_keywords(message, expected):
    assert convert_flags_to_keywords(message) == expected


def test_every_option_choice_is_converted_as_a_value():
    for choice in {choice for option_type in OPTION_TYPES.values() for choice in option_type.choices} - {".", ","}:
        assert convert_flags_to_keywords(f"--key {choice}") == f'key="{choice}"'
