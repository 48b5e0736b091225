import bz2
import gzip
import json
import lzma
import zipfile

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from helpers import us

from hf_timestamp import load_corpus
from hf_timestamp.data import tables
from hf_timestamp.data.store import corpus_times

RECORDS = [
    {"body": 'She said "no", twice', "created_at": "2020-01-31 10:15:00", "author": "NA"},
    {"body": "Café; two\nlines", "created_at": "2020-02-13 18:00:30", "author": "007"},
    {"body": "null", "created_at": "2021-03-04 09:05:00", "author": "null"},
]
FRAME = pd.DataFrame(RECORDS)
CSV, JSONL = FRAME.to_csv(index=False), "".join(json.dumps(record) + "\n" for record in RECORDS)


def check(corpus, copies=1):
    assert corpus.column_names == ["text", "timestamp", "source"]
    assert corpus.data.schema.field("timestamp").type == pa.timestamp("us", "UTC")
    assert list(corpus["text"]) == FRAME.body.tolist() * copies
    assert list(corpus["source"]) == FRAME.author.tolist() * copies
    assert corpus_times(corpus).tolist() == [us(time) for time in FRAME.created_at] * copies


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


FILES = {
    "plain.csv": CSV,
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "index.csv": FRAME.to_csv(),
    "bom.CSV": "\ufeff" + FRAME.to_csv(index=False, lineterminator="\r\n"),
    "header.csv": CSV.replace("body,created_at,author", " BODY , Created At,Author "),
    "title.csv": "Posts by author\n\n" + CSV,
    "padded-title.csv": "Posts,,\nExported,2024-05-06,\n,,\n" + CSV,
    "groups.csv": "Post,,Who\n" + CSV,
    "sep.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "empty-rows.csv": CSV.replace(",NA\n", ",NA\n\n  \n,,\n") + ",,\n",
    "totals.csv": CSV + "Total,,3\n",
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    "lines.jsonl": "\ufeff" + JSONL + "\n",
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=1),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"count": 3, "data": RECORDS}),
    "pandas.json": FRAME.to_json(),
    "table.parquet": FRAME.to_parquet(),
    "table.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "a [copy].csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl.bz2": bz2.compress(JSONL.encode()),
    "plain.csv.xz": lzma.compress(CSV.encode()),
    "lines.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    path = written(tmp_path, name, FILES[name])
    check(load_corpus(path, text="body", time="created_at", source="author"))
    check(load_corpus(str(path), source="author"))


def test_folders_globs_lists_and_archives(tmp_path):
    paths = [written(tmp_path, name, FILES[name]) for name in ("plain.csv", "lines.jsonl", "header.csv")]
    written(tmp_path, "README.md", "notes")
    check(load_corpus(tmp_path, source="author"), copies=3)
    check(load_corpus(f"{tmp_path}/*.csv", source="author"), copies=2)
    check(load_corpus(paths[:2], source="author"), copies=2)
    with zipfile.ZipFile(tmp_path / "one.csv.zip", "w") as archive:
        archive.writestr("one.csv", CSV)
    check(load_corpus(tmp_path / "one.csv.zip", source="author"))


def test_frames_and_data_sets(tmp_path):
    typed = FRAME.assign(created_at=pd.to_datetime(FRAME.created_at, utc=True).dt.tz_convert("Asia/Tokyo"))
    dataset = datasets.Dataset.from_pandas(typed)
    dataset.save_to_disk(tmp_path / "saved")
    shuffled_back = datasets.Dataset.from_list(RECORDS[::-1]).select([2, 1, 0])
    sources = [FRAME, typed, typed.set_index("created_at"), dataset, dataset.to_iterable_dataset(), shuffled_back]
    for data in [*sources, datasets.DatasetDict(train=dataset), tmp_path / "saved"]:
        check(load_corpus(data, source="author"))
    check(load_corpus(typed, source="author", timezone="Europe/Paris"))


def test_a_hub_name_goes_to_datasets(monkeypatch):
    calls, found = [], datasets.DatasetDict(a=datasets.Dataset.from_list(RECORDS), b=datasets.Dataset.from_list([]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: calls.append(args) or found)
    check(load_corpus("someone/posts", source="author", split="a", config="en"))
    assert calls == [("someone/posts", "en")]
    with pytest.raises(ValueError, match="splits a, b.*--data-split"):
        load_corpus("someone/posts")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        load_corpus("someone/posts.csv")


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "frame"])
def test_dotted_names_reach_nested_fields(tmp_path, kind):
    nested = pd.DataFrame(
        [{"post": {"body": r["body"], "at": r["created_at"]}, "a.b": {"name": r["author"]}} for r in RECORDS]
    )
    content = nested.to_parquet() if kind == "parquet" else nested.to_json(orient="records", lines=True)
    data = nested if kind == "frame" else written(tmp_path, f"nested.{kind}", content)
    check(load_corpus(data, text="post.body", time="post.at", source="a.b.name"))


