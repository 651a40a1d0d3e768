"""Streams of real files and WebDataset tars, and the loaders that a stream replaces."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
import tarfile
import tracemalloc

import pytest
import torch
import webdataset
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training import ElasticStream, StateError
from lighthouse_client.training.data.refusals import check_state
from lighthouse_client.training.data.stream.deal import Bookmark
from lighthouse_client.training.data.stream.files import MAX_LINE_BYTES
from lighthouse_client.training.data.stream.shards import Shards
from tests.data.consumers import FakeJob, FakeReplica, streams
from tests.data.shards import (
    check_each_sample_once,
    classes,
    finish_from,
    read_all,
    refusal,
    state_after,
    write_shards,
)

ROWS = [{"cls": number, "text": f"row {number}"} for number in range(3)]
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".jsonl", ".jsonl.gz"])
def test_each_sample_of_files_comes_once(tmp_path, suffix):
    write_shards(tmp_path, suffix)
    check_each_sample_once(f"{tmp_path}/part-{{00..03}}{suffix}", shuffle_block=4)


def test_tars_give_the_samples_that_webdataset_gives_which_can_also_be_the_reader(tmp_path):
    paths = write_shards(tmp_path, ".tar")
    theirs = webdataset.WebDataset(paths, shardshuffle=False)
    fields = ("__key__", "cls", "left.txt")
    assert read_all(tmp_path) == [{field: sample[field] for field in fields} for sample in theirs]
    check_each_sample_once(paths, read=lambda path: webdataset.WebDataset(path, shardshuffle=False).decode())


@pytest.mark.parametrize("suffix", [".tar", ".jsonl"])
def test_a_resume_reads_nothing_before_its_position(tmp_path, suffix):
    path = write_shards(tmp_path, suffix)[2]
    job = FakeJob(streams(path, 10, collate_fn=classes))
    job.step()
    with open(path, "r+b") as file:
        file.write(b"\xff" * 100)
    job.join(0)
    job.remove(1)
    assert job.step() == [list(range(30, 40))]


@pytest.mark.parametrize("block", [1, 7])
def test_each_bookmark_gives_the_rest_of_a_shard_that_is_read_in_several_runs(tmp_path, block):
    rows = [{"cls": number, "text": "é" * 700 * (number % 9)} for number in range(40)]
    (path := tmp_path / "long.jsonl").write_bytes(as_lines(rows).replace(b"\n", b"\n\n", 3))
    shards = Shards(path, None, 5, block)

    def read_from(bookmark):
        window = shards.open(0, 0, bookmark)
        while window.read(0):
            pass
        return list(map(window.bookmark, range(window.start, window.stop))), window.samples

    bookmarks, samples = read_from(Bookmark())
    assert sorted(samples, key=lambda row: row["cls"]) == rows
    for number, bookmark in enumerate(bookmarks):
        assert bookmark.sample == number - number % block
        assert read_from(bookmark)[1] == samples[bookmark.sample :]


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*"])
def test_notes_and_markers_in_a_folder_are_not_shards(tmp_path, pattern):
    write_shards(tmp_path, ".jsonl")
    for name in ("README.txt", "readme.md", "LICENSE", "_SUCCESS", ".part-00.jsonl.crc"):
        (tmp_path / name).write_text("not data\n")
    (tmp_path / "empty").mkdir()
    assert classes(read_all(f"{tmp_path}{pattern}")) == list(range(69))
    assert len(read_all(f"{tmp_path}{pattern}", read=lambda path: [path])) == 4


@pytest.mark.parametrize("pattern", ["", "/*", "/*.json*"])
@pytest.mark.parametrize(
    ("suffix", "name", "make", "cause"),
    [
        (".jsonl", "stats.json", lambda path: path.write_text('{"rows": 69}'), "of another kind"),
        (".json", "stats.json", lambda path: path.write_text('{"rows": 69}'), "not one of the numbered files"),
        (".jsonl", "part-04.jsonl", lambda path: path.symlink_to("gone"), "dead link"),
        (".jsonl", "more.jsonl", lambda path: (path / "inner").mkdir(parents=True), "a folder"),
    ],
)
def test_what_may_not_be_a_shard_is_refused_by_name_at_once(tmp_path, pattern, suffix, name, make, cause):
    write_shards(tmp_path, suffix)
    make(tmp_path / name)
    with pytest.raises(ConfigurationError, match=f"takes in '{tmp_path / name}', .*{cause}"):
        ElasticStream(FakeReplica(), f"{tmp_path}{pattern}", 1)


@pytest.mark.parametrize(
    "names", [["a.txt.bz2"], ["1984.txt", "emma.txt.gz"], ["a.tfrecord-00", "a.tfrecord-01"], ["0.h5", "1.h5", "b2.h5"]]
)
def test_files_of_one_kind_are_all_shards(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    assert read_all(tmp_path, read=lambda path: [path]) == [str(tmp_path / name) for name in names]


def test_globs_and_braces_name_what_the_shell_would_and_a_real_name_is_taken_as_it_is(tmp_path):
    names = ["a/08.txt", "a/09.txt", "a/10.txt", "b/c/d.txt", "b/e.jsonl", "{1..2}.txt", "{x,y}/f.txt", "{.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        return read_all(f"{tmp_path}/{pattern}", read=lambda path: [path.removeprefix(f"{tmp_path}/")])

    assert found("a/{08..10}.txt") == names[:3]
    assert found("{a,b}/**/*.txt") == names[:4]
    assert found("b/**/*.{txt,jsonl}") == names[3:5]
    assert [*found("{1..2}.txt"), *found("{x,y}/*.txt"), *found("{.txt")] == names[5:]
    for pattern, message in [("a/{08..11}.txt", "no file matches .*a/11.txt"), ("a/{08.txt", "not in pairs")]:
        with pytest.raises(ConfigurationError, match=message):
            found(pattern)


def test_a_job_that_took_a_readme_for_a_shard_is_told_how_to_go_on(tmp_path):
    for name in ("README.txt", "a.txt", "b.txt"):
        (tmp_path / name).write_text("".join(f"{name} {number}\n" for number in range(5)))
    everything = sorted(tmp_path.iterdir())
    state = state_after(everything, 2)
    with pytest.raises(StateError, match=r"took .*README.txt for data. To go on, pass a sorted list"):
        finish_from(state, tmp_path)
    assert finish_from(state, everything) == read_all(tmp_path)[3:]


def write_parquet(path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(ROWS), "JSON array"),
        ("a.jsonl", json.dumps(ROWS) + "\n\n", "only JSON value"),
        ("a.json", json.dumps(ROWS, indent=2), "line 1 is not JSON"),
        ("data.json", json.dumps({"data": ROWS}), "only JSON value"),
        ("data.jsonl", json.dumps({"data": ROWS}), "only JSON value"),
        ("data.json", json.dumps({"data": ROWS}, indent=2), "line 1 is not JSON"),
        ("a.jsonl", as_lines(ROWS).decode().replace("\n", "\r"), "carriage return"),
        ("a.txt", "row 0\rrow 1\rrow 2\r", "line 1 holds a carriage return"),
        ("a.txt", "row 0\nrow 1\rrow 2\n", "line 2 holds a carriage return"),
        ("a.csv", "cls,text\n0,row 0\n1,row 1\n2,row 2\n", "reads only"),
        ("a.tsv", "cls\ttext\n0\trow 0\n1\trow 1\n2\trow 2\n", "reads only"),
        ("a.parquet", write_parquet, "reads only"),
    ],
)
def test_another_form_of_file_is_refused_with_a_call_that_reads_its_rows(tmp_path, datasets, name, content, cause):
    path = tmp_path / name
    content(path) if callable(content) else path.write_bytes(content.encode())
    with pytest.raises(ConfigurationError, match=cause) as caught:
        read_all(path)
    call = re.search(r"datasets\.load_dataset\(.*streaming=True\)", str(caught.value))[0]
    if path.stem == "data":
        assert 'with field="data"' in str(caught.value)
        call = call[:-1] + ', field="data")'
    assert [row["text"] for row in read_all(eval(call, {"datasets": datasets}))] == ["row 0", "row 1", "row 2"]


def test_a_compression_that_the_stream_cannot_undo_is_refused_with_the_call_for_its_content():
    with pytest.raises(ConfigurationError, match=r"""load_dataset\("json", data_files='a.jsonl.zst'"""):
        read_all(["a.jsonl.zst"])


@pytest.mark.parametrize(
    "text",
    [
        '{"messages": [{"role": "user"}]}',
        "[1, 2]\n",
        '["a"]\n["b"]\n',
        '\ufeff1\r\n\r\n 2 \r\n\ufeff"a\u2028b"\n \t\n',
        '1e400\n123456789012345678901234567890\n"\\ud800"\nnull\n',
    ],
)
def test_json_lines_give_what_json_loads_gives(tmp_path, text):
    (path := tmp_path / "a.jsonl").write_bytes(text.encode())
    assert read_all(path) == [json.loads(line.lstrip("\ufeff")) for line in text.split("\n") if line.strip()]


def test_a_line_may_be_as_long_as_the_limit_and_a_longer_one_is_not_read_whole(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a" * (MAX_LINE_BYTES - 1) + b"\nb")
    assert list(map(len, read_all(path))) == [MAX_LINE_BYTES - 1, 1]
    with open(path, "wb") as file:
        file.write(b"short\n")
        file.truncate(2**30)
    tracemalloc.start()
    try:
        message, _ = refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()
    assert re.match(r"cannot read .*a.txt: line 2 is longer than the limit of 64 MiB.*read=.*load_dataset", message)


def test_a_function_that_cannot_seek_takes_over_from_a_position_with_offsets(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"".join(b"%d\n" % number for number in range(20)) + b"a\rb\n")
    rest = finish_from(state_after([path], 2), [path], read=lambda path: path.read_bytes().decode().split("\n")[:-1])
    assert rest == [*map(str, range(8, 20)), "a\rb"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("bad", [b'{"cls": ', b"1 2", b"1,\n2]", b'"\xff"', b"\0\0\0", b"[" * 10**5], ids=range(6))
def test_a_damaged_line_is_reported_by_number_and_alike_wherever_reading_began(tmp_path, suffix, bad):
    rows = [{"cls": number, "text": "x" * 1000} for number in range(101)]
    data = b"\n" + as_lines(rows) + bad + b"\n" + as_lines(rows)
    (path := tmp_path / f"a.jsonl{suffix}").write_bytes(gzip.compress(data) if suffix else data)
    message, trained = refusal(path)
    assert message.startswith(f"cannot read {path}: line 103 ")
    assert trained == rows[:100]
    assert refusal(path, state_after(path, 11)) == (message, rows[44:100])
    assert refusal(path, state_after(path, 3), num_workers=1) == (message, rows[12:100])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_compression_is_reported_alike_wherever_reading_began(tmp_path, suffix):
    chance, compress = random.Random(0), COMPRESSORS[suffix]
    first, second = (compress(as_lines(chance.randbytes(500).hex() for _ in range(100))) for _ in range(2))
    (path := tmp_path / f"a.jsonl{suffix}").write_bytes(first + second)
    assert len(read_all(path)) == 200
    states = [None, state_after(path, 1), state_after(path, 7)]
    for at in (0, 10, 14, *chance.sample(range(len(second) - 8), 3), None):
        path.write_bytes(first + (second[:-20] if at is None else second[:at] + b"\xff" * 8 + second[at + 8 :]))
        (message,) = {refusal(path, state)[0] for state in states}
        line = re.match(f"cannot read {path}: its compressed data is damaged .* at line (\\d+) ", message)[1]
        assert 100 < int(line) <= 201


def test_damage_that_only_the_checksum_of_a_tar_shows_is_reported(tmp_path):
    with tarfile.open(path := tmp_path / "a.tgz", "w:gz", compresslevel=0) as archive:
        member = tarfile.TarInfo("0.jpg")
        member.size = 6
        archive.addfile(member, io.BytesIO(b"pixels"))
    path.write_bytes(path.read_bytes().replace(b"pixels", b"pixies"))
    assert re.match(r"cannot read .*a.tgz: its compressed data is damaged.*CRC", refusal(path)[0])


def test_a_damaged_file_that_the_script_opens_is_named(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(gzip.compress(b"a\nb\n")[:-4])
    assert re.match(r"cannot read .*a.bin: .* cut short, which shows at line 3", refusal(path, read=gzip.open)[0])


def test_text_is_read_as_people_save_it(tmp_path):
    (path := tmp_path / "a [1].TXT").write_bytes("\ufeffone\r\n\r\n  two\r\nthré".encode())
    assert read_all(path) == ["one", "  two", "thré"]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".tar", lambda data: data[: 512 * 9], "cut short|end of data"),
        (".tar", lambda data: data[: 512 * 7] + b"?" * 512 + data[512 * 8 :], "damaged"),
        (".tar.gz", lambda data: data[: len(data) // 2], "ended before"),
        (".jsonl", lambda data: data[:-5], "line 17 is not JSON"),
        (".json", lambda data: data + b"[1, 2]\n", "line 18 .* JSON array"),
        (".jsonl", lambda data: data.decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_a_damaged_file_is_named_and_never_taken_for_a_short_one(tmp_path, suffix, damage, message):
    write_shards(tmp_path, suffix)
    (path := tmp_path / f"part-00{suffix}").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigurationError, match=f"cannot read .*part-00.*({message})"):
        read_all(tmp_path)


def test_tensors_are_collated_by_default():
    stream = ElasticStream(FakeReplica(), [[{"x": torch.ones(3)}] * 2], 2, num_workers=1)
    ((batch, share),) = stream
    stream._source._close()
    assert (batch["x"].shape, share) == ((2, 3), 1)


class OwnPart(torch.utils.data.IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 10, self.world_size))


def test_a_stateful_loader_that_is_split_among_replicas_is_refused():
    data = range(10)
    by_sampler = StatefulDataLoader(data, batch_size=2, sampler=DistributedSampler(data, num_replicas=3, rank=0))
    for loader in (by_sampler, StatefulDataLoader(OwnPart(0, 3))):
        with pytest.raises(ConfigurationError, match=r"state\['data'\]\[0\] is a Stateful.* 3 parts.*ElasticLoader"):
            check_state({"data": [loader]})
    check_state({"among the ranks of one replica": by_sampler}, ranks=3)
    check_state({"the same on all replicas": StatefulDataLoader(data, batch_size=2, shuffle=True)})
