"""Each observation lands at its own output, or the file is refused with the cause."""

import itertools

import h5py
import numpy as np
import openpyxl
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

from dinokit.data import InputError, Part, Space, read_observations

SENSORS = np.array([[0.0, 1 / 3], [0.5, 1 / 3], [1.0, 1 / 3]])
VALUES, NAN = [0.25, -1.5, 3.0], np.nan
HEADS = Space([Part("head", 3, SENSORS)])
NAMED = Space([Part("head", 3, SENSORS, labels=("W7", "#2", "W1"))])
TIMED = Space([Part("head", 6, SENSORS, times=np.array([60.0, 120.0]))])
MIXED = Space([Part("velocity", 4, SENSORS[:2], components=2), Part("pressure", 2, SENSORS[1:])])


@pytest.fixture
def read(tmp_path):
    def read(text, outputs=HEADS, **options):
        (path := tmp_path / "table.csv").write_bytes(text.encode())
        return read_observations(path, outputs, **options)

    return read


def same(found, expected):
    return np.allclose(found, expected, rtol=1e-12, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "text",
    [
        "0.25\n-1.5\n3\n",
        "0.25,-1.5,3",
        "0.25 -1.5 3e0\n",
        "\ufeffvalue\r\n0.25\r\n-1.5\r\n3\r\n\r\n",
        "# measured on Monday\n0.25\n-1.5\n3\n",
        "a,b,c\n0.25,-1.5,3\n",
        "s10,s8,s9\n3,0.25,-1.5\n",
        "2,0,1\n3,0.25,-1.5\n",
        "3,3\n1,0.25\n2,-1.5\n",
        ",0\n2,3\n0,0.25\n1,-1.5\n",
        ",0,1,2\n0,0.25,-1.5,3\n",
        ",sensor,value\n0,2,3\n1,0,0.25\n2,1,-1.5\n",
        "sensor,head (m)\nnorth,0.25\nmiddle,-1.5\nsouth,3\n",
        "north,0.25\nmiddle,-1.5\nsouth,3\n",
        "well,level\nW3,3\nW1,0.25\nW2,-1.5\n",
        "well,level\n#3,3\n#1,0.25\n#2,-1.5\n",
        "sensor,value\n103,3\n101,0.25\n102,-1.5\nTotal,1.75\n",
        "Survey 2\n\nSensor;Value;Sigma\n1;0,25;0,1\n2;-1,5;0,1\n3;3;0,1\n\nBy the lab\n",
        "Year,2026\nsensor,level\n3,3\n1,0.25\n2,-1.5\n",
        "x,y,u\n1,0.333,3\n0,0.333,0.25\n0.5,0.333,-1.5\n",
        "x,y,T\n1,0.333,3\n0,0.333,0.25\n0.5,0.333,-1.5\n",
        "y_m,x_m,value\n0.333,1,3\n0.333,0,0.25\n0.333,0.5,-1.5\n",
        "northing,easting,depth\n0.333,1,3\n0.333,0,0.25\n0.333,0.5,-1.5\n",
        "x (mm),y (mm),h\n1000,333,3\n0,333,0.25\n500,333,-1.5\n",
        "x,y,value\ncm,cm,m\n100,33,3\n0,33,0.25\n50,33,-1.5\n",
        "hoch,rechts,wert\n0.333,1,3\n0.333,0,0.25\n0.333,0.5,-1.5\n",
        "x,value\n1,3\n0,0.25\n0.5,-1.5\n",
        "1,0.333,3\n0,0.333,0.25\n0.5,0.333,-1.5\n",
        "# x y value\n1 0.333 3\n0 0.333 0.25\n0.5 0.333 -1.5\n",
        "sensor,head,Notes\n1,0.25,checked\n2,-1.5,\n3,3,2\n",
        'id,value,note\n1,0.25,"two\nlines"\n2,-1.5,\n3,3,\n',
        "date,sensor,value\n2026-05-02,3,3\n2026-05-01,1,0.25\n2026-05-01,2,-1.5\n",
    ],
)
def test_observations_as_people_write_them(read, text):
    assert read(text).values.tolist() == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "x,y,value\n1,0.333,3\n0,0.333,0.25\n",
        "sensor,value,sigma\n1,0.25,1\n2,,\n3,3,1\n",
        "sensor,value\n3,3\n1,0.25\n",
        "sensor,value\nA,0.25\nB,n/a\nC,3\n",
        "value\n0.25\nNaN\n3\n",
        "0.25,,3\n",
    ],
)
def test_a_missing_sensor(read, text):
    found = read(text, noise=0.5)
    assert same(found, [0.25, NAN, 3])
    assert found.noise.whiten(found.values).tolist() == [0.5, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.25\n-1.5\n", "2 observations in .* has 3 outputs"),
        ("NaN\n0.25\n-1.5\n3\n", "line 1: 'NaN' is not a finite number"),
        ("sensor,value\n1,0.25\n2,<0.1\n3,3\n", "line 3: '<0.1'"),
        ("0,25\n0,5\n0,75\n", "with a point for decimals"),
        ("before,after\n1,2\n3,4\n5,7\n", "'before', 'after'. Choose one with --column"),
        ("x,y,value\n0,0.33,1\n0.5,0.33,2\n0.7,0.9,3\n", "line 4: .* not the model's sensors"),
        ("x,y,value\n0,0.33,1\n0,0.33,2\n1,0.33,3\n", r"line 2, 3\).*average"),
        ("x (m),y (mm),value\n0,333,1\n", "two units"),
        ("sensor,value\n1,0.25\n2,3\n", "from 0 or 1"),
        (",value\n0,0.25\n1,3\n", "2 observations"),
        ("sensor,value\n30,1\n7,2\n12,3\n", "not clear which"),
        ("sensor,value\nA,0.25\nC,3\n", "List each"),
        ("sensor,value\n1,1\n2,2\nTotal,7\n", "row of totals"),
        ("sensor,value\n1,1\n#2,2\n3,7\n", "a name or start a comment"),
        ("sensor,value\n1,\n2,\n3,\n", "no values"),
        ("sensor,value (m),sigma (kPa)\n1,1,1\n2,1,1\n3,1,1\n", "in kPa, and its values in m"),
        ("sensor,value,sigma (mm)\n1,1,1\n2,1,1\n3,1,1\n", "name no unit"),
        ("c_ppm,sigma_ppb\n1,1\n2,1\n4,1\n", "seems to name a unit"),
        ("", "no rows of numbers"),
    ],
)
def test_unclear_observations_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_an_empty_line_in_a_lone_column(read):
    assert same(read("1\n2\n\n4\n", 4), [1, 2, NAN, 4])


