import pytest

from rollbook.infra.portions import portions


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 1, 3], [9], [2]]),
        ({"most": 2}, [[1, 1], [3, 9], [2]]),
        ({"start": 2}, [[3, 9], [2]]),
        ({"start": 5}, []),
    ],
)
def test_a_portion_ends_at_its_size_or_its_count(options, expected):
    items = [1, 1, 3, 9, 2]
    assert [items[part] for part in portions(items, int, 5, **options)] == expected
