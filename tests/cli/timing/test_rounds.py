import itertools

from cpu_ops._cli.timing import report
from cpu_ops._cli.timing.rounds import medians, take_turns


def numbering(*names):
    """Contestants that report the position of each of their turns among all turns."""
    turns = itertools.count()
    return {name: lambda: {"turn": next(turns)} for name in names}


def test_contestants_alternate():
    samples = take_turns(numbering("a", "b"), 3)
    assert samples == {"a": {"turn": [0, 2, 4]}, "b": {"turn": [1, 3, 5]}}
    assert medians(samples["b"]) == {"turn": 3}


def test_a_contestant_over_its_budget_drops_out_alone():
    assert take_turns(numbering("a", "b"), 3, budgets={"a": 0}) == {"a": {"turn": [0]}, "b": {"turn": [1, 2, 3]}}


def test_a_deadline_lets_the_round_finish():
    assert take_turns(numbering("a", "b"), 3, seconds=0) == {"a": {"turn": [0]}, "b": {"turn": [1]}}


def test_a_table_has_medians_ranges_and_gaps():
    samples = {"a": {"x": [1234.5, 99.99, 2.345], "y": [7]}, "b": {"y": [1, 2]}}
    assert report.markdown_table("Model", samples, [["Ratio", "2"]]).splitlines() == [
        "| Model | x | y |",
        "| --- | --- | --- |",
        "| a | 100 (2.35 to 1,234) | 7 |",
        "| b |  | 1.5 (1 to 2) |",
        "| Ratio | 2 |  |",
    ]
