"""Company for kvcluster inside `MultiConnector`."""

import dataclasses

from vllm.distributed.kv_transfer.kv_connector.v1 import base


@dataclasses.dataclass
class PeerHello(base.KVConnectorHandshakeMetadata):
    pass


class Peer(base.KVConnectorBase_V1, base.SupportsHMA):
    """A connector that moves nothing, and needs its workers' handshake as NIXL's does."""

    def get_handshake_metadata(self):
        return PeerHello()

    def set_xfer_handshake_metadata(self, metadata):
        self.peers = metadata

    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def build_connector_meta(self, _):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, *_):
        return False, None

    def _ignore(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _ignore
