"""Files as other programs export them."""

import csv
import gzip
import json
import subprocess
import sys
from datetime import date, datetime, time

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import byte_tokenizer, us

from hf_timestamp import UNKNOWN_TIME, TimestampProcessor, load_corpus
from hf_timestamp.cli.common import read_corpus
from hf_timestamp.cli.main import build_parser
from hf_timestamp.data.compression import zstd
from hf_timestamp.data.store import corpus_times, reading_options


def times_of(*values, **options):
    return corpus_times(load_corpus(pd.DataFrame({"text": "a", "time": values}), **options)).tolist()


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("seed", range(30))
def test_a_tsv_keeps_its_rows_whether_it_is_quoted_or_not(tmp_path, seed):
    rng, is_quoted = np.random.default_rng(seed), seed % 2
    texts = ['"Opens', 'closes 12"', "plain", 'a "b" c', *(["two\nlines", 'tab\tand\n"more"'] if is_quoted else [])]
    table = pd.DataFrame({"text": rng.choice(texts, 6), "by": list("uvwxyz"), "time": range(2001, 2007)})
    table = table[rng.permutation(table.columns)]
    lines = ["\t".join(map(str, row)) + "\n" for row in [table.columns, *table.to_numpy()]]
    content = table.to_csv(sep="\t", index=False, quoting=csv.QUOTE_MINIMAL) if is_quoted else "".join(lines)
    corpus = load_corpus(written(tmp_path, "a.tsv", content), source="by")
    assert list(corpus["text"]) == list(table.text) and list(corpus["source"]) == list(table.by)


@pytest.mark.parametrize(
    ("spelled", "zone", "expected"),
    [
        ("2016-05-06 08:00 CST", "Asia/Shanghai", "2016-05-06T00:00"),
        ("2016-05-06 08:00 CST", None, "2016-05-06T14:00"),
        ("2016-05-06 08:00 PDT", "Asia/Shanghai", "2016-05-06T15:00"),
        ("2016-05-06 08:00 IST", "Asia/Kolkata", "2016-05-06T02:30"),
        ("2016-07-06 08:00 CET", "Europe/Paris", "2016-07-06T07:00"),
        ("2021-10-31 02:30 CEST", "Europe/Paris", "2021-10-31T00:30"),
        ("2021-10-31 02:30 CET", "Europe/Paris", "2021-10-31T01:30"),
        ("2016-07-06 08:00 GMT", "Europe/London", "2016-07-06T08:00"),
        ("Fri May 6 08:00:00 2016 +0530", "Europe/Paris", "2016-05-06T02:30"),
        ("Fri May 6 08:00:00 2016 CEST", "Europe/Paris", "2016-05-06T06:00"),
        ("Fri, 6 May 2016 08:00:00 -0300 (GMT-03:00)", None, "2016-05-06T11:00"),
        ("Fri May 06 2016 08:00:00 GMT+0200 (Mitteleuropäische Sommerzeit)", None, "2016-05-06T06:00"),
        ("16/5/2016 12:05\u202fa.\xa0m.", None, "2016-05-16T00:05"),
        ("05 16, 2016", None, "2016-05-16"),
    ],
)
def test_times_as_programs_print_them(spelled, zone, expected):
    assert times_of(spelled, timezone=zone) == [us(expected)]


def test_a_pattern_reads_the_rest_and_a_model_keeps_it():
    with pytest.raises(ValueError, match="row 1.*--time-format"):
        times_of("2016年05月06日 8時")
    with pytest.raises(ValueError, match="--timezone"):
        times_of("2016-05-06 08:00 AEST")
    options = {"time_format": "%y年%m月%d日 %H時 %Z", "timezone": "Asia/Shanghai"}
    assert times_of("47年05月06日 8時 UTC", "16年05月06日 8時 CST", None, **options) == [
        us("1947-05-06T08"),
        us("2016-05-06"),
        UNKNOWN_TIME,
    ]
    assert times_of("2016|06|05 -0130", time_format="%Y|%d|%m %z") == [us("2016-05-06T01:30")]
    with pytest.raises(ValueError, match="row 1.*'2016' by the --time-format"):
        times_of("2016", **options)
    with pytest.raises(ValueError, match="no year"):
        times_of("08", time_format="%H")
    corpus = load_corpus(pd.DataFrame({"text": ["a"], "time": ["16年05月06日 8時 CST"]}), **options)
    processor = TimestampProcessor(byte_tokenizer(bos=False), **reading_options(corpus))
    found = processor(["a", "b"], ["17年01月01日 8時 CST", "2018-01-01 08:00"])["timestamps"]
    assert found == [[us("2017")], [us("2018")]]


