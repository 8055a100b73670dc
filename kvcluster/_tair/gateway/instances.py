"""An instance's definition, from a request and into a reply."""

from kvcluster._client.instances import instance_info
from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.types import ModelDeployment
from kvcluster._tair.gateway.calls import Fields
from kvcluster._tair.gateway.schema import Proto


def definition_of(request: Proto) -> InstanceDefinition:
    return InstanceDefinition(
        request.instance_id,
        request.instance_group,
        request.block_size,
        tuple(sorted((spec.name, spec.size) for spec in request.location_spec_infos)),
        {name: getattr(request.model_deployment, name) for name in ModelDeployment.model_fields},
        tuple(sorted((group.name, tuple(group.spec_names)) for group in request.location_spec_groups)),
        request.default_query_type,
    )


def info_fields(definition: InstanceDefinition) -> Fields:
    info = instance_info(definition)
    return {
        "quota_group_name": info.quota_group_name,
        "instance_group_name": info.instance_group_name,
        "instance_id": info.instance_id,
        "block_size": info.block_size,
        "location_spec_infos": [{"name": name, "size": size} for name, size in definition.specs],
        "model_deployment": info.model_deployment.model_dump(),
        "location_spec_groups": [{"name": name, "spec_names": list(names)} for name, names in definition.spec_groups],
        "default_query_type": definition.default_query_type,
    }
