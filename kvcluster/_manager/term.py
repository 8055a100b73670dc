"""One term of leadership: everything that a manager builds when it is elected, and drops when it is deposed."""

import json
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from msgspec.structs import replace

from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.records import GENERATION_EPOCH_SHIFT, ROW
from kvcluster._core.run import Run
from kvcluster._index.removal import PartFilter
from kvcluster._manager.admin.expiry import Expiry
from kvcluster._manager.admin.explanations import Explanations
from kvcluster._manager.admin.registry import Registry, check_group
from kvcluster._manager.admin.report import build_status, seen_by_group
from kvcluster._manager.consensus.election import Election
from kvcluster._manager.consensus.handover import HandingOver
from kvcluster._manager.consensus.state import Group
from kvcluster._manager.context import Context
from kvcluster._manager.drain.drains import Drains
from kvcluster._manager.feature import Feature
from kvcluster._manager.pools.links import Links
from kvcluster._manager.pools.membership import Membership
from kvcluster._manager.pools.restorer import Restorer
from kvcluster._manager.serving.lookups import Lookups, target
from kvcluster._manager.serving.pins import Pins
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.serving.teams import Teams
from kvcluster._manager.serving.writes import Writes
from kvcluster._manager.spare_index import SpareIndex
from kvcluster._manager.tasks import Chore, Task
from kvcluster._manager.telemetry.gauges import TermGauges
from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import admin_messages as a
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array
from kvcluster._tair.leader.feature import shared_files

_RECLAIM_INTERVAL_S = 1.0
# Far more than the writes between two ticks can take.
_SPARE_GENERATIONS = 1 << 36