def test_spellings_of_no_time_are_counted(caplog):
    missing = ["0000-00-00", "0000-00-00 00:00:00", "NULL", "NaT", "nan", "\\N", "#N/A"]
    assert times_of("2016", *missing) == [us("2016")] + [UNKNOWN_TIME] * 7
    assert "7 of 8 rows have no time" in caplog.text


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet"])
def test_a_date_and_a_clock_in_two_columns(tmp_path, kind):
    days = [date(2016, 5, 6), date(2016, 5, 7), None]
    table = pd.DataFrame({"day": days, "clock": [time(8, 30), None, time(9)], "text": ["007", "=é", "c"]})
    path = tmp_path / f"a.{kind}"
    getattr(table.replace("=é", "é"), "to_excel" if kind == "xlsx" else f"to_{kind}")(path)
    options = build_parser().parse_args(["evaluate", "m", "--data", str(path), "--time-column", "day", "clock"])
    corpus = read_corpus(options)
    assert corpus_times(corpus).tolist() == [us("2016-05-06T08:30"), us("2016-05-07"), UNKNOWN_TIME]
    assert list(corpus["text"]) == ["007", "é", "c"]


def test_a_workbook_names_its_sheets(tmp_path, caplog):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        for sheet in ("one", "two"):
            pd.DataFrame({"text": [sheet], "time": [datetime(2016, 5, 6, 8)]}).to_excel(book, sheet_name=sheet)
    assert load_corpus(tmp_path / "a.xlsx")["text"][0] == "one" and "'two'" in caplog.text
    assert load_corpus(tmp_path / "a.xlsx", split="two")["text"][0] == "two"


def test_columns_by_number(tmp_path):
    path = written(tmp_path, "a.csv", "7,2016-05-06,first\n8,2016-05-07,second\n")
    assert list(load_corpus(path, text=2, time=1, source="0", header=False)["text"]) == ["first", "second"]
    with pytest.raises(ValueError, match="--no-header"):
        load_corpus(path)
    path = written(tmp_path, "a.csv", ",when,what\n7,2016-05-06,first\n")
    assert load_corpus(path, text=2, time=1)["text"][0] == "first"


RECORDS = [
    {"text": "a", "edits": [{"at": "2001-01-02"}, {"at": "2002-01-02"}]},
    {"text": "b", "edits": [{"at": "2003-01-02"}]},
]


@pytest.mark.parametrize("kind", ["jsonl", "frame", "parquet", "Json", "stream"])
def test_a_dotted_name_reaches_into_a_list(tmp_path, kind):
    data, prefix = pd.DataFrame(RECORDS), ""
    if kind == "jsonl":
        data = written(tmp_path, "a.jsonl", "\n".join(map(json.dumps, RECORDS)))
    elif kind == "parquet":
        data = written(tmp_path, "a.parquet", data.to_parquet())
    elif kind == "Json":
        data, prefix = datasets.Dataset.from_dict({"row": RECORDS}, datasets.Features(row=datasets.Json())), "row."
    elif kind == "stream":
        data = datasets.IterableDatasetDict(train=datasets.Dataset.from_list(RECORDS).to_iterable_dataset())
    for index, expected in (("1", [us("2002-01-02"), UNKNOWN_TIME]), ("-1", [us("2002-01-02"), us("2003-01-02")])):
        corpus = load_corpus(data, text=f"{prefix}text", time=f"{prefix}edits.{index}.at")
        assert corpus_times(corpus).tolist() == expected and list(corpus["text"]) == ["a", "b"]
    with pytest.raises(ValueError, match="no column"):
        load_corpus(data, text=f"{prefix}text", time=f"{prefix}edits.2.at")


