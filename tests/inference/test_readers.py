import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinokit.data import InputError
from dinokit.data.readers.observations import read_noise, read_observations
from dinokit.data.readers.parameters import open_parameter_rows

SENSORS = np.array([[0.0, 1 / 3], [0.5, 1 / 3], [1.0, 1 / 3]])
VALUES = [0.25, -1.5, 3.0]


@pytest.fixture
def file(tmp_path):
    def write(text):
        (path := tmp_path / "table.csv").write_bytes(text.encode())
        return path

    return write


def parameters(path, size=3, **options):
    with open_parameter_rows(path, size, nodes=SENSORS, **options) as rows:
        return rows[:].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0.25\n-1.5\n3\n",
        "0.25,-1.5,3",
        "0.25 -1.5 3e0\n",
        "\ufeffvalue\r\n0.25\r\n-1.5\r\n3\r\n\r\n",
        "# measured on Monday\n0.25\n-1.5\n3\n",
        "s1,s2,s3\n0.25,-1.5,3\n",
        "s10,s8,s9\n3,0.25,-1.5\n",
        "0,1,2\n0.25,-1.5,3\n",
        "1,0.25\n2,-1.5\n3,3\n",
        ",0\n0,0.25\n1,-1.5\n2,3\n",
        ",0,1,2\n0,0.25,-1.5,3\n",
        "sensor,head (m)\nnorth,0.25\nmiddle,-1.5\nsouth,3\n",
        "sensor,value\n3,3\n1,0.25\n2,-1.5\n",
        "Survey 2\n\nSensor;Value;Sigma\n1;0,25;0,1\n2;-1,5;0,1\n3;3;0,1\n",
        "x,y,u\n1,0.333,3\n0,0.333,0.25\n0.5,0.333,-1.5\n",
        "# x y value\n1 0.333 3\n0 0.333 0.25\n0.5 0.333 -1.5\n",
        "sensor,head,Notes\n1,0.25,checked\n2,-1.5,\n3,3,2\n",
        "id,value,note\n1,0.25,fine\n2,-1.5,\n3,3,\n",
    ],
)
def test_observations_as_people_write_them(file, text):
    assert read_observations(file(text), 3, sensors=SENSORS).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.25\n-1.5\n", "2 observations in .* has 3 outputs"),
        ("0.25\nNaN\n3\n", "line 2: 'NaN' is not a finite number"),
        ("NaN\n0.25\n-1.5\n3\n", "line 1: 'NaN' is not a finite number"),
        ("sensor,value\n1,0.25\n2,\n3,3\n", "line 3"),
        ("0,25\n0,5\n0,75\n", "with a point for decimals"),
        ("before,after\n1,2\n3,4\n5,7\n", "'before', 'after'. Choose one with --column"),
        ("x,y,value\n0,0.3,1\n0.5,0.3,2\n0.7,0.9,3\n", "not the model's sensors"),
        ("x,y\n0,0.3\n0.5,0.3\n1,0.3\n", "no single column"),
        ("sensor,value\n1,\n2,\n3,\n", "no single column"),
        ("", "no rows of numbers"),
    ],
)
def test_unclear_observations_are_refused(file, text, message):
    with pytest.raises(InputError, match=message):
        read_observations(file(text), 3, sensors=SENSORS)


def test_a_chosen_column(file):
    path = file("Before,After\n1,0.25\n2,-1.5\n5,3\n")
    assert read_observations(path, 3, column="After").tolist() == VALUES
    with pytest.raises(InputError, match="no single column named 'later'"):
        read_observations(path, 3, column="later")


def test_noise_is_never_taken_from_values_or_variances(file):
    for text in ("1\n2\n5\n", "sensor,value\n1,1\n2,2\n3,5\n"):
        with pytest.raises(InputError, match="Call one noise"):
            read_noise(file(text), 3, beside_observations=True)
    with pytest.raises(InputError, match="square roots"):
        read_noise(file("sensor,variance\n1,1\n2,2\n3,5\n"), 3)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(3)), st.permutations(range(5)), st.sampled_from(",;\t "))
def test_rows_and_columns_may_come_in_any_order(tmp_path_factory, rows, columns, separator):
    table = np.column_stack([SENSORS.round(4), VALUES, [0.1, 0.2, 0.3], [7, 8, 9]])
    header = separator.join(np.array(["x", "y", "value", "sigma", "id"])[columns])
    path = tmp_path_factory.getbasetemp() / "shuffled.csv"
    np.savetxt(path, table[rows][:, columns], "%g", separator, header=header, comments="")
    assert read_observations(path, 3, sensors=SENSORS).tolist() == VALUES
    assert read_noise(path, 3, sensors=SENSORS, beside_observations=True).tolist() == [
        0.1,
        0.2,
        0.3,
    ]


def test_array_files(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    np.savez(tmp_path / "a.npz", observations=VALUES, m=[VALUES], noise=0.5)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/anything"] = np.array(VALUES)[:, None]
    for name in ("a.npy", "a.npz", "a.h5"):
        assert read_observations(tmp_path / name, 3).tolist() == VALUES
        assert parameters(tmp_path / name) == [VALUES]
    assert read_noise(tmp_path / "a.npz", 3, beside_observations=True).tolist() == [0.5] * 3


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}, {}]), allow_pickle=True)
    for read in (read_observations, parameters):
        with pytest.raises(InputError, match="Cannot read"):
            read(tmp_path / "a.npy", 3)


@pytest.mark.parametrize(
    "text",
    [
        "0.25,-1.5,3\n4,5,7\n",
        "m0,m1,m2\n0.25,-1.5,3\n4,5,7\n",
        "m2,m0,m1,note\n3,0.25,-1.5,fine\n7,4,5,fine\n",
        "0,1,2\n0.25,-1.5,3\n4,5,7\n",
        ",0,1,2\n0,0.25,-1.5,3\n1,4,5,7\n",
        "sample,a,b,c\nfirst,0.25,-1.5,3\nsecond,4,5,7\n",
        "x,y,first,second\n1,0.333,3,7\n0,0.333,0.25,4\n0.5,0.333,-1.5,5\n",
    ],
)
def test_parameters_as_people_write_them(file, text):
    assert parameters(file(text)) == [VALUES, [4, 5, 7]]


def test_parameters_follow_their_coordinates(tmp_path):
    np.savez(path := tmp_path / "m.npz", m=[VALUES[::-1]], parameter_coordinates=SENSORS[::-1])
    assert parameters(path) == [VALUES]
    np.savez(path, m=[VALUES], parameter_coordinates=SENSORS + 0.2)
    with pytest.raises(InputError, match="not the nodes"):
        parameters(path)
    np.savez(path, m=np.ones((3, 2)))
    with pytest.raises(InputError, match="Transpose them"):
        parameters(path)
