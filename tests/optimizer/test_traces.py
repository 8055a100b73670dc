import gzip
import json

import pytest

from kvcluster._optimizer import files
from kvcluster._optimizer.traces import TraceNotes, read_trace

MOONCAKE = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1024, "output_length": 5, "hash_ids": [0, 3]},
    {"timestamp": 2000, "input_length": 9, "output_length": 5, "hash_ids": [4]},
]
EXPECTED = [([0, 1], 1100, 512, 0.0), ([0, 3], 1024, 512, 1.5), ([], 9, 512, 2.0)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


TEXT = as_lines(MOONCAKE)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = as_lines(content) if isinstance(content, list) else content
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        notes = TraceNotes()
        return list(read_trace(tmp_path / "trace", notes=notes, **options)), notes

    return read


def summary(requests):
    return [(r.keys.tolist(), r.num_tokens, r.block_size, r.time_s) for r in requests]


def event(kind, **fields):
    return {"version": 1, "id": 1, "source": "m", "component": "manager", "type": kind, "trigger_time_us": 5} | fields


def tair(kind, keys, **fields):
    return {"type": kind, "instance_id": "m", "timestamp_ns": 10**9, "keys": keys} | fields


SAVED_FORMS = {
    "plain": TEXT,
    "gzip": gzip.compress(TEXT.encode()),
    "joined gzip": b"".join(gzip.compress(line.encode()) for line in TEXT.splitlines(keepends=True)),
    "bom": "\ufeff" + TEXT,
    "bom on every line": TEXT.replace("{", "\ufeff{"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "utf-16": TEXT.encode("utf-16"),
    "gzipped utf-16": gzip.compress(("\ufeff" + TEXT).encode("utf-16-be")),
    "array": json.dumps(MOONCAKE),
    "indented array": ("\n" + json.dumps(MOONCAKE, indent=2)).replace("\n", "\r\n").encode("utf-16"),
    "joined arrays": json.dumps(MOONCAKE[:1]) + json.dumps([record | {"note": '"]}'} for record in MOONCAKE[1:]]),
    "as jq prints it": "".join(json.dumps(record, indent=2) + "\n" for record in MOONCAKE),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\t\n"),
    "no last line break": TEXT.rstrip(),
    "strings": as_lines(
        {name: list(map(str, value)) if name == "hash_ids" else str(value) for name, value in record.items()}
        for record in MOONCAKE
    ),
    "floats": json.dumps(json.loads(json.dumps(MOONCAKE), parse_int=float))[1:-1].replace("}, ", "}\n"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("chunk_bytes", [1, 7, 1 << 18])
def test_a_file_reads_the_same_however_it_was_saved(read, form, chunk_bytes, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", chunk_bytes)
    requests, notes = read(SAVED_FORMS[form])
    assert (summary(requests), notes.format, notes.warnings) == (EXPECTED, "mooncake", [])


def test_a_last_line_that_is_cut_anywhere_is_left_out_with_a_warning(read):
    last_line = TEXT.splitlines()[0]
    for length in range(1, len(last_line)):
        requests, notes = read(TEXT + last_line[:length])
        assert summary(requests) == EXPECTED
        assert "line 4: the last line is cut short" in notes.warnings[0]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_get_a_message(read, encoding):
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read(TEXT.replace("output", "caf\xe9").encode(encoding))


def test_a_log_that_ends_inside_a_character_is_only_cut_short(read):
    requests, notes = read((TEXT + '{"source": "\xe9').encode()[:-1])
    assert summary(requests) == EXPECTED
    assert "line 4: the last line is cut short" in notes.warnings[0]


def test_an_array_that_is_cut_anywhere_gives_its_whole_records_with_a_warning(read):
    whole, last = json.dumps(MOONCAKE)[:-1], ', {"a": [true, -1.5e3], "b": "\\ud83d\\ude00 and more text"}'
    for length in range(len(last)):
        requests, notes = read(whole + last[:length])
        assert summary(requests) == EXPECTED
        assert "record 4: the file is cut short" in notes.warnings[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [("5", "expected a JSON object"), ('{"hash_ids": [1}', "malformed"), ('{"hash_ids": [1]}', "is missing")],
)
def test_a_bad_record_of_an_array_is_named_with_its_cause(read, record, cause):
    with pytest.raises(ValueError, match=f"record 2: .*{cause}"):
        read(f"[{json.dumps(MOONCAKE[0])}, {record}, {json.dumps(MOONCAKE[1])}]")


def test_a_cut_gzip_stream_gives_what_it_has_with_a_warning(read):
    requests, notes = read(gzip.compress(TEXT.encode())[:-6])
    assert summary(requests) == EXPECTED
    assert "gzip stream is cut short" in notes.warnings[0]


def test_warnings_are_logged_if_nobody_takes_notes(tmp_path, caplog):
    (tmp_path / "trace").write_text(TEXT + '{"time')
    assert len(list(read_trace(tmp_path / "trace"))) == 3
    assert "line 4" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_length": 600, "hash_ids": [1,', "cut short"),
        ('{"input_length": "many", "hash_ids": [1]}', "input_length"),
        ('{"input_length": -1, "hash_ids": []}', "input_length"),
        ('{"hash_ids": [1]}', "`input_length` is missing"),
        ('{"input_length": 512, "hash_ids": [1.5]}', "hash_ids"),
        ('{"input_length": 512, "hash_ids": [true]}', "hash_ids"),
        ('{"input_length": 512, "hash_ids": [18446744073709551616]}', "64 bits"),
        ('{"input_length": 512, "hash_ids": [1.8e19]}', "a float loses the last digits"),
        ('{"input_length": 9000, "hash_ids": [1]}', "do not fit"),
        ('{"input_length": NaN, "hash_ids": []}', "malformed.*NaN"),
        ('{"prompt": "hello"}', "known trace format"),
        ("timestamp,input_length", "one JSON object a line"),
        ("[1, 2]", "one JSON object a line"),
        (json.dumps(tair("get", [1], input_len=600)), "tair-kvcache record in a mooncake trace"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(ValueError, match=f"line 4: .*{cause}"):
        read(f"{TEXT}{line}\n{TEXT}")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (tair("put", [1]), "get, write or request"),
        (tair("get", [1]), "input_len"),
        (tair("get", [1, 2], input_len=20), "cannot fill"),
        (tair("get", [1], input_len=20, query_type="fuzzy"), "query_type"),
        (tair("write", None), "`keys` is missing"),
        (tair("write", [1], timestamp_ns=0), "timestamp_ns"),
        (event("GetCacheLocation", keys=[1], version=2), "version 2"),
    ],
)
def test_invalid_records_stop_the_run(read, record, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        read([record], block_size=16)


def test_missing_empty_and_damaged_files_are_errors(read, tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.jsonl"):
        list(read_trace(tmp_path))
    with pytest.raises(ValueError, match=r"cannot read .*No such file"):
        list(read_trace(tmp_path / "missing"))
    with pytest.raises(ValueError, match="holds no requests"):
        read("\n")
    with pytest.raises(ValueError, match="damaged gzip"):
        read(b"\x1f\x8b" + bytes(50))


def test_requests_come_before_the_end_is_read(tmp_path):
    (tmp_path / "trace").write_text(TEXT * 200 + "rubbish\n")
    assert next(read_trace(tmp_path / "trace")).num_tokens == 1100


@pytest.mark.parametrize("extra", [{"chat_id": 7, "parent_chat_id": -1, "type": "text", "turn": 1}, {}])
def test_bailians_ids_are_chained_into_prefixes(read, extra):
    chains = [[1, 2, 3], [1, 2, 9], [4, 2, 3]]
    requests, notes = read([{"timestamp": 1.5, "input_length": 40, "hash_ids": ids} | extra for ids in chains])
    first, second, third = summary(requests)
    assert notes.format == "bailian"
    assert first == second
    assert first[1:] == (40, 16, 1.5)
    assert len({*first[0], *third[0]}) == 4


def test_tair_records(read):
    requests, notes = read(
        [
            tair("write", [1, (1 << 64) - 1]),
            tair("get", [1, -1, 3], input_len=200, block_mask=[True], query_type="batch_get"),
            tair("request", [1], input_len=70, instance_id="m"),
            tair("request", [1, 2], input_len=17, instance_id="other"),
        ]
    )
    write, get, both, other = requests
    assert (write.keys.tolist(), write.is_query, write.block_size, write.time_s) == ([1, -1], False, 64, 1.0)
    assert (get.num_written, get.is_prefix_match, get.local.tolist()) == (0, False, [True, False, False])
    assert (both.is_query, both.num_written, other.block_size, notes.warnings) == (True, None, 8, [])


def test_queries_of_tairs_event_stream(read):
    query = {"instance_id": "m", "block_keys": ["1", "2"], "input_token_len": "0", "timestamp_ns": "2000000000"}
    requests, notes = read([query], block_size=32)
    assert (summary(requests), notes.num_unknown_lengths) == ([([1, 2], 64, 32, 2.0)], 1)


def test_an_event_log_pairs_writes_and_counts_what_biases_it(read):
    query = event("GetCacheLocation", query_type="prefix_match", keys=[1, 2, 3, 4], block_size=8, block_mask=0)
    requests, notes = read(
        [
            event("LeaderChanged", source=""),
            event("StartWriteCache", write_session_id="w", keys=[1, 2, 3, 4], block_mask=1),
            query | {"num_tokens": 35, "num_hits": 1},
            query | {"num_tokens": 35, "num_hits": 1, "is_repeat": True},
            event("EventsDropped", num_events=7),
            event("FinishWriteCache", write_session_id="w", success_block=[True, False, True]),
            event("FinishWriteCache", write_session_id="lost", success_block=1),
            event("CacheReclaimSubmit", block_keys=[9]),
            query | {"num_tokens": 0, "num_hits": 2, "block_mask": 1},
        ]
    )
    assert [(r.keys.tolist(), r.is_query, r.num_written, r.num_tokens) for r in requests] == [
        ([1, 2, 3, 4], True, 1, 35),
        ([1, 2], False, None, 16),
        ([1, 2, 3, 4], True, 3, 32),
    ]
    assert (notes.format, notes.num_dropped_events, notes.num_unknown_lengths) == ("event log", 7, 1)


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    def log(key):
        return as_lines([event("GetCacheLocation", keys=[key], num_tokens=16, block_size=16, num_hits=0)]).encode()

    (tmp_path / "events-2.jsonl").write_bytes(log(2) + b'{"vers')
    (tmp_path / "events-3.jsonl").write_bytes(log(3))
    (tmp_path / "events-1.jsonl.gz").write_bytes(gzip.compress(log(1)))
    (tmp_path / "notes.txt").write_text("not a log")
    assert [request.keys[0] for request in read_trace(tmp_path, notes=TraceNotes())] == [1, 2, 3]


@pytest.mark.parametrize(
    ("records", "is_shared"),
    [
        (MOONCAKE[:1] * 2, False),
        ([{"chat_id": 1, "input_length": 32, "hash_ids": [0, 1]}] * 2, False),
        ([tair("request", [0, 1], input_len=32)] * 2, False),
        ([tair("request", [-5, 1 << 60], input_len=32)] * 2, True),
        ([event("GetCacheLocation", keys=[0, 1], num_tokens=32, block_size=16)] * 2, True),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_files_share_only_keys_that_mean_the_same_in_each(tmp_path, records, is_shared, suffix):
    for name in "abc":
        (tmp_path / f"{name}{suffix}").write_text(as_lines(records) if suffix == ".jsonl" else json.dumps(records))
    notes = TraceNotes()
    keys = [request.keys.tolist() for request in read_trace(tmp_path, notes=notes)]
    assert keys[::2] == keys[1::2]
    assert len({key for each in keys for key in each}) == (2 if is_shared else 6)
    assert ["numbers its own blocks" in warning for warning in notes.warnings] == [True] * (not is_shared)


def test_each_trace_in_a_folder_has_its_own_block_size(tmp_path):
    (tmp_path / "a.jsonl").write_text(TEXT)
    (tmp_path / "b.jsonl").write_text(as_lines([{"chat_id": 1, "input_length": 40, "hash_ids": [0, 1, 2]}]))
    (tmp_path / "c.json").write_text("{}")
    notes = TraceNotes()
    assert [request.block_size for request in read_trace(tmp_path, notes=notes)] == [512, 512, 512, 16]
    assert "and not c.json" in notes.warnings[0]


def test_traces_that_were_joined_into_one_file_get_a_warning(read):
    assert ["starts over" in warning for warning in read(TEXT * 3)[1].warnings] == [True]
