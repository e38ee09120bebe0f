import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dinokit.data import InputError
from dinokit.data.readers.points import read_points
from dinokit.data.readers.tables import Table


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(text, dimension=None, encoding="utf-8"):
        file.write_bytes(text.encode(encoding))
        return read_points(file, dimension)[0] if dimension else Table.read(file).numbers()

    return read


@settings(derandomize=True, deadline=None, database=None)
@given(
    table=arrays(
        float,
        st.tuples(st.integers(1, 6), st.integers(1, 4)),
        elements=st.floats(allow_nan=False, allow_infinity=False),
    ),
    separator=st.sampled_from([",", ", ", ";", "\t", " ", "   ", "|"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    start=st.sampled_from(["", "\ufeff", "My sensors\n", "# made by hand, 2 May\n"]),
)
def test_any_table_comes_back_exactly(read, table, separator, ending, start):
    text = start + ending.join(separator.join(map(repr, row)) for row in table.tolist())
    assert np.array_equal(read(text), table)


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n0.5,0.25\n1,2\n",
        "Y;X\n0,25;0,5\n2;1\n",
        'name,"x (m)","y (m)"\nA,0.5,0.25\n,,\nB,1,2\n',
        "Sensors of run 7\n\nx\ty\n0.5\t0.25\n1\t2",
        "# y x\n0.25 0.5\n2 1\n",
        ",x,y\n0,0.5,0.25\n1,1,2\n",
        "0.5,0.25,\n1,2,\n",
        "y_m,x_m\n0.25,0.5\n2,1\n",
        "Northing,Easting,Elevation\n0.25,0.5,9\n2,1,9\n",
        "x (m) y (m)\n0.5 0.25\n1 2\n",
        "name,x,y\n#2,0.5,0.25\n# B,7,7\nC,1,2\nMean,0.75,1.13\n",
        "x,y\n0.5,0.25\n#7,7\nx,y\n1,2\n",
        "name,x,y\nA,0.5,0.25\nB,1,2\n,1.5,2.25\n",
        "A,0.5,0.25\nB,1,2\n",
        "x;y\n0,5;0,25\n1,000;2\n",
    ],
)
def test_named_columns_as_people_write_them(read, text):
    assert read(text, 2).tolist() == [[0.5, 0.25], [1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        ("1,2\n3\n4,5\n", "line 2"),
        ("1,2\n3,4,5\n", "line 2"),
        ("0.1,O.2\n3,4\n", "line 1: 'O.2'"),
        ("1,2\nnan,4\n", "line 2: 'nan'"),
        ("1,2\n#DIV/0!,4\n", "line 2: '#DIV/0!'"),
        ("#N/A\n2\n", "line 1: '#N/A'"),
        ("1,2\n####,4\n", "line 2: '####'"),
        ("1,234;2\n", "decimal or a thousands comma"),
        ("1.234;2,5\n", "decimal or a thousands point"),
        ('1,"2\n3,4\n', "never closed"),
        ("a,b\n1,2\n3,4\nx,y\n5,6\n", "line 4: a second table"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_excels_unicode_text(read):
    assert read("y\tx\r\n1\t2\r\n", 2, encoding="utf-16").tolist() == [[2, 1]]


def test_a_table_with_a_named_column_for_each_node(read):
    names = [f"m{node}" for node in range(40_000)]
    table = read(",".join(names) + "\n" + ",".join(name[1:] for name in names))
    assert np.array_equal(table[0], np.arange(40_000))
