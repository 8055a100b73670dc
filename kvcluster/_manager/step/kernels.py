"""The step: from a look-up's frame to its reply, its counts and its event. `puts` has its other requests.

It has no errors of its own. It answers only where it is sure that Python would, and leaves all else to Python.
"""

from kvcluster._core.kernels import i64, kernel, nogil_kernel, subroutine
from kvcluster._core.types import Int32Array, Int64Array
from kvcluster._index.eviction.uses import look_up as note_uses
from kvcluster._index.queries import SLICE_KEYS, SLICE_PARTS, locate, match
from kvcluster._index.windows import match_restorable
from kvcluster._manager.step import puts
from kvcluster._manager.step.frames import read_query, write_array, write_count, write_located
from kvcluster._manager.step.puts import PutArrays
from kvcluster._manager.step.state import PREFIX_MATCH, StepArrays, are_distinct_specs, find_instance, pool_on
from kvcluster._manager.telemetry.journal import UNKNOWN, add_query, has_room, is_full
from kvcluster._net import step_io
from kvcluster._net.step_sockets import MAX_DESCRIPTORS, Bytes, StepSockets


@subroutine
def _admit(step: StepArrays, frame: Bytes, claim: Int64Array) -> int:
    """Read the frame, and return the place of its instance if the step may answer it, or else -1."""
    if not read_query(frame, step.query) or not has_room(step.journal):
        return -1
    query, term = step.query.fields[0], step.term[0]
    place = find_instance(step, query.epoch, query.uid, claim)
    if place < 0:
        return -1
    instance, num_keys = step.instances[place], query.keys // 8
    if (query.query_type or instance.default_query_type) != PREFIX_MATCH:
        return -1
    if num_keys > SLICE_KEYS or not (num_keys or query.num_tokens):
        return -1
    if step.table.shapes[instance.number].longest_window and num_keys * instance.num_specs > SLICE_PARTS:
        return -1
    if query.specs != UNKNOWN:
        is_current = query.pools_version == term.pools_version
        if not is_current or not are_distinct_specs(step.table, step.query.specs[: query.specs], instance.num_specs):
            return -1
    return place


