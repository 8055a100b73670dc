"""The leader's administrative calls. They raise `KVClusterError`."""

from kvcluster._client.instances import check_text
from kvcluster._client.stub import Stub
from kvcluster._contract.config import GroupConfig
from kvcluster._contract.status import ManagerStatus, Status
from kvcluster._wire import messages as m
from kvcluster._wire.admin_messages import HandOver


class Admin:
    def __init__(self, stub: Stub) -> None:
        self._session, self._deadline_s = stub._session, stub._deadline_s

    def status(self) -> Status:
        return Status.model_validate_json(self._session.call(m.GetStatus(0), m.StatusReport, self._deadline_s()).json)

    def set_group(self, name: str, group: GroupConfig) -> None:
        self._do(m.SetGroup(0, check_text(name, "a group's name"), group.quota_bytes, group.key_hash))

    def remove_group(self, name: str) -> None:
        self._do(m.RemoveGroup(0, check_text(name, "a group's name"), self._session.new_call_id()))

    def remove_instance(self, instance_id: str) -> None:
        self._do(m.RemoveInstance(0, check_text(instance_id, "instance_id"), self._session.new_call_id()))

    def hand_over(
        self, to: str | None = None, *, away_from: str | None = None, stay_out_s: float = 0.0
    ) -> ManagerStatus:
        """Have the standby `to`, or any, take over, and return the leader once it serves.

        With `away_from`, nothing happens unless that manager leads. The old leader does not campaign for `stay_out_s`.
        """
        leader = self.status().leader.name if away_from is None else check_text(away_from, "a manager's name")
        self._do(HandOver(0, leader, check_text(to or "", "a manager's name"), float(stay_out_s)))
        return self.status().leader

    def _do(self, request: m.Message) -> None:
        self._session.call(request, m.Done, self._deadline_s())
