"""The scheduler's half, on a fake clock, with a cluster that answers when the test lets it."""

import contextlib
import threading
from types import SimpleNamespace as Fields

import pytest

from kvcluster.integrations._vllm.content.origins import Origins
from kvcluster.integrations._vllm.content.provenance import Origin, Provenance
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import Outcome, Verdict
from kvcluster.integrations._vllm.ledger import Ledger
from kvcluster.integrations._vllm.lookups import Lookups
from kvcluster.integrations._vllm.planner import Planner, Role
from kvcluster.integrations._vllm.settings import Settings
from tests.harness import wait_until
from tests.integrations.vllm.fakes import FullAttentionManager, make_image, make_request


class SlowCache(contextlib.nullcontext):
    def __init__(self):
        super().__init__()
        self.counters, self.num_hits, self.asked, self.may_answer = Fields(num_faults=0), 0, [], threading.Event()
        self.counted = []
        self.may_answer.set()

    def match(self, keys, is_repeat):
        self.may_answer.wait()
        if keys.any():
            self.asked.append(keys.tolist())
        return min(self.num_hits, len(keys))

    def count_request(self, keys, offset, num_loaded, num_tokens):
        self.counted.append((offset, num_loaded, num_tokens))


def _saves_of(step):
    return [(job.start, job.pages[0].ravel().tolist()) for job in step.saves]


class Scheduler:
    """Blocks have 4 tokens, and there are two ranks."""

    def __init__(self, role, num_pages=12):
        self.now_s, self.cache, self.manager = 0.0, SlowCache(), FullAttentionManager(4, num_pages)
        geometry, self.lookups = Geometry(self.manager), Lookups()
        self.lookups.start(lambda: self.cache)
        self.ledger = Ledger(geometry, num_ranks=2)
        self.provenance = Provenance(geometry)
        parts = geometry, self.ledger, self.lookups, Origins(None), self.provenance
        self.planner = Planner(Settings(), role, *parts, lambda: self.now_s)

    def look_up(self, request, num_local_tokens=0):
        wait_until(lambda: self.planner.num_loadable_tokens(request, num_local_tokens) is not None)
        return self.planner.num_loadable_tokens(request, num_local_tokens)

    def compute(self, request, num_tokens):
        """The first block and the pages of each save that this step starts."""
        step = self.planner.plan_step({request.request_id: num_tokens})
        request.num_computed_tokens += num_tokens
        return _saves_of(step)

    def start(self, name="request"):
        """A request whose prompt of one block has been saved."""
        self.look_up(request := make_request(range(4), name))
        (job,) = self.planner.plan_step({name: 4}).saves
        request.num_computed_tokens = 4
        self.ledger.record([Outcome(job.number, 1, 0)] * 2)
        return request

    def decode(self, request, num_tokens):
        saves = []
        for _ in range(num_tokens):
            request.all_token_ids.append(7)
            request.num_tokens += 1
            saves += self.compute(request, 1)
        return saves

    def take_saves(self, preempted_ids=()):
        return _saves_of(self.planner.plan_step({}, preempted_ids))

    @property
    def held(self):
        return [page.block_id for page in self.manager.blocks if page.ref_cnt]


@pytest.fixture
def scheduler(request):
    scheduler = Scheduler(getattr(request, "param", Role()))
    yield scheduler
    scheduler.cache.may_answer.set()
    scheduler.planner.close()


@pytest.fixture
def roomy():
    """Its batches have 3 blocks, and 16 blocks may wait in all."""
    scheduler = Scheduler(Role(batch_tokens=12), num_pages=64)
    yield scheduler
    scheduler.cache.may_answer.set()
    scheduler.planner.close()


def test_polls_count_once_and_an_old_answer_is_renewed(scheduler):
    scheduler.cache.num_hits, request = 2, make_request(range(20))
    assert [scheduler.look_up(request, 4) for _ in range(3)] == [4] * 3
    scheduler.cache.num_hits, scheduler.now_s = 9, 10.0
    assert scheduler.look_up(request, 4) == 12
    assert len(scheduler.cache.asked) == 2
    assert +scheduler.ledger.counts == {"lookups": 1}


