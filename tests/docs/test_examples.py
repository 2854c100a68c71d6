"""The code blocks of the README and the guide. `tests/torch/test_manual.py` runs those that need torch."""

import subprocess

import pytest

from tests.docs import examples

ALL = examples.find()


@pytest.mark.parametrize(
    "example", [each for each in ALL if not each.needs_torch and not each.is_for_elsewhere], ids=str
)
def test_a_block_prints_what_the_page_shows(example, isolated, tmp_path):
    examples.check(example, isolated, tmp_path)


@pytest.mark.parametrize("example", [each for each in ALL if each.is_for_elsewhere], ids=str)
def test_a_block_for_another_place_is_valid_shell(example):
    done = subprocess.run(["bash", "-n"], input=example.source, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "page",
    [
        "```python\nprint(1)  # 2\n```",
        "```python\nprint(1)\n```",
        "```python\nimport threading\nthreading.Thread(target=lambda: 1 / 0).start()\n```",
        "```python\nimport multiprocessing\nmultiprocessing.Process(target=int, args='x').start()\n```",
        "```sh\nfalse\ntrue\n```",
        "```sh\nfalse &\ntrue\n```",
        "```sh\necho 1\n```\n```text\n2\n```",
    ],
)
def test_a_wrong_block_fails(page, isolated, tmp_path):
    [example] = examples.parse("page.md", page)
    with pytest.raises(AssertionError):
        examples.check(example, isolated, tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "```yaml\na: 1\n```",
        "```text\noutput of nothing\n```",
        "```python\n# unused.py\n```",
        "- A list\n  ```sh\n  true\n  ```",
        "Indented:\n\n    true",
    ],
)
def test_a_block_that_nothing_would_check_is_refused(page):
    with pytest.raises(ValueError, match=r"page\.md"):
        examples.parse("page.md", page)
