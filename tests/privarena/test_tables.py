"""The one reader of tables, and how cells are read."""

import csv
import gzip
import io
import tracemalloc
import uuid
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from generative.columns import Number
from privacy import PrivacyError
from privarena.data import documents, encoding, molecules, networks, tables
from privarena.errors import UsageError
from privarena.runner import overrides

CLEAN = "age,pay,city,churn\n72,35225.36,Zürich,No\n43,827.5,Oslo,Yes\n50,,Genève,Yes\n61,12.25,Oslo,No\n"
ROWS = [line.split(",") for line in CLEAN.splitlines()[1:]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(contents, name="t.csv"):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN.encode("cp1252"),
        CLEAN.encode().replace("è".encode(), "è".encode("cp1252")),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "Churn,,,\n" + CLEAN,
        CLEAN.replace("pay", '"pay\n(EUR)"'),
        CLEAN.replace("43,", "\n,,,\nAGE,Pay,city,churn\n43,").rstrip(),
        CLEAN.replace("No\n", "No,,\n").replace(",", ", "),
        CLEAN.replace("\n", "\r"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(contents):
    assert tables.read_table(Path(written(contents)), ["churn"]).rows == ROWS


def test_every_format_gives_the_same_records_and_texts():
    frame = pd.read_csv(written(CLEAN))
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", index=False, startrow=2)
    clean = encoding.table("t.csv", "churn")
    for name in ("t.parquet", "t.xlsx", written(gzip.compress(CLEAN.encode()), "t.csv.gz")):
        assert encoding.table(name, "churn").fingerprint == clean.fingerprint
        assert documents.read(Path(name), "city").texts == list(frame.city)


def test_an_encoding_can_be_stated():
    name = written("city,y\nЩёлчь,0\n".encode("cp1251"))
    assert tables.read_table(Path(name), ["y"], encoding="cp1251").rows == [["Щёлчь", "0"]]
    with pytest.raises(UsageError, match="file_encoding"):
        tables.read_table(Path(name), ["y"], encoding="utf-8")


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.text('ab,;"\n é', max_size=5).map(lambda one: f"x{one}x")] * 2), min_size=1, max_size=6))
def test_whatever_pandas_writes_is_read_back_with_its_lines(rows):
    pd.DataFrame(rows, columns=["one", "two"]).to_csv("t.csv", index=False, lineterminator="\n")
    table = tables.read_table(Path("t.csv"), ["one"])
    assert table.rows == [*map(list, rows)]
    assert table.lines.tolist() == np.cumsum([2] + [1 + "".join(row).count("\n") for row in rows])[:-1].tolist()


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.lists(st.sampled_from(["x", '5"', '"p,q"', '"m\nn"', '"a""b"']), min_size=1, max_size=4), max_size=4),
    st.sampled_from([",", ", "]),
)
def test_a_row_with_too_many_cells_is_left_out_whole(rows, separator):
    body = "\n".join(map(separator.join, rows))
    fitting = [[*row, ""][:2] for row in csv.reader(io.StringIO(body), skipinitialspace=True) if len(row) <= 2]
    table = tables.read_table(Path(written(f"one,two\n{body}")), ["one"])
    assert (table.rows, len(table.ragged)) == (fitting, len(rows) - len(fitting))


def test_a_parquet_column_of_an_extension_type_is_read_as_text():
    ids = pa.array([(one := uuid.UUID(int=7)).bytes, None], pa.uuid())
    parquet.write_table(pa.table({"id": ids, "month": pd.period_range("2020-01", periods=2, freq="M")}), "t.parquet")
    assert tables.read_table(Path("t.parquet"), ["id"]).rows == [[str(one), "2020-01"], ["", "2020-02"]]


def test_a_parquet_file_that_is_damaged_or_absent_is_named():
    parquet.write_table(pa.table({"a": pa.array([3_000_000], pa.date32())}), "late.parquet")
    contents = Path("late.parquet").read_bytes()
    for name in ("late.parquet", written(contents[:4] + b"\xff" * 20 + contents[24:], "torn.parquet"), "no.xlsx"):
        with pytest.raises(UsageError, match=name):
            tables.read_table(Path(name), ["a"])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (CLEAN.replace("pay", "Age"), "header repeats that name, in columns 1 and 2"),
        (CLEAN.replace("Zürich", "Zürich,CH"), "Line 2 of t.csv has more cells"),
        (CLEAN.replace("Zürich", '"Zürich').replace("Genève", '"Genève"'), "Check its quotes"),
        ("a,churn\n" + "".join(f"{n},{n % 300}\n" for n in range(900)), "the limit is 200.*data.task=regression"),
        (CLEAN.encode("utf-16-le"), "file_encoding"),
    ],
)
def test_a_bad_table_names_its_cause(contents, cause):
    with pytest.raises(UsageError, match=cause):
        encoding.table(written(contents), "churn")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("columns:\n  age: {min: 1, max: 9}\n  age: {min: 0, max: 5}", "key age twice"),
        ("columns: {age: {min: [17], max: 90}, churn: {}}", "min of age must be one value"),
        ("columns: {age: {kind: number}, churn: {}}", "key kind"),
    ],
)
def test_a_bad_schema_names_its_key(schema, cause):
    with pytest.raises((UsageError, PrivacyError), match=cause):
        encoding.table(written(CLEAN), "churn", schema=written(schema, "s.yaml"))