def test_a_full_hit_in_vllm_refreshes_the_prefix_without_waiting(scheduler):
    scheduler.cache.may_answer.clear()
    assert scheduler.planner.num_loadable_tokens(make_request(range(9)), 8) == 0
    scheduler.cache.may_answer.set()
    (keys,) = wait_until(lambda: scheduler.cache.asked)
    assert len(keys) == 2


def test_a_look_up_that_nobody_waited_for_is_not_unanswered(scheduler):
    scheduler.cache.may_answer.clear()
    request = make_request(range(9))
    assert scheduler.planner.num_loadable_tokens(request, 8) == 0
    scheduler.planner.finish(request)
    assert +scheduler.ledger.counts == {"lookups": 1}


def test_only_the_first_request_waits_for_a_cluster_that_hangs(scheduler):
    scheduler.cache.num_hits, (first, second, third) = 1, (make_request(range(9), name) for name in "abc")
    scheduler.cache.may_answer.clear()
    assert scheduler.planner.num_loadable_tokens(first, 0) is None
    scheduler.now_s += 0.2
    assert [scheduler.planner.num_loadable_tokens(request, 0) for request in (first, second)] == [0, 0]
    assert scheduler.compute(second, 4) == [] and scheduler.ledger.counts["unanswered_lookups"] == 2

    scheduler.cache.may_answer.set()
    wait_until(lambda: scheduler.lookups.is_up)
    assert scheduler.look_up(third) == 4
    assert scheduler.compute(second, 5) == [(0, [1, 2])]


@pytest.mark.parametrize("scheduler", [Role(drops_last_block=True)], indirect=True)
def test_a_draft_model_computes_the_last_block_of_a_hit_again(scheduler):
    scheduler.cache.num_hits = 3
    assert scheduler.look_up(make_request(range(20))) == 8


def test_a_failed_load_is_not_tried_again_until_the_next_run(scheduler):
    scheduler.cache.num_hits, request = 2, make_request(range(9))
    scheduler.planner.plan_load(request, scheduler.look_up(request))
    assert scheduler.look_up(request) == 0
    assert scheduler.compute(request, 9) == [(0, [1, 2])]
    request.num_preemptions, request.num_computed_tokens = 1, 0
    assert scheduler.look_up(request) == 8


@pytest.mark.parametrize("num_outside_window", range(5))
def test_part_of_a_load_is_kept_only_if_no_page_has_left_its_window(scheduler, num_outside_window):
    scheduler.cache.num_hits, request = 5, make_request(range(21))
    # vLLM keeps the window of the load's end. That may hold all of the load, but not all of its own hit.
    for page in scheduler.manager.blocks[1 : 1 + num_outside_window]:
        page.is_null = True
    scheduler.planner.plan_load(request, scheduler.look_up(request, 12))
    (job,) = scheduler.planner.plan_step({}).loads
    assert (job.start, job.may_end_early) == (3, num_outside_window == 0)


@pytest.mark.parametrize(("num_outside_window", "saved"), [(0, (0, [1, 2, 3])), (1, (2, [3]))])
def test_without_an_answer_all_of_a_local_hit_is_saved_unless_it_has_left_its_window(
    scheduler, num_outside_window, saved
):
    scheduler.provenance.label("earlier", Origin(""), 0, 8)
    for page in scheduler.manager.blocks[1 : 1 + num_outside_window]:
        page.is_null = True
    scheduler.cache.may_answer.clear()
    request = make_request(range(12), num_computed_tokens=8)
    assert scheduler.planner.num_loadable_tokens(request, 8) == 0
    assert scheduler.compute(request, 4) == [saved]


def test_a_request_that_ends_during_its_load_saves_nothing(scheduler):
    scheduler.cache.num_hits, request = 2, make_request(range(9))
    scheduler.planner.plan_load(request, scheduler.look_up(request))
    request.num_computed_tokens = 8
    scheduler.planner.finish(request)
    assert scheduler.held == []


