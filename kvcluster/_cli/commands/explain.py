"""`explain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from kvcluster._cli import options as o
from kvcluster._cli.prefix_files import read_prefix
from kvcluster._cli.printing import print_json, print_table, printable

if TYPE_CHECKING:
    from kvcluster._client.admin.explanation import Explanation
    from kvcluster._client.admin.identity import Difference


def explain(
    instance_id: o.InstanceId,
    other_id: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="An instance to compare it with.")] = None,
    tokens_file: o.TokensFile = None,
    keys_file: o.KeysFile = None,
    salt: o.Salt = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Say where and why a prefix stops hitting, or what keeps two instances from sharing blocks."""
    if (other_id is None) == ((tokens_file, keys_file, salt) == (None, None, None)):
        raise ValueError("give one instance with --tokens or --keys, or two instances and neither")
    if other_id is not None:
        differences = o.open_admin(name, config_file).compare_instances(instance_id, other_id)
        print_json(differences) if as_json else _print_differences(instance_id, other_id, differences)
        return
    keys, tokens = read_prefix(tokens_file, keys_file)
    explanation = o.open_admin(name, config_file).explain(instance_id, keys, tokens, salt)
    print_json(explanation) if as_json else _print_explanation(explanation)


def _print_explanation(found: "Explanation") -> None:
    first_token = found.num_hits * found.block_size
    lines = [f"{found.num_hits} of {found.num_blocks} blocks hit ({first_token} tokens)."]
    if found.first_miss_key is not None:
        where = f"tokens {first_token} to {first_token + found.block_size - 1}, key {found.first_miss_key}"
        lines.append(f"Block {found.num_hits} ({where}) misses: {found.reason}.")
    elif found.cause != "none":
        lines.append(f"{found.reason.capitalize()}.")
    if found.num_cached_later:
        lines.append(f"Later blocks that are cached, but of no use without it: {found.num_cached_later}.")
    if found.other_instances:
        lines.append(
            f"Other instances have it: {', '.join(found.other_instances)}. Give two instances to compare them."
        )
    print("\n".join(map(printable, lines)))


def _print_differences(first_id: str, second_id: str, differences: list["Difference"]) -> None:
    if first_id == second_id:
        print("That is one instance, whose clients share all its blocks.")
    elif not differences:
        print("They differ only in their ids. Each id has blocks of its own, so give their clients the same one.")
    else:
        print_table(("FIELD", first_id, second_id), ((each.field, each.first, each.second) for each in differences))
