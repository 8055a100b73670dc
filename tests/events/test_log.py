import json
import os
import shutil
import subprocess
import sys

import numpy as np

from kvcluster._publisher.event_log import EventLog, prepare_folder
from tests.events.support import event

MAX_BYTES = 1 << 16


def lines_in(folder):
    return [
        json.loads(line) for path in sorted(folder.glob("events-2*.jsonl")) for line in path.read_text().splitlines()
    ]


def write(log, ids):
    for event_id in ids:
        log.send(event(event_id, block_keys=np.arange(20)))
    log.flush()


def test_the_log_keeps_its_newest_events_in_order_within_its_size(tmp_path):
    strangers = [tmp_path / "events-mine.jsonl", tmp_path / "notes.txt"]
    for path in strangers:
        path.write_text("mine")
    # The clock has stepped back since this was written.
    (tmp_path / "events-29990101T000000.000000Z.jsonl").write_text(event(-1).to_json() + "\n")
    for ids in (range(100), range(100, 2000)):
        log = EventLog(tmp_path, MAX_BYTES)
        write(log, ids)
        log.stop()
        kept = [line["id"] for line in lines_in(tmp_path)]
        assert kept == list(range(kept[0], ids.stop))
    assert 0.8 * MAX_BYTES < sum(path.stat().st_size for path in tmp_path.glob("events-2*")) <= MAX_BYTES
    assert [path.read_text() for path in strangers] == ["mine", "mine"]


def test_the_log_goes_on_after_its_folder_is_deleted(tmp_path):
    log = EventLog(tmp_path / "log", MAX_BYTES)
    write(log, [0])
    shutil.rmtree(tmp_path / "log")
    write(log, [1])
    write(log, [2])
    log.stop()
    assert lines_in(tmp_path / "log")[-1]["id"] == 2


def test_only_its_user_can_read_the_log_whatever_the_umask_and_whoever_began_it(tmp_path):
    folder, umask = tmp_path / "log", os.umask(0)
    earlier, stranger = folder / "events-20200101T000000.000000Z.jsonl", folder / "notes.txt"
    try:
        prepare_folder(folder)
        for path in (earlier, stranger):
            path.touch()
        (folder / "events-20190101T000000.000000Z.jsonl").symlink_to(stranger)
        prepare_folder(folder)
        log = EventLog(folder, MAX_BYTES)
        write(log, [0])
        log.stop()
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in (folder, earlier, max(folder.glob("events-*")), stranger)]
    assert modes == [0o700, 0o600, 0o600, 0o666]


FULL_DISK = """
import contextlib, pathlib, resource, sys
from kvcluster._core.events import Event
from kvcluster._publisher.event_log import EventLog

log, (_, hard) = EventLog(pathlib.Path(sys.argv[1]), 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
for limit, ids in ((1000, range(20)), (hard, [20])):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    for event_id in ids:
        with contextlib.suppress(OSError):
            log.send(Event(1, event_id, "TrimCache", "instance", "manager", 1, 1))
"""


def test_a_full_disk_leaves_whole_lines_and_a_counted_gap(tmp_path):
    subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], check=True)
    *before, gap, last = lines_in(tmp_path)
    assert [line["id"] for line in before] == list(range(len(before)))
    assert (gap["type"], gap["num_events"], last["id"]) == ("EventsDropped", 20 - len(before), 20)