@kernel
def _answer(step: StepArrays, frame: Bytes, place: int, reply: Bytes) -> tuple[int, Int32Array, int]:
    """Returns the size of the reply, or 0 if its rows are too many for one slice; the used blocks; and the hits."""
    query, instance = step.query.fields[0], step.instances[place]
    keys, min_specs = step.query.keys[: query.keys // 8], instance.num_specs if query.needs_every_spec else 1
    skipped = step.skipped[: min(query.mask, len(keys))]
    stop = num_unrestorable = i64(0)
    if query.needs_every_spec and step.table.shapes[instance.number].longest_window:
        chain, stop, _ = match_restorable(step.table, instance.number, keys, skipped, i64(0))
        num_hits, num_unrestorable = stop - len(skipped), len(chain) - stop if instance.dense_bytes else 0
    else:
        chain, num_hits = match(step.table.tree, instance.number, keys, i64(PREFIX_MATCH), skipped, min_specs)
    chain = chain[: len(skipped) + num_hits]
    if query.specs == UNKNOWN:
        return write_count(reply, step.before_count, num_hits, num_unrestorable), chain, num_hits
    if len(chain) * instance.num_specs > SLICE_PARTS:
        return 0, chain, num_hits
    reader_pool = pool_on(step.nodes, frame[step.query.starts[0].node_id :][: query.node_id])
    rows = locate(step.table, chain, skipped, step.query.specs[: query.specs], reader_pool, stop)
    num_bytes = write_located(reply, step.before_located, num_hits, num_unrestorable, i64(0), rows, step.after_located)
    return num_bytes, chain, num_hits


@kernel
def _record(
    step: StepArrays, frame: Bytes, place: int, chain: Int32Array, num_hits: int, wall_s: float, duration_s: float
) -> None:
    query, instance = step.query.fields[0], step.instances[place]
    keys, num_named = step.query.keys[: query.keys // 8], query.specs if 0 < query.specs < instance.num_specs else 0
    note_uses(step.policy, chain)
    add_query(
        step.journal,
        wall_s,
        duration_s,
        instance.uid,
        instance.block_size,
        i64(PREFIX_MATCH),
        i64(0),
        query.num_tokens,
        min(query.mask, len(keys)),
        num_hits,
        query.is_repeat != 0,
        query.num_matched,
        query.num_loaded,
        keys,
        frame[:0],
        step.query.specs[:num_named],
        frame[step.query.starts[0].trace_id :][: query.trace_id],
    )


@nogil_kernel
def serve(
    arrays: tuple[StepArrays, PutArrays, StepSockets],
    timeout_s: float,
    lease_end_s: float,
    puts_until_s: float,
    next_generation: int,
) -> tuple[int, bool, int]:
    """Answer the reactor's sockets.

    Returns how many events are left to Python, whether the journal is full, and how many calls are to be replayed.
    """
    step, put_arrays, sockets = arrays
    loop = sockets.loop[0]
    puts.begin(put_arrays, min(puts_until_s, lease_end_s), next_generation)
    step_io.begin(sockets, timeout_s)
    while True:
        start, stop = step_io.next_frame(sockets, not (is_full(step.journal) or puts.needs_python(step, put_arrays)))
        if start == stop:
            return loop.num_left, is_full(step.journal), put_arrays.totals[0].num_calls
        frame, claim = sockets.received[start:stop], sockets.claims[loop.descriptor]
        place = _admit(step, frame, claim) if loop.now_s < lease_end_s else -1
        if place >= 0:
            num_bytes, chain, num_hits = _answer(step, frame, place, sockets.reply)
            if num_bytes:
                # The reply leaves first, so its client waits neither for the policy nor for the event.
                step_io.send(sockets, loop.descriptor, i64(0), num_bytes)
                duration_s = step_io.now_s(sockets) - loop.now_s
                _record(step, frame, place, chain, num_hits, step_io.wall_s(sockets), duration_s)
            else:
                step_io.leave(sockets, len(frame))
            continue
        wall_s = step_io.wall_s(sockets)
        place = puts.admit_start(step, put_arrays, frame, claim, loop.now_s)
        put_place = puts.admit_finish(step, put_arrays, frame, claim, loop.now_s)
        if place >= 0:
            num_outputs = puts.start(
                step, put_arrays, frame, claim, place, sockets.ready_handles, sockets.reply, loop.now_s, wall_s
            )
            # The client hears first and prepares its bytes meanwhile.
            at = i64(0)
            for output in put_arrays.outputs[:num_outputs]:
                descriptor = put_arrays.handles[output.pool] % MAX_DESCRIPTORS if at else loop.descriptor
                step_io.send(sockets, descriptor, at, output.stop)
                at = output.stop
        elif put_place >= 0:
            # No other request is handled in between, so the reply can go first.
            step_io.send(sockets, loop.descriptor, i64(0), write_array(sockets.reply, i64(0), put_arrays.done))
            puts.finish(step, put_arrays, put_place, claim)
        else:
            step_io.leave(sockets, len(frame))
            continue
        puts.note_times(put_arrays, loop.descriptor, loop.now_s, wall_s, step_io.now_s(sockets) - loop.now_s)


@kernel
def answer_frame(
    arrays: tuple[StepArrays, PutArrays, StepSockets],
    frame: Bytes,
    claim: Int64Array,
    now_s: float,
    wall_s: float,
    puts_until_s: float,
    next_generation: int,
) -> tuple[int, bool, int]:
    """`serve` for one frame. Its first result is how many frames are in `sockets.reply`, as `outputs` lists them."""
    step, put_arrays, sockets = arrays
    puts.begin(put_arrays, puts_until_s, next_generation)
    num_outputs, first = 0, put_arrays.outputs[0]
    query_place, place = _admit(step, frame, claim), puts.admit_start(step, put_arrays, frame, claim, now_s)
    put_place = puts.admit_finish(step, put_arrays, frame, claim, now_s)
    if query_place >= 0:
        first.stop, chain, num_hits = _answer(step, frame, query_place, sockets.reply)
        if first.stop:
            num_outputs = 1
            _record(step, frame, query_place, chain, num_hits, wall_s, 0.0)
    elif place >= 0:
        num_outputs = puts.start(
            step, put_arrays, frame, claim, place, sockets.ready_handles, sockets.reply, now_s, wall_s
        )
    elif put_place >= 0:
        num_outputs, first.stop = 1, write_array(sockets.reply, i64(0), put_arrays.done)
        puts.finish(step, put_arrays, put_place, claim)
    if put_arrays.totals[0].num_calls:
        puts.note_times(put_arrays, i64(0), now_s, wall_s, 0.0)
    return num_outputs, is_full(step.journal), put_arrays.totals[0].num_calls
