"""Every format and every way to name files gives the records that were written."""

import csv
import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xopen

from autopar.cli.config import load_job
from autopar.cli.data.corpus import Corpus
from autopar.cli.data.files import evaluation_files, training_files
from autopar.cli.data.readers import interleaved, shards
from autopar.cli.data.tokenizer import Bytes
from autopar.cli.errors import CommandError
from autopar.cli.training.resolving import with_data_of, with_pinned_data
from tests.cli.data.helpers import json_lines, token_arrays

RECORDS = [{"prompt": f'Is "é{n}",\tor;\nnot?', "answer": f"00{n}"} for n in range(5)]


def write(path, records=RECORDS, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in path.name:
        return pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
    with xopen.xopen(path, "wt", encoding="utf-8-sig", newline="", threads=0) as file:
        if "sv" in path.name:
            writer = csv.DictWriter(file, records[0], **{"delimiter": ",\t"["tsv" in path.name]} | dialect)
            writer.writeheader()
            writer.writerows(records)
        else:
            file.write(
                json_lines(*records).decode() if ".jsonl" in path.name else json.dumps(records, indent=1)
            )


@pytest.fixture
def job_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text("version = 2")
    return lambda *changes: load_job(Path("job.toml"), [f"data.{change}" for change in changes])


def records_of(job):
    job = with_pinned_data(job)
    return [each.fields() for each in Corpus(job, Bytes(True), print, "").records(training_files(job.data))]


@pytest.mark.parametrize(
    "name",
    ["a.jsonl", "a.json", "a.parquet", "a.csv", "a.tsv", "a.jsonl.zst", "a.json.gz", "a.csv.xz", "a.tsv.bz2"],
)
def test_each_format_gives_the_same_records(job_of, name):
    write(Path(name))
    assert records_of(job_of(f"path={name}")) == RECORDS


@pytest.mark.parametrize(("written", "name"), [("a.jsonl.zst", "a.jsonl.zstd"), ("a.jsonl", "a.v2.jsonl.1")])
def test_a_further_suffix_does_not_make_records_plain_text(job_of, written, name):
    write(Path(written))
    Path(written).rename(name)
    assert records_of(job_of(f"path={name}")) == RECORDS


def test_a_table_as_a_spreadsheet_saves_it(job_of):
    write(file := Path("A.csv"), delimiter=";")
    file.with_suffix(".CSV").write_bytes(b"sep=;\r\n;\r\n" + file.read_bytes()[3:] * 2 + b";\r\n\r\n")
    assert records_of(job_of("path=A.CSV")) == RECORDS * 2


@pytest.mark.parametrize(
    ("content", "answer"), [('prompt, answer\na, "b, c"', "b, c"), (",prompt,answer\n0,a, b", " b")]
)
def test_the_header_says_whether_a_space_belongs_to_the_separator(job_of, content, answer):
    Path("a.csv").write_text(content)
    assert records_of(job_of("path=a.csv")) == [{"prompt": "a", "answer": answer}]


def test_parquet_adds_no_keys_to_what_was_written(job_of):
    records = [{"messages": [{"role": "user", "arguments": {"a": 1}}, {"arguments": {"b": "c"}}]}]
    write(Path("a.parquet"), records)
    assert records_of(job_of("path=a.parquet")) == records


def test_parquet_with_maps_and_json(job_of):
    calls = pa.array(['{"a": null}', "[1]"], pa.json_())
    columns = {"calls": pa.ListArray.from_arrays([0, 2], pa.StructArray.from_arrays([calls], ["arguments"]))}
    columns["map"] = pa.array([[("k", ["v"])]], pa.map_(pa.string(), pa.list_(pa.string())))
    pq.write_table(pa.table(columns), "a.parquet")
    expected = {"calls": [{"arguments": {"a": None}}, {"arguments": [1]}], "map": {"k": ["v"]}}
    assert records_of(job_of("path=a.parquet")) == [expected]


def test_evaluation_files_in_the_training_folder_are_not_trained_on(job_of):
    write(Path("set/a.jsonl"), RECORDS[:2])
    write(Path("set/b.jsonl"), RECORDS[2:])
    for path in ("set", "set/*.jsonl"):
        assert records_of(job_of(f"path={path}", "eval_path=set/b.jsonl")) == RECORDS[:2]
    assert records_of(job_of("path=set/b.jsonl", "eval_path=set/b.jsonl")) == RECORDS[2:]
    with pytest.raises(CommandError, match="leaves none to train on"):
        records_of(job_of("path=set", "eval_path=set"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,answer\n"a\nb",c\nd,e,f', "a.csv, line 4, has 3 cells, but the header has 2"),
        ("a.csv", b'prompt,answer\na,b\n"c,d\ne,f', "a.csv, line 3, can't be read"),
        ("a.csv", b"Title,\nprompt,answer\na,b", "line 2, has 2 cells, but the header has 1: Title"),
        ("a.csv", b"text,text\na,b", "two columns named 'text'"),
        ("a.tsv", "text\ncafé".encode("utf-16"), "line 1, is not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"body": "a"}]', "a.json, record 2, has no text"),
        ("a.json", b'[{"text": "a"}, {"te', "not a JSON array in UTF-8 after record 1"),
        ("a.parquet", b"PAR1", "a.parquet can't be read"),
        ("a.jsonl.gz", b"\x1f\x8b\x08\0\0\0\0\0\0\3", "a.jsonl.gz can't be read"),
    ],
)
def test_a_bad_file_is_refused_by_its_place(job_of, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(CommandError, match=message):
        token_arrays(job_of(f"path={name}"), Bytes(True))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
def test_shards_of_any_size_have_each_line_once_and_know_its_number(tmp_path, size):
    lines = ["é" * 9, "", "a", "bb", "", "", "c" * 7, "d"]
    (tmp_path / "a").write_text("\r\n".join(lines))
    found = [(each.text(), each.place()) for each in interleaved(shards(tmp_path / "a", "lines", size), 1)]
    assert found == [(line, f"{tmp_path / 'a'}, line {n}") for n, line in enumerate(lines, 1) if line]


@pytest.mark.parametrize("path", ["set", "set/**/train*", "[set/a/train-0.csv, set/b/train-1.parquet]"])
def test_a_folder_a_glob_and_a_list(job_of, path):
    write(Path("set/a/train-0.csv"), RECORDS[:2])
    write(Path("set/b/train-1.parquet"), RECORDS[2:])
    for other in (
        "test.jsonl",
        ".ipynb_checkpoints/a.json",
        "dataset_info.json",
        "README.md",
        "run/train.csv",
        "run/ranks.log",
    ):
        write(Path("set", other))
    job = job_of(f"path={path}", "eval_path=set")
    assert records_of(job) == RECORDS
    assert [file.name for file in evaluation_files(job.data)] == ["test.jsonl"]


def test_a_folder_of_texts_is_one_text_with_their_ends_marked(job_of):
    Path("set").mkdir()
    for name in "ba":
        Path(f"set/{name}.txt").write_text(name * 2)
    job = with_pinned_data(job_of("path=set"))
    assert [token for piece in token_arrays(job, Bytes(False)) for token in piece] == list(b"aa\0bb")
    write(Path("set/c.csv"))
    with pytest.raises(CommandError, match=r"c\.csv holds records, but .*b\.txt plain text"):
        with_pinned_data(job_of("path=set"))


COMMIT = "c" * 40
CARD = """---
configs:
- {config_name: one, data_files: [{split: train, path: one/a-*}, {split: held, path: one/b-*}]}
- {config_name: two, data_files: two/*}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server that answers as the hub does, for the dataset org/set."""
    root = tmp_path / "served"
    for name, records in [("one/a-0", RECORDS), ("one/b-0", RECORDS[:1]), ("two/a-0", RECORDS[:2])]:
        write(root / f"{name}.parquet", records)
    (root / "README.md").write_text(CARD)
    files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            name = path.partition(f"/resolve/{COMMIT}/")[2]
            tree = [{"type": "file", "path": each, "size": len(files[each]), "oid": each} for each in files]
            about = {"id": "org/set", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            body = files[name] if name else json.dumps(tree if "/tree/" in path else about).encode()
            self.send_response(200 if "org/set" in path else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", api.snapshot_download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield tmp_path / "cache"
        server.shutdown()


def test_one_split_of_a_dataset_is_downloaded_and_its_commit_is_kept(job_of, hub, monkeypatch):
    job = job_of("path=org/set", "subset=one")
    assert records_of(job) == RECORDS
    assert [file.name for file in hub.rglob("*.parquet")] == ["a-0.parquet"]
    pinned = with_pinned_data(job)
    assert pinned.data.path == f"org/set@{COMMIT}" and with_data_of(job, pinned) == pinned
    assert records_of(job_of("path=org/set", "subset=one", "split=held")) == RECORDS[:1]
    for changes, message in [
        (["path=org/set"], "Set data.subset to one of: one, two"),
        (["path=org/set", "subset=two", "split=test"], "no split 'test'. Set data.split to one of: train"),
        (["path=org/absent"], "data.path: there is no file or folder org/absent, .* private dataset"),
    ]:
        with pytest.raises(CommandError, match=message):
            records_of(job_of(*changes))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert records_of(pinned) == RECORDS