def test_the_named_columns_choose_an_array(tmp_path):
    arrays = {"people": [{"name": "ann", "joined": 2001}], "posts": [{"body": "a", "at": 2002}]}
    path = written(tmp_path, "a.json", json.dumps(arrays, indent=1))
    assert load_corpus(path, text="name", time="joined")["text"][0] == "ann"
    assert load_corpus(path, time="at")["text"][0] == "a"
    with pytest.raises(ValueError, match="'people', 'posts'"):
        load_corpus(path, text="name", time="at")


def test_class_labels_keep_their_names_and_spark_its_years(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), by=datasets.ClassLabel(names=["ann", "bo"]))
    dataset = datasets.Dataset.from_dict({"text": list("abc"), "by": [1, 0, -1]}, features)
    dataset = dataset.add_column("time", ["2001"] * 3)
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (dataset, tmp_path / "a.parquet"):
        assert list(load_corpus(data, source="by")["source"]) == ["bo", "ann", None]
    table = pa.table({"text": ["a"], "time": [datetime(1600, 1, 2)]})
    pq.write_table(table, tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    assert corpus_times(load_corpus(tmp_path / "b.parquet")).tolist() == [us("1600-01-02")]


def test_a_zone_that_datasets_drops_is_read_again_or_refused(tmp_path, monkeypatch):
    rows = [{"text": "a", "time": "2016-05-06T08:00:00Z"}, {"text": "b", "time": "2016-05-06T08:00:00"}]
    written(tmp_path, "train.jsonl", "\n".join(map(json.dumps, rows)))
    dataset = datasets.load_dataset("json", data_dir=str(tmp_path))
    with pytest.raises(ValueError, match="dropped any zone"):
        load_corpus(dataset, timezone="Asia/Shanghai")
    builder = datasets.load_dataset_builder("json", data_dir=str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", lambda *args: dataset)
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *args: builder)
    corpus = load_corpus("someone/posts", timezone="Asia/Shanghai")
    assert corpus_times(corpus).tolist() == [us("2016-05-06T08"), us("2016-05-06")]


def test_compressed_files_need_no_inner_extension(tmp_path):
    window = {zstd.CompressionParameter.window_log: 31}
    with zstd.open(tmp_path / "dump.zst", "wt", options=window) as file:
        file.write('{"text": "a", "time": 2001}\n{"text": "b", "time": 2002}\n')
    written(tmp_path, "more.gz", gzip.compress(b"text;time\nc;2003\n"))
    assert list(load_corpus(tmp_path)["text"]) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="cannot be read"):
        load_corpus(written(tmp_path, "cut.zst", (tmp_path / "dump.zst").read_bytes()[:-5]))


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.jsonl", '{"text": "é\\ud83d", "time": 2001}', "utf-8"),
        ("a.csv", b"text,time\n\xc3\xa9\xf0\x9f,2001\n", "utf-8"),
        ("a.txt", "text\ttime\r\né\ud83d\t2001\r\n".encode("utf-16", "surrogatepass"), "utf-16"),
    ],
)
def test_half_an_emoji_is_dropped_and_counted(tmp_path, caplog, name, content, encoding):
    assert list(load_corpus(written(tmp_path, name, content), encoding=encoding)["text"]) == ["é"]
    assert "half of a character from 1 cells" in caplog.text


CAPPED = """
import resource, sys
from hf_timestamp import load_corpus
in_use = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (in_use + 700_000_000, -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + 20, -1))
for path in sys.argv[1:]:
    try:
        load_corpus(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")
def test_a_huge_line_and_deep_nesting_are_refused_under_a_cap(tmp_path):
    huge = gzip.compress(b'{"text": "') + 200 * gzip.compress(b"a" * 10_000_000)
    paths = [written(tmp_path, name, huge) for name in ("a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.gz")]
    for depth in (900, 2000, 100_000):
        deep = '{"text": "a", "time": 2001, "b": ' + '{"b": ' * depth + "1" + "}" * (depth + 1)
        paths.append(written(tmp_path, f"{depth}.jsonl", deep))
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, check=True)
    assert result.stdout.count("the limit of") == 4 and result.stdout.count("too deeply") >= 2