@pytest.mark.parametrize(
    ("spec", "cell", "value"),
    [
        ({"min": "1930-01-01", "max": "2010-12-31"}, "15-Mar-55", date(1955, 3, 15).toordinal()),
        ({"min": "1930-01-01", "max": "2010-12-31"}, "15-Mar-05", date(2005, 3, 15).toordinal()),
        ({"min": 0, "max": 1}, "12%", 0.12),
        ({"min": 0, "max": 1}, "1%", 0.01),
        ({"min": 0, "max": 100}, "12%", 12),
        ({"min": 0, "max": 9000}, "¥1200", 1200),
        ({"min": 0, "max": 200000, "decimal": ","}, "45.000 €", 45000),
    ],
)
def test_a_cell_is_read_as_its_bounds_say(spec, cell, value):
    assert Number("x", spec).values(pd.Series([cell])) == pytest.approx([value], abs=1e-9)


def test_a_cell_with_two_readings_names_both():
    with pytest.raises(PrivacyError, match="45 or 45000"):
        Number("x", {"min": 0, "max": 200000}).values(pd.Series(["45.000 €"]))


@pytest.mark.parametrize(
    ("cells", "ends"),
    [
        (["31/01/2024", "01/02/2024", "25/12/2023"], ("2023-12-25", "2024-02-01")),
        (['"$45,000"', "$950", '"$1,250,000"'], ("950.0", "1250000.0")),
    ],
)
def test_other_cells_settle_a_spelling(cells, ends):
    name = written("x,y\n" + "".join(f"{cell},{n % 2}\n" for n, cell in enumerate(cells)))
    found = encoding.table(name, "y").encoding["columns"]["x"]
    assert (found["min"], found["max"]) == ends


def test_errors_are_missing_and_strays_are_counted():
    schema = "columns: {age: {min: 45, max: 65}, city: {values: [Oslo]}, churn: {}}"
    contents = CLEAN + "abc,1,Oslo,No\n55,1,Oslo,#VALUE!\n"
    source = encoding.table(written(contents), "churn", schema=written(schema, "s.yaml"))
    assert (source.names["class"], len(source.records)) == (["No", "Yes"], 5)
    missing, outside = (note.rpartition(": ")[2] for note in source.notes[:2])
    assert missing == "1 of age, 2 of city."
    assert outside == "2 of age. To keep them, state the column's min and max in data.schema."


def test_keys_take_names_as_typed():
    words = ["data=table", "data.file=März (1).csv", "data.label=Überlebt (J/N)", "data.drop=[Größe, e mail]"]
    data = overrides.plan(overrides.quote_paths(words), False).configs[0]["data"]
    assert (data["label"], data["drop"]) == ("Überlebt (J/N)", ["Größe", "e mail"])


def test_graphs_values_are_read_as_in_any_table():
    nodes = "node,label,floor\n1,1.0,1.0\n2,0,1\n3,1,2\n4,NA,2\n"
    paths = Path(written(nodes, "n.csv")), Path(written("source,target\n1.0,2.0\n", "e.csv"))
    network = networks.read(*paths, "label", None, {}, ["node", "source", "target"])
    assert (network.labels.tolist(), network.columns, len(network.graph.edges)) == ([1, 0, 1], [[0], [0], [1]], 1)
    assert molecules.parsed("CC[C@H](N)CO |&1:2|").GetNumAtoms() == 6


def test_wide_categories_stay_codes():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"c{n}": np.char.add("v", random.integers(200, size=20_000).astype(str)) for n in range(12)})
    frame.assign(y=random.integers(2, size=20_000)).to_csv("t.csv", index=False)
    encoding.table(written(CLEAN, "warm.csv"), "churn")
    tracemalloc.start()
    records = encoding.table("t.csv", "y").records
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * Path("t.csv").stat().st_size
    assert records.compact()[0].shape == (20_000, 12)
    assert records.take([7]).tensor.nonzero()[:, 1].tolist() == [
        200 * n + sorted(set(frame[f"c{n}"])).index(frame[f"c{n}"][7]) for n in range(12)
    ]