def test_guessed_tokens_are_not_saved(scheduler):
    request = make_request(range(7))
    scheduler.look_up(request)
    assert scheduler.compute(request, 7 + 5) == [(0, [1])]


def test_saves_hold_half_of_the_pages_at_most_until_every_rank_is_done(scheduler):
    request = make_request(range(40))
    scheduler.look_up(request)
    assert scheduler.compute(request, 32) == [(0, [1, 2, 3, 4, 5, 6])]
    scheduler.ledger.record([Outcome(0, 6, 0)])
    assert scheduler.compute(request, 4) == [] and len(scheduler.held) == 6
    scheduler.ledger.record([Outcome(0, 4, 2)])
    assert scheduler.compute(request, 4) == [(6, [7, 8, 9, 10])]
    assert scheduler.held == [7, 8, 9, 10]
    assert +scheduler.ledger.counts == {"lookups": 1, "saved_tokens": 16, "unsaved_tokens": 8}


def test_decoded_blocks_go_in_batches_and_at_the_end(roomy):
    request = roomy.start()
    assert roomy.decode(request, 11) == [] and roomy.held == []
    assert roomy.decode(request, 9) == [(1, [2, 3, 4])]
    roomy.planner.finish(request)
    assert roomy.take_saves() == [(4, [5, 6])]
    assert roomy.held == [2, 3, 4, 5, 6] and roomy.ledger.is_saving


def test_many_requests_have_smaller_batches(roomy):
    request, *_ = (roomy.start(name) for name in "abcdefgh")
    assert roomy.decode(request, 8) == [(1, [2, 3])]


@pytest.mark.parametrize("is_preempted", [False, True])
def test_waiting_pages_are_held_through_a_preemption_and_only_its_victims_are_saved(roomy, is_preempted):
    request = roomy.start()
    roomy.decode(request, 8)
    roomy.manager.touch(own := roomy.manager.blocks[1:4])
    assert [roomy.planner.forestall_preemption() for _ in range(2)] == [False, False]
    roomy.manager.free_blocks(own)
    assert roomy.held == [2, 3] and roomy.planner.forestall_preemption()
    assert (roomy.take_saves([request.request_id] * is_preempted), roomy.held) == (
        ([(1, [2, 3])], [2, 3]) if is_preempted else ([], [])
    )


def test_pages_that_were_not_held_through_a_preemption_are_not_saved(roomy):
    request = roomy.start()
    roomy.decode(request, 8)
    roomy.planner.plan_step({}, [request.request_id])
    request.num_computed_tokens = 0
    roomy.planner.finish(request)
    assert roomy.take_saves() == []


def test_in_an_outage_only_blocks_that_were_waiting_before_it_are_tried(roomy):
    early, late = roomy.start("early"), roomy.start("late")
    roomy.decode(early, 4)
    roomy.cache.may_answer.clear()
    roomy.lookups.suspect()
    roomy.decode(late, 8)
    for request in (early, late):
        roomy.planner.finish(request)
    assert roomy.take_saves() == [(1, [2])] and roomy.ledger.counts["unsaved_tokens"] == 8


def test_after_a_reset_running_requests_save_nothing_and_new_ones_have_new_keys(scheduler):
    old, new = make_request(range(9), "old"), make_request(range(9), "new")
    scheduler.look_up(old)
    scheduler.manager.touch(scheduler.manager.blocks[1:2])
    assert not scheduler.planner.reset(is_routine=False)
    assert scheduler.compute(old, 9) == []
    scheduler.look_up(new)
    old_keys, new_keys = scheduler.cache.asked
    assert not set(old_keys) & set(new_keys)