def test_a_field_that_only_late_rows_have_is_found(tmp_path):
    lines = [json.dumps({"text": "a", "time": 1900 + n // 9} | ({"by": 7} if n == 999 else {})) for n in range(1000)]
    assert load_corpus(written(tmp_path, "a.jsonl", "\n".join(lines)), source="by")["source"][-2:] == [None, "7"]


def test_a_tsv_that_never_quotes(tmp_path):
    path = written(tmp_path, "raw.tsv", 'text\ttime\n"Quoted" start\t2020\n"never closed\t2021\nlast\t2022\n')
    assert list(load_corpus(path)["text"]) == ['"Quoted" start', '"never closed', "last"]


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.json", '[{"text": "a", "date": "2000-01-01T08:00:00.000Z"}]', "2000-01-01T08"),
        ("a.json", '[{"text": "a", "date": 1565}, {"text": "b", "date": 1603}]', "1565"),
        ("a.csv", "text,date\na,08:15:52 12 Feb 2020\n", "2020-02-12T08:15:52"),
        ("a.csv", "text,date\na,11/09/10\nb,14/08/10\nc,22/05/11\n", "2010-09-11"),
        ("a.csv", "text,date\na,6/17/47\nb,6/9/50\n", "1947-06-17"),
        ("a.csv", "text,date\na,10/2/17 12:41\nb,10/16/17 22:59\n", "2017-10-02T12:41"),
    ],
)
def test_spellings_of_published_files(tmp_path, name, content, first):
    assert corpus_times(load_corpus(written(tmp_path, name, content)))[0] == us(first)


def test_guesses_and_gaps_are_reported_and_no_row_is_dropped(tmp_path, caplog):
    corpus = load_corpus(
        written(tmp_path, "a.csv", "note,when,by\nfirst,2020-01-01,\nsecond,,bo\n,2020-01-03,bo\n"), source="by"
    )
    assert list(corpus["text"]) == ["first", "second", ""] and list(corpus["source"]) == [None, "bo", "bo"]
    assert corpus["timestamp"][1] is None
    for note in ("'when' as the time", "'note' as the text", "1 of 3 rows have no time", "1 of 3 rows have no text"):
        assert note in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,time\n"a\nb",2020-01-01\n\nc,soon\n', r"a\.csv, row 2 \(line 5\): cannot read 'soon'"),
        ("a.jsonl", '{"text": "a", "time": 2020}\n{"text": "b", "time": "x"}', r"a\.jsonl, row 2 .*'x'"),
        ("a.csv", "text,time\na,01/02/2020\n", "row 1.*--date-order"),
        ("a.csv", "text,opened,closed\na,2020-01-01,2020-01-02\n", "--time-column.*'opened', 'closed'"),
        ("a.csv", "title,city,date\na b,c d,2020-01-02\n", "--text-column.*'title', 'city'"),
        ("a.csv", "text,time\na,2020\nb, c,2021\nd,2022\n", "line 3 has 3 cells"),
        ("a.csv", 'text,time\na,2020\n"b,2021\nc,2022\n', "line 3: a quote"),
        ("a.csv", "text,text,time\na,b,2020\n", "more than one column"),
        ("a.csv", "a,2020-01-01\nb,2020-01-02\n", "no header"),
        ("a.csv", "text,time\ncafé,2020\n".encode("cp1252"), "--encoding"),
        ("a.csv", "text,time\n", "no rows"),
        ("a.csv", "", "empty"),
        ("a.csv", "text,time\n,2020\n", "no text"),
        ("a.csv", "text,time\n" + "a" * 10_000_001 + ",2020\n", "row 1.*limit is 10,000,000"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-20], "cannot be read"),
        ("a.jsonl", '{"text": "a", "time": 2020}\n{"text": \n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": ["a"], "time": 2020}\n', "row 1.*is a list"),
        ("a.docx", "", "extensions"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.xlsx", "", "as a workbook"),
    ],
    ids=range(20),
)
def test_bad_input_names_the_cause_and_the_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load_corpus(written(tmp_path, name, content))


def test_an_encoding_can_be_named(tmp_path):
    check(load_corpus(written(tmp_path, "a.csv", CSV.encode("cp1252")), source="author", encoding="cp1252"))


def test_the_format_is_decided_across_batches_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 7)
    written(tmp_path, "1.csv", "text,time\n" + "a,01/02/2020\n" * 300)
    written(tmp_path, "2.csv", "text,time\nb,13/02/2020\n")
    assert set(corpus_times(load_corpus(tmp_path))[:300]) == {us("2020-02-01")}
    written(tmp_path, "3.csv", "text,time\nb,2020-01-01\nc,never\n")
    with pytest.raises(ValueError, match=r"3\.csv, row 2"):
        load_corpus(tmp_path)


def test_a_corpus_is_memory_mapped_and_never_stale(tmp_path):
    path = written(tmp_path, "a.csv", CSV)
    first = load_corpus(path)
    assert first.cache_files and load_corpus(path).cache_files == first.cache_files
    written(tmp_path, "a.csv", CSV.replace("2021", "2022"))
    assert load_corpus(path)["timestamp"][2].year == 2022 and first["timestamp"][2].year == 2021


def test_rows_that_are_not_events_are_left_out_and_counted(tmp_path, caplog):
    corpus = load_corpus(written(tmp_path, "a.csv", "text,time,size\n,,kB\nTotal,,1\na,2020,2\nTotal,,3\n"))
    assert list(corpus["text"]) == ["Total", "a"]
    assert "1 of 4 rows have neither" in caplog.text and "1 of 4 rows are a table's line of totals" in caplog.text