class Term:
    def __init__(
        self,
        run: Run,
        election: Election,
        reactor: Reactor,
        random: Random,
        old_lease_end_s: float,
        outbox: Outbox,
        spare: SpareIndex,
    ) -> None:
        self.epoch = epoch = election.epoch
        config = run.config
        index = spare.take(first_generation=epoch << GENERATION_EPOCH_SHIFT)
        self.links = Links(index, reactor, epoch, first_version=random.getrandbits(62))
        self._outbox, self._recorder, self._now_s = outbox, Recorder(outbox, index, reactor, epoch), reactor.now_s
        self.context = context = Context(config, epoch, reactor, random, election, index, self.links, self._recorder)
        self._recorder.elected(election.me.name)
        context.old_lease_end_s = old_lease_end_s
        self._index, self._catalog, self._tasks = index, index.catalog, context.tasks
        self._target = partial(target, self._catalog)
        self._replies, self.teams = Replies(context), Teams(context, run.secret)
        self._registry = Registry(context, run)
        self._pins, self._removals = Pins(context), Removals(context)
        self._lookups, self._writes = Lookups(context), Writes(context, self._replies)
        self._restorer = Restorer(context)
        self._membership = Membership(context, self._removals, self._restorer)
        context.is_restoring = lambda: self._restorer.is_restoring
        self._handing_over = HandingOver(context, self._writes.__len__)
        self._is_rebuilt = False
        # A group can be over its quota after a pool has returned or a pin has ended.
        self._reclaiming = Chore(self._tasks, self._reclaim, _RECLAIM_INTERVAL_S)
        self._storage_configs = json.dumps(
            [{"type": "kvcluster", "is_available": True, "global_unique_name": config.name, "storage_spec": {}}]
        )
        self._handlers: dict[type, Callable[[Channel, Any], m.Message | None]] = {
            m.StartWrite: lambda channel, request: self._writes.start(channel, request, *self._target(request)),
            m.FinishWrite: self._writes.finish,
            m.Describe: lambda _, request: self._describe(request.instance_id, request.for_group),
            m.ReportBad: self._forget_bad_parts,
            m.ListPools: lambda *_: m.Located(
                epoch=epoch, pools_version=self.links.version, pools=self.links.addresses
            ),
            m.GetStatus: self._report,
        }
        self._slow_handlers: dict[type, Callable[[Any], Task[m.Message | None]]] = {
            m.Register: self._register,
            m.Inspect: lambda request: self._lookups.inspect(request, *self._target(request)),
            m.Remove: self._remove,
            m.Trim: self._trim,
            m.Pin: lambda request: self._pins.set_pin(*self._target(request), request.ttl_s),
            m.SetGroup: lambda r: self._registry.set_group(
                r.name, Group(r.quota_bytes, r.key_hash), r.min_secret_version, r.is_configured
            ),
            a.RotateSecret: lambda request: self._registry.rotate_secret(request.name, request.version),
            a.ListPins: lambda request: self._pins.list_pins(request.for_group),
            a.ChangePins: self._change_pins,
            m.RemoveGroup: lambda request: self._registry.remove_group(request.name),
            m.RemoveInstance: lambda request: self._registry.remove_instance(request.instance_id),
        }
        self._features: list[Feature] = [
            self._handing_over,
            Drains(context),
            shared_files(context, self._replies),
            Expiry(context, lambda uid: self._pins.holds(uid) or self._has_blocks_elsewhere(uid)),
            Explanations(context, self._has_blocks_elsewhere),
        ]
        for feature in self._features:
            self._handlers.update(feature.handlers())
            self._slow_handlers.update(feature.slow_handlers())
        outbox.measure(TermGauges(context, self._features))
        self.on_state()

    @property
    def is_out_of_generations(self) -> bool:
        """Generations that ran into the next epoch's would be repeated there, and would escape its removals."""
        return (self._index.next_generation + _SPARE_GENERATIONS) >> GENERATION_EPOCH_SHIFT > self.epoch

    def not_ready_reason(self, request: m.Message | None = None) -> str:
        """Why the request must wait, if it must."""
        if not self._is_rebuilt:
            if self._membership.is_rebuilding():
                return "the leader is reading the pools' directories"
            for feature in self._features:
                if reason := feature.not_ready_reason():
                    return reason
            self._is_rebuilt = True
        if self._restorer.is_restoring and not isinstance(request, m.GetStatus):
            return "the leader is waiting for the disk tiers of the cluster's last run"
        if type(request) is m.StartWrite:
            if self._handing_over.holds_back_writes:
                return "the leader is handing over to a standby"
            if not self._restorer.admits_write(request.uid):
                return "the leader is recording the first write to a restored instance"
        return "" if self.context.election.has_lease() else "the leader cannot confirm that it still leads"

    def on_request(self, channel: Channel, request: m.Message, claim: bytes | None = None) -> None:
        """`claim` is that of a group's secret, and None for the admin secret."""
        try:
            if claim is not None:
                self.teams.confine(claim, request)
            if type(request) is m.Query:
                self._lookups.answer(channel, request)
            elif handle := self._handlers.get(type(request)):
                started_s = self._now_s()
                if reply := handle(channel, request):
                    channel.send(reply)
                self._recorder.served(request, reply, started_s)
            elif begin := self._slow_handlers.get(type(request)):
                self._replies.send_after(getattr(request, "call_id", None), channel, begin(request))
            else:
                raise KVClusterError(
                    f"a manager takes no {type(request).__name__}", ClientErrorCode.ER_SERVICE_UNSUPPORTED
                )
        except KVClusterError as error:
            channel.send(m.Failure(epoch=self.epoch, code=error.code, text=str(error)))

    def on_close(self, channel: Channel) -> None:
        if link := self.links.by_channel.get(channel):
            self.links.close(link, "its connection closed")
        else:
            self._writes.on_close(channel)

    def on_state(self) -> None:
        self.teams.on_state()
        self._registry.on_state()
        self._pins.on_state()
        self._membership.on_state()
        for feature in self._features:
            feature.on_state()

    def on_tick(self) -> None:
        self.links.on_tick()
        self._membership.on_tick()
        self._restorer.on_tick()
        self._removals.on_tick()
        self._pins.on_tick()
        self._writes.expire()
        for feature in self._features:
            feature.on_tick()
        self._reclaiming.start_if_due(self._now_s())

    def work(self) -> bool:
        has_worked = self._tasks.work()
        self.links.flush()
        return has_worked

    def end(self) -> None:
        self._tasks.cancel_all()
        self._outbox.measure(None)
        self._membership.end()
        for feature in self._features:
            feature.end()
        for channel in [*self.links.by_channel, *self._replies.waiting_channels()]:
            channel.close()

    def _has_blocks_elsewhere(self, uid: int) -> bool:
        # Also while the gateway is turned off, or its instances' files would be deleted when it returns.
        is_kept = uid in self.context.election.state.files.kept_uids
        return is_kept or any(feature.keeps_alive(uid) for feature in self._features)

    def _describe(self, instance_id: str, for_group: str) -> m.Registration:
        instance = self._catalog.named(instance_id, for_group)
        definition = replace(instance.definition, instance_id=instance_id)
        return m.Registration(
            epoch=self.epoch,
            uid=instance.uid,
            key_hash=instance.group.key_hash,
            definition=definition,
            storage_configs=self._storage_configs,
        )

    def _register(self, request: m.Register) -> Task[m.Message]:
        instance = self._catalog.named(
            (yield from self._registry.register(request.definition, bool(request.for_group)))
        )
        instance.is_used = True
        return self._describe(instance.id_for(request.for_group), request.for_group)

    def _change_pins(self, request: a.ChangePins) -> Task[m.Message]:
        return (
            yield from self._pins.change_pins(self._catalog.named(request.instance_id), request.last_key, request.ttl_s)
        )

    def _remove(self, request: m.Remove) -> Task[None]:
        yield from self._removals.on_remove(request, *self._target(request))

    def _trim(self, request: m.Trim) -> Task[None]:
        if request.instance_id is None:
            yield from self._reclaim()
        else:
            instance = self._catalog.named(request.instance_id)
            instance.was_trimmed = True
            yield from self._removals.on_trim(request, instance)

    def _reclaim(self) -> Task[None]:
        self._writes.expire()
        yield from self._index.reclaim()

    def _forget_bad_parts(self, _: Channel, request: m.ReportBad) -> m.Done:
        if instance := self._catalog.by_uid.get(request.uid):
            self._index.drop_generations(instance, array(request.rows, ROW), PartFilter(only_serving=1))
        return m.Done(epoch=self.epoch)

    def _report(self, _: Channel, request: m.GetStatus) -> m.StatusReport:
        status = build_status(
            self.context, self._pins.bytes_by_group(), len(self._writes), self._restorer.unheard_nodes()
        )
        status.warnings += [text for feature in self._features for text in feature.warnings()]
        self._outbox.describe(status)
        if request.for_group:
            check_group(self.context.election.state, request.for_group)
            status = seen_by_group(self.context, status, request.for_group)
        return m.StatusReport(epoch=self.epoch, json=status.model_dump_json())