def test_sensors_by_name(read, tmp_path):
    text = "well,level\nw1,3\n#2,-1.5\n"
    assert same(read(text, NAMED), [NAN, -1.5, 3])
    assert same(read(",id,value\n0,1,3\n1,7,0.25\n", NAMED), [0.25, NAN, 3])
    assert same(read("W1,W7\n3,0.25\n", NAMED), [0.25, NAN, 3])
    (sensors := tmp_path / "sensors.csv").write_text("name,x,y\nW1,1,0.333\n#2,0.5,0.333\n")
    assert same(read(text, sensors=sensors), [NAN, -1.5, 3])
    with pytest.raises(InputError, match="line 3: there is no sensor 'W2'"):
        read("well,level\nW1,3\nW2,1\n", NAMED)


@pytest.mark.parametrize(
    "text",
    [
        "time,s3,s1,s2\n120,6,4,5\n60,3,1,2\n",
        "time (min),1,2,3\n2,4,5,6\n1,1,2,3\n",
        "t,north,middle,south\n120,4,5,6\n60,1,2,3\n",
        "x,y,t=120,t=60\n1,0.333,6,3\n0,0.333,4,1\n0.5,0.333,5,2\n",
        "sensor,120,60\nW3,6,3\nW1,4,1\nW2,5,2\n",
        "sensor,2 min,60 s\n3,6,3\n1,4,1\n2,5,2\n",
        "sensor,head_t2,head_t1\n3,6,3\n1,4,1\n2,5,2\n",
        "step,sensor,T\n2,1,4\n2,2,5\n2,3,6\n1,1,1\n1,2,2\n1,3,3\n",
        "1,2,3\n4,5,6\n",
    ],
)
def test_times(read, text):
    assert read(text, TIMED).values.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_time_that_the_model_lacks(read):
    with pytest.raises(InputError, match=r"line 3: .* time 100. The nearest is 120"):
        read("t,s1,s2,s3\n60,1,2,3\n100,4,5,6\n", TIMED)


