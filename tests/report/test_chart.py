import pytest

from vramfit.memory.moments import Moment
from vramfit.report.chart import GUTTER, ROWS, chart, legend
from vramfit.units import GIB


def moments(*sizes):
    return [Moment("forward", int(size * GIB), ()) for size in sizes]


def drawn(sizes, capacity):
    """Each column from the bottom up, and the axis labels."""
    lines = [line.plain for line in chart(moments(*sizes), capacity and int(capacity * GIB))[:ROWS]]
    columns = ["".join(line[GUTTER + at] for line in reversed(lines)).rstrip() for at in range(len(sizes))]
    return columns, [line[: GUTTER - 1].strip() for line in lines if line[: GUTTER - 1].strip()]


def test_heights_are_in_proportion():
    assert drawn([8, 4, 0.5], None) == (["████████", "████", "▄"], ["8.00 GiB"])


def test_the_capacity_line_is_at_its_height():
    assert drawn([4, 2], 7.5) == (["████   ╌", "██     ╌"], ["7.50 GiB", "4.00 GiB"])


def test_the_line_stays_visible_through_what_exceeds_it():
    assert drawn([8, 2], 3.5) == (["███╌████", "██ ╌"], ["8.00 GiB", "3.50 GiB"])


@pytest.mark.parametrize(("capacity", "to_scale"), [(0.01, False), (2, True), (80, False)])
def test_a_distant_capacity_is_still_drawn_and_said_to_be_out_of_scale(capacity, to_scale):
    columns, _ = drawn([4, 4], capacity)
    assert "╌" in columns[0] and columns[0].count("█") >= 5
    assert ("not to scale" not in legend(moments(4, 4), int(capacity * GIB))) == to_scale
