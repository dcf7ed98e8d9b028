"""Reading and writing Parquet."""

import datetime
from decimal import Decimal

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sagegen.errors import TooLargeError, UnreadableBodyError
from sagegen_deploy.tables import parquet
from sagegen_deploy.tables.parquet.batches import BATCH_BYTES, open_batches

CHAT = [{"role": "user", "content": "Hi"}]
# Each column, and the text of its first cell.
COLUMNS = {
    "big": (pa.array([2**64 - 1, None], pa.uint64()), "18446744073709551615"),
    "small": (pa.array([-5, None], pa.int8()), "-5"),
    "single": (pa.array([0.1, float("inf")], pa.float32()), "0.1"),
    "money": (pa.array([Decimal("1.50"), None], pa.decimal128(9, 2)), "1.50"),
    "flag": (pa.array([True, None]), "true"),
    "day": (pa.array([datetime.date(2024, 2, 1), None]), "2024-02-01"),
    "far": (pa.array([3_000_000, 1], pa.date32()), "10183-09-21"),
    "nanos": (pa.array([1, 1000], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
    "zoned": (pa.array([0, None], pa.timestamp("ms", "Europe/Berlin")), "1970-01-01 01:00:00+01:00"),
    "wait": (pa.array([90, None], pa.duration("s")), "0:01:30"),
    "kind": (pa.array(["a", "b"]).dictionary_encode(), "a"),
    "long": (pa.array(["=é", None], pa.large_string()), "=é"),
    "unmarked": (pa.array([b"text", b"\xff"]), "text"),
    "nothing": (pa.nulls(2), ""),
    "chat": (pa.array([CHAT, []]), ""),
    "map": (pa.array([[("k", "v")], None], pa.map_(pa.string(), pa.string())), ""),
}
TABLE = pa.table({name: array for name, (array, _) in COLUMNS.items()})


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.parquet"


def copy_of(source, answers, **renamed):
    output = source.with_name("out.parquet")
    parquet.write_copy(source, output, names=["answer"], answers=answers.items, renamed=renamed)
    return output


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [text])


def test_each_type_has_its_text_or_a_reason(source):
    pq.write_table(TABLE, source)
    header, first, second = (dict(zip(COLUMNS, cells, strict=True)) for _, cells in parquet.read_rows(source))
    assert [cell.text for cell in header.values()] == list(COLUMNS)
    assert {name: cell.text for name, cell in first.items()} == {
        name: text for name, (_, text) in COLUMNS.items()
    }
    assert [name for name, cell in first.items() if cell.problem] == ["chat", "map"]
    assert first["chat"].value == CHAT
    assert second["nanos"].value == datetime.datetime(1970, 1, 1, microsecond=1)
    assert "bytes that are no text" in second["unmarked"].problem


def test_a_copy_keeps_types_and_values(source):
    pq.write_table(TABLE, source, row_group_size=1)
    copy = pq.read_table(copy_of(source, {2: ["yes"]}))
    assert copy.drop_columns("answer").equals(pq.read_table(source))
    assert copy["answer"].to_pylist() == [None, "yes"]


def test_pandas_finds_its_index_and_types_in_a_copy(source):
    frame = pandas.DataFrame(
        {"answer": pandas.array([1, None], "Int64")}, pandas.Index(["x", "y"], name="key")
    )
    frame.to_parquet(source)
    copy = pandas.read_parquet(copy_of(source, {1: ["a"], 2: ["b"]}, answer="input_answer"))
    assert copy["input_answer"].equals(frame["answer"])
    assert copy["answer"].to_dict() == {"x": "a", "y": "b"}


@pytest.mark.parametrize(("count", "unit"), [(253_402_214_400 * 10**6, "us"), (1, "ns")])
def test_sparks_timestamps_stay_and_its_list_of_columns_goes(source, count, unit):
    moments = pa.array([count], pa.timestamp(unit))  # 9999-12-31, or one nanosecond
    metadata = {"org.apache.spark.sql.parquet.row.metadata": "{}", "by": "me"}
    pq.write_table(pa.table({"at": moments}, metadata=metadata), source, use_deprecated_int96_timestamps=True)
    with pq.ParquetFile(copy_of(source, {1: ["a"]}), coerce_int96_timestamp_unit=unit) as copy:
        assert copy.read()["at"].combine_chunks() == moments
        assert copy.schema.column(0).physical_type == "INT96"
        assert copy.schema_arrow.metadata == {b"by": b"me"}


@pytest.mark.parametrize(
    ("values", "kind", "stored"),
    [
        ([2**64 - 1, None], "uint64", None),
        ([-(2**63), 5], "int64", None),
        ([2**64 - 1, -1], "string", ["18446744073709551615", "-1"]),
        ([1, 0.5], "double", None),
        ([2**53 + 1, 0.5], "string", ["9007199254740993", "0.5"]),
        ([True, 1, {"a": "é"}, "\ud800"], "string", ["true", "1", '{"a":"é"}', "\\ud800"]),
        ([datetime.date(2024, 2, 1)], "date32[day]", None),
        (
            [datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9)],
            "timestamp[us]",
            [datetime.datetime(2024, 2, 1), datetime.datetime(2024, 2, 1, 9)],
        ),
        ([None], "string", None),
    ],
)
def test_every_value_fits_a_new_file(source, values, kind, stored):
    parquet.write_new(source, ["a"], lambda: ([value] for value in values))
    column = pq.read_table(source)["a"]
    assert (str(column.type), column.to_pylist()) == (kind, stored or values)


BOMBS = {
    "one text many times": lambda: repeated("a" * 800_000, 1024),
    "the same in one list": lambda: pa.ListArray.from_arrays([0, 1024], repeated("a" * 800_000, 1024)),
    "the same in objects": lambda: pa.StructArray.from_arrays([repeated("a" * 800_000, 1024)], ["text"]),
    "a run of empty rows": lambda: pa.nulls(12_000_000),
    "a run in one list": lambda: pa.ListArray.from_arrays([0, 12_000_000], pa.nulls(12_000_000)),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_file_that_unpacks_to_a_huge_table_is_refused_before_its_first_row(source, bomb):
    pq.write_table(pa.table({"a": BOMBS[bomb]()}), source, compression="zstd", store_schema=False)
    with pytest.raises(TooLargeError, match=r"in\.parquet has [0-9,]+ bytes and unpacks to over"):
        next(parquet.read_rows(source))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_long_cells_are_read_a_few_at_a_time(source, options):
    pq.write_table(pa.table({"a": repeated("a" * 800_000, 100).cast(pa.string())}), source, **options)
    with open_batches(source) as (_, batches):
        sizes = [(batch.num_rows, batch.nbytes) for batch in batches]
    assert sum(rows for rows, _ in sizes) == 100
    assert max(size for _, size in sizes) <= BATCH_BYTES


def test_damage_to_any_byte_of_the_footer_is_named_and_loses_no_row(source):
    pq.write_table(pa.table({"a": ["x", "y"]}), source, store_schema=False)
    whole = source.read_bytes()
    footer_bytes = pq.read_metadata(source).serialized_size + 8
    refusals = 0
    for place in range(len(whole) - footer_bytes, len(whole)):
        source.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        try:
            assert len(list(parquet.read_rows(source))) == 3
        except UnreadableBodyError as error:
            assert "in.parquet cannot be read as parquet" in str(error)
            refusals += 1
    assert refusals > 20
