"""The code blocks of the README and the guide that need torch."""

import pytest

from tests.docs import examples


@pytest.mark.parametrize("example", [each for each in examples.find() if each.needs_torch], ids=str)
def test_a_block_prints_what_the_page_shows(example, isolated, tmp_path):
    examples.check(example, isolated, tmp_path)