@pytest.mark.parametrize(
    "text",
    [
        "x,y,p,uy,ux\n1,0.333,6,,\n0.5,0.333,5,4,3\n0,0.333,,2,1\n",
        "x,y,Pressure (Pa),velocity_x,velocity_y\n0,0.333,,1,2\n0.5,0.333,5,3,4\n1,0.333,6\n",
        "sensor,velocity:1,velocity:0,pressure\n2,4,3,6\n1,2,1,5\n",
        "part,sensor,value\npressure,2,6\npressure,1,5\n"
        "velocity,2,3\nvelocity,2,4\nvelocity,1,1\nvelocity,1,2\n",
        "sensor,velocity imag,velocity_re,pressure\n2,4,3,6\n1,2,1,5\n",
        "1\n2\n3\n4\n5\n6\n",
    ],
)
def test_parts_and_components(read, text):
    assert read(text, MIXED).values.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_misspelt_part_is_not_taken_for_missing(read):
    with pytest.raises(InputError, match=r"'presure' .* none of the model's outputs"):
        read("sensor,velocity_x,velocity_y,presure\n1,1,2,5\n2,3,4,6\n", MIXED)


@pytest.mark.parametrize(
    ("header", "sigma"),
    [
        ("value (m),sigma (mm)", [0.002] * 3),
        ("VALUE (M),SIGMA (MM)", [0.002] * 3),
        ("c (M),sigma \uff08mM\uff09", [0.002] * 3),
        ("c_ppm,measurement error", [2] * 3),
        ("head_m,sigma_cm", [0.02] * 3),
        ("T [°C],std [K]", [2] * 3),
        ("value,uncertainty (%)", [0.005, 0.03, 0.06]),
        ("humidity (%),error (%)", [2] * 3),
        ("value,relative error", [0.5, 3, 6]),
    ],
)
def test_noise_takes_the_unit_of_its_values(read, header, sigma):
    assert same(read(header + "\n0.25,2\n-1.5,2\n3,2\n").noise.deviations, sigma)


def test_each_column_has_its_own_noise(read):
    text = "sensor,ux,sigma,uy,sigma,pressure (kPa),pressure_std (Pa)\n2,3,3,4,4,6,6\n1,1,1,2,2,5,5"
    assert same(read(text, MIXED).noise.deviations, [1, 2, 3, 4, 0.005, 0.006])
    found = read(text, MIXED, noise="velocity=0.5, pressure=10%")
    assert same(found.noise.deviations, [0.5] * 5 + [0.6])
    text = "sensor,60,120,sigma\n3,1,1,3\n1,1,1,1\n2,1,1,2%\n"
    assert same(read(text, TIMED).noise.deviations, [1, 0.02, 3] * 2)


def test_a_file_of_noise(read, tmp_path):
    (noise := tmp_path / "noise.csv").write_text("sensor,sigma (cm)\n3,30\n1,10\n2,20\n")
    assert same(read("head (m)\n1\n2\n4\n", noise=noise).noise.deviations, [0.1, 0.2, 0.3])
    np.savetxt(noise, covariance := np.eye(3) + 1)
    white = read("1\n2\n4\n", noise=noise).noise.whiten(np.linalg.cholesky(covariance))
    assert white @ white.T == pytest.approx(np.eye(3))
    noise.write_text("sensor,variance\n1,1\n2,2\n3,5\n")
    with pytest.raises(InputError, match="square roots"):
        read("1\n2\n4\n", noise=noise)
    for text in ("1\n2\n5\n", "sensor,value\n1,1\n2,2\n3,5\n"):
        with pytest.raises(InputError, match="Call one noise"):
            read(text, noise=tmp_path / "table.csv")


def test_a_chosen_column(read):
    text = "Before,After,sigma before,sigma after\n1,0.25,1,2\n2,-1.5,1,2\n5,3,1,2\n"
    found = read(text, column="After")
    assert (found.values.tolist(), found.noise.deviations.tolist()) == (VALUES, [2, 2, 2])
    with pytest.raises(InputError, match="no single column named 'later'"):
        read(text, column="later")


