"""Python's share of the puts that the step has answered: the open writes, the events and the timings."""

import struct
from collections.abc import Callable, Mapping

import numpy as np

from kvcluster._core.records import ROW
from kvcluster._core.types import Records
from kvcluster._manager.index import Index, Slice
from kvcluster._manager.serving.open_writes import OpenWrites
from kvcluster._manager.step.puts import FINISHED, STARTED, PutArrays
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.frames import LENGTH, decode_body

_CLAIM = struct.Struct("=2q")


class Replay:
    """`confine` is that of `Teams`, and `go_on` takes a put that the step has handed over."""

    def __init__(
        self,
        index: Index,
        open_writes: OpenWrites,
        recorder: Recorder,
        confine: Callable[[bytes, m.Message], None],
        go_on: Callable[[Channel, m.StartPut, Slice], None],
    ) -> None:
        self._index, self._open, self._recorder, self._confine, self._go_on = (
            index,
            open_writes,
            recorder,
            confine,
            go_on,
        )
        self._num_victims = index.table.totals["num_victims"]

    def follow(self, puts: PutArrays) -> None:
        """Take the step's arrays. numpy's calls cost far more after a sleep than views that are made once."""
        self._puts, self._frames, self._ring = puts, puts.frames.data, puts.ring.view(np.uint8).data
        self._calls, self._next_generation = puts.calls.view(np.uint8).data, puts.totals["next_generation"]
        self._call = struct.Struct(
            "=" + "".join("q" if kind == "<i8" else "d" for _, kind, *_ in puts.calls.dtype.descr)
        )

    def run(self, num_calls: int, channels: Mapping[int, Channel]) -> None:
        index, recorder, frames, ring = self._index, self._recorder, self._frames, self._ring
        index.next_generation, self._num_victims[0] = self._next_generation.item(), 0
        frame_start = first_victim = 0
        handed_over = None
        for call in self._call.iter_unpack(self._calls[: num_calls * self._call.size]):
            kind, descriptor, claim_0, claim_1, frame_stop, first_row, num_rows, num_queries, num_victims = call[:9]
            num_declined, now_s, wall_s, duration_s = call[9:]
            request, frame_start = decode_body(frames[frame_start + LENGTH.size : frame_stop]), frame_stop
            recorder.replay(type(request), num_queries, wall_s, duration_s)
            if kind == FINISHED:
                assert type(request) is m.FinishPut
                if claim_0 or claim_1:
                    self._confine(_CLAIM.pack(claim_0, claim_1), request)
                self._open.replay_finish(request)
                continue
            assert type(request) is m.StartPut
            if num_victims > first_victim:
                index.report_victims(first_victim, num_victims)
                first_victim = num_victims
            # numpy would copy records field by field.
            rows = np.frombuffer(bytearray(ring[first_row * ROW.itemsize :][: num_rows * ROW.itemsize]), ROW)
            if kind != STARTED:
                handed_over = channels[descriptor], request, _first_slice(self._puts, rows, num_declined)
                break
            if request.usage is not None:
                # The step has counted it, after the evictions.
                request.usage = None
                recorder.skip_query()
            self._open.replay_start(channels[descriptor], request, rows, num_declined, now_s)
        recorder.end_replay()
        if handed_over:
            index.report_departures()
            self._go_on(*handed_over)


def _first_slice(puts: PutArrays, rows: Records, num_declined: int) -> Slice:
    stop, num_unplaced, room_bytes = puts.totals[["stop", "num_unplaced", "room_bytes"]].item()
    last_key = int(rows["key"][-1]) if len(rows) else None
    return Slice(rows, puts.entries[: len(rows)].copy(), stop, num_unplaced, num_declined, room_bytes, last_key)