@pytest.mark.parametrize(("num_own", "num_found", "counted"), [(0, 12, (0, 3)), (4, 12, (1, 2)), (4, 8, (1, 1))])
def test_the_cluster_is_credited_once_and_only_with_what_was_loaded(scheduler, num_own, num_found, counted):
    scheduler.cache.num_hits, request = 4, make_request(range(16))
    scheduler.planner.plan_load(request, scheduler.look_up(request, num_own))
    request.num_computed_tokens = num_found
    scheduler.compute(request, 16 - num_found)
    request.num_preemptions, request.num_computed_tokens = 1, 0
    scheduler.look_up(request)
    scheduler.compute(request, 16)
    assert wait_until(lambda: scheduler.cache.counted) == [(*counted, 16)]


def run_with_image(scheduler, name, pixels, num_local_tokens=0, is_encoded=True):
    """The blocks that a request saves whose second block is an image called `upload.png`."""
    request = make_request(range(13), name, mm_features=[make_image("upload.png", 4, pixels=pixels)])
    scheduler.look_up(request, num_local_tokens)
    request.num_computed_tokens = num_local_tokens
    scheduler.planner.plan_encoding({name: [0]} if is_encoded else {}, [])
    saves = scheduler.compute(request, 13 - num_local_tokens)
    scheduler.planner.finish(request)
    return sum(len(pages) for _, pages in saves)


@pytest.mark.parametrize(("pixels", "num_saved"), [(b"first", (3, 3, 3)), (b"second", (0, 1, 1))])
def test_what_vllm_keeps_under_a_reused_image_id_is_not_saved(roomy, pixels, num_saved):
    assert run_with_image(roomy, "first", b"first") == 3
    from_pages = run_with_image(roomy, "hits pages", pixels, 12, is_encoded=False)
    from_encoder = run_with_image(roomy, "hits the encoder's cache", pixels, 4, is_encoded=False)
    assert (from_pages, from_encoder, run_with_image(roomy, "is encoded again", pixels)) == num_saved
    roomy.planner.plan_encoding({}, ["upload.png"])
    assert run_with_image(roomy, "afresh", pixels) == 3


def test_an_image_of_unknown_content_leaves_only_the_text_before_it(roomy):
    assert run_with_image(roomy, "request", None) == 1
    assert [len(keys) for keys in roomy.cache.asked] == [1]


def test_pages_of_earlier_weights_are_not_saved_and_neither_is_what_builds_on_them(roomy):
    roomy.start("before")
    roomy.planner.change_weights("reload_weights")
    for name, num_local_tokens, saves in [("stale", 4, []), ("second hand", 8, []), ("afresh", 0, [(0, [1, 2])])]:
        roomy.look_up(request := make_request(range(9), name), num_local_tokens)
        request.num_computed_tokens = num_local_tokens
        assert roomy.compute(request, 9 - num_local_tokens) == saves


@pytest.mark.parametrize("wrong_rank", [None, 1])
def test_an_adapters_blocks_wait_until_every_rank_has_confirmed_it(roomy, tmp_path, wrong_rank):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    lora = Fields(lora_int_id=1, lora_name="a", lora_path=str(tmp_path), is_3d_lora_weight=False)
    roomy.look_up(request := make_request(range(9), lora_request=lora))
    step = roomy.planner.plan_step({request.request_id: 9})
    for rank in range(2):
        assert step.saves == roomy.take_saves() == [] and roomy.held == [1, 2]
        roomy.planner.record_report([Verdict(str(rank), step.num_passes, step.claims * (rank == wrong_rank))])
    assert (roomy.take_saves(), roomy.held) == (([], []) if wrong_rank else ([(0, [1, 2])], [1, 2]))


@pytest.mark.parametrize("scheduler", [Role(is_in_multi_connector=True)], indirect=True)
def test_a_remote_prefill_goes_first_and_what_builds_on_it_is_not_saved(scheduler):
    scheduler.start("earlier owner of the page")
    scheduler.cache.num_hits, request = 1, make_request(range(9), kv_transfer_params={"do_remote_prefill": True})
    assert scheduler.look_up(request) == 0
    scheduler.planner.plan_load(request, 0)
    request.num_computed_tokens = 4
    assert scheduler.compute(request, 5) == []