def test_points_anywhere_in_a_field(read):
    field = Part.grid("head", [[0, 500, 1000]] * 2, times=np.array([1.0, 2.0]))
    space = Space([Part("flux", 2), field])
    state = space.join({"flux": 0, "head": np.outer([1, 10], field.points @ [1, 2]).ravel()})
    found = read("t,x,y,head,sigma\n2,100,300,7000,3\n1,100,300,700,1\n2,910,0,9100,2\n", space)
    assert same(found.noise.deviations, [1, NAN, 3, 2])
    assert found.matrix @ state == pytest.approx([700, 910, 7000, 9100])
    assert same(found, [700, NAN, 7000, 9100])
    with pytest.raises(InputError, match="outside the mesh"):
        read("t,x,y,head\n1,2000,0,1\n", space)
    with pytest.raises(InputError, match="in km, and the mesh seems to be in metres"):
        read("t,x (km),y (km),head\n1,0.1,0.3,1\n", space)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(24)), st.permutations(range(7)), st.sampled_from(",;\t "), st.data())
def test_rows_and_columns_may_come_in_any_order(tmp_path_factory, rows, columns, separator, data):
    unit, rows = 10.0 ** data.draw(st.integers(-12, 12)), rows[: data.draw(st.integers(13, 24))]
    part = Part("u", 24, unit * SENSORS, 2, times=unit * np.array([1.0, 3.0]), experiments=2)
    keys = itertools.product((1, 2), part.times, part.points, (0, 1))
    table = np.array([(e, t, *x, c, n, n + 1) for n, (e, t, x, c) in enumerate(keys)])
    header = np.array(["experiment", "time", "x", "y", "component", "value", "sigma"])[columns]
    path = tmp_path_factory.getbasetemp() / "shuffled.csv"
    np.savetxt(path, table[rows][:, columns], "%.4g", separator, header=separator.join(header))
    found = read_observations(path, Space([part]))
    assert same(found, expected := np.where(np.isin(range(24), rows), range(24), NAN))
    assert same(found.noise.deviations, expected + 1)


def test_a_spreadsheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["Survey"], [], [None, "well", "head", "sigma"], [None, 3, 3.125, 0.02]):
        book.active.append(row)
    book.active.append([None, 1, "0,25", 0.5])
    book.active["D4"].number_format = "0%"
    book.save(path)
    found = read_observations(path, HEADS)
    assert same([found.values, found.noise.deviations], [[0.25, NAN, 3.125], [0.5, NAN, 0.0625]])
    book.create_sheet("Last year").append([1, 2, 3])
    book.save(path)
    with pytest.raises(InputError, match="Call the one to read 'observations'"):
        read_observations(path, HEADS)
    book.active.title, book.active["C4"] = "Observations", "=1+2"
    book.save(path)
    with pytest.raises(InputError, match="formula in C4"):
        read_observations(path, HEADS)


def test_array_files(tmp_path):
    order, backwards = [2, 0, 1], np.array(VALUES)[[2, 0, 1]]
    np.save(tmp_path / "a.npy", VALUES)
    np.savez(tmp_path / "a.npz", observations=backwards, output_coordinates=SENSORS[order], m=[1])
    np.savez(tmp_path / "b.npz", level=backwards, sensor=order, noise=0.5)
    scipy.io.savemat(tmp_path / "a.mat", {"head": backwards, "x": [1, 0, 0.5], "y": [0.333] * 3})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/anything"] = np.array(VALUES)[:, None]
    for name in ("a.npy", "a.npz", "a.mat", "a.h5", "b.npz"):
        assert (found := read_observations(tmp_path / name, HEADS)).values.tolist() == VALUES
    assert found.noise.deviations.tolist() == [0.5] * 3
    assert read_observations(tmp_path / "a.npz", 3, sensors=SENSORS).values.tolist() == VALUES
    np.savez(tmp_path / "a.npz", data=[[6, 3], [4, 1], [5, 2]], points=SENSORS[order], t=[120, 60])
    assert read_observations(tmp_path / "a.npz", TIMED).values.tolist() == [1, 2, 3, 4, 5, 6]
    np.save(tmp_path / "a.npy", np.ones((3, 2)))
    with pytest.raises(InputError, match=r"or the shape \(2, 3\)"):
        read_observations(tmp_path / "a.npy", TIMED)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}, {}]), allow_pickle=True)
    with pytest.raises(InputError, match="Cannot read"):
        read_observations(tmp_path / "a.npy", 3)
