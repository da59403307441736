"""A KV connector that moves nothing."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

CONFIG = dict(
    kv_connector="Connector", kv_connector_module_path=__name__, kv_role="kv_both"
)


class Connector(KVConnectorBase_V1, SupportsHMA):
    def nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = nothing
    update_state_after_alloc = nothing

    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def request_finished_all_groups(self, *_):
        return False, None

    def build_connector_meta(self, _):
        return KVConnectorMetadata()
