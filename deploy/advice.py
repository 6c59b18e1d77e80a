"""What `ladder check` and `ladder render` can tell about a rung's `nodes:` on any cloud."""

from collections.abc import Iterator
from dataclasses import dataclass

from fallback_ladder.deploy.accelerators import GPUS, MEMORY_GB, accelerators_per_pod
from fallback_ladder.deploy.weights import gigabytes_by_config, gigabytes_by_name, too_large
from fallback_ladder.rungs.config import ServerRung, Settings
from fallback_ladder.rungs.config.checks import Finding
from fallback_ladder.rungs.config.nodes import Nodes
from fallback_ladder.rungs.config.problems import FieldPath

_TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser")


@dataclass(frozen=True)
class _Served:
    """An accelerator rung, with what the other rungs of its group say of their one pod spec."""

    path: FieldPath
    rung: ServerRung
    nodes: Nodes
    model: str
    generates: bool


def impossible_counts(settings: Settings) -> Iterator[Finding]:
    for each in _served(settings):
        count, gpu = each.nodes.count or 1, GPUS.get(each.nodes.accelerator or "")
        sizes = {machine.name: machine.gpus for machine in (*gpu.gke, *gpu.ec2)} if gpu else {}
        if not sizes or set(each.nodes.machine_types) - sizes.keys():
            continue
        possible = [n for n in range(1, max(sizes.values()) + 1) if any(size % n == 0 for size in sizes.values())]
        if count not in possible:
            fix = f"use at most {possible[-1]}" if count > possible[-1] else f"use {' or '.join(map(str, possible))}"
            yield (*each.path, "nodes", "count"), f"no machine has {count} of {each.nodes.accelerator}", fix


def similar_warnings(settings: Settings) -> Iterator[Finding]:
    for name, ladder in settings.ladders.items():
        for index, rung in enumerate(ladder.rungs):
            if rung.kind == "similar" and rung.enabled:
                message = "runs in each router pod, where it downloads its model and takes 200 to 700 MB"
                fix = "let the pods reach the model hub or mount the model, and allow for it in `deploy.router`"
                yield ("ladders", name, "rungs", index), message, fix


def server_warnings(settings: Settings) -> Iterator[Finding]:
    for each in _served(settings):
        if memory := MEMORY_GB.get(each.nodes.accelerator or ""):
            size = gigabytes_by_name(each.model) or gigabytes_by_config(each.model)
            if reason := too_large(size, _arguments(each.nodes) or (), memory * accelerators_per_pod(each.nodes)):
                fix = "raise `nodes.count`, or choose a smaller or a quantized model"
                yield (*each.path, "model"), f"{each.model} {reason}, so its pods would never start", fix
        if each.generates and "tools" in each.rung.supports and lacks_tool_parser(each.nodes):
            is_claimed = "supports" in each.rung.model_fields_set
            result = "it would refuse requests with tools" if is_claimed else "requests with tools will pass it by"
            fix = f"add {_TOOL_FLAGS[0]} and {_TOOL_FLAGS[1]}=NAME, or set `supports` without `tools`"
            yield (*each.path, "nodes", "args"), f"vLLM gets no tool parser, so {result}", fix


def lacks_tool_parser(nodes: Nodes) -> bool:
    """False where the arguments cannot be known: under another command, or with a file of them."""
    if (arguments := _arguments(nodes)) is None or not nodes.accelerator:
        return False
    flags = {word.partition("=")[0].replace("_", "-") for word in arguments}
    return "--config" not in flags and not flags.issuperset(_TOOL_FLAGS)


def _arguments(nodes: Nodes) -> list[str] | None:
    containers = nodes.pod.get("containers")
    for container in containers if isinstance(containers, list) else ():
        if isinstance(container, dict) and container.get("name") == "server":
            if container.get("command"):
                return None
            if isinstance(container.get("args"), list):
                return [str(word) for word in container["args"]]
    return list(nodes.args)


def _served(settings: Settings) -> Iterator[_Served]:
    for name, ladder in settings.ladders.items():
        rungs = [(at, rung, rung.nodes) for at, rung in enumerate(ladder.rungs) if isinstance(rung, ServerRung)]
        rungs = [(at, rung, nodes) for at, rung, nodes in rungs if not rung.same_as]
        for index, rung, nodes in rungs:
            if not (nodes and nodes.accelerator):
                continue
            group = [(one, own) for _, one, own in rungs if own and nodes.group and own.group == nodes.group]
            shared = {
                key: value for _, own in group for key in ("count", "args", "pod") if (value := getattr(own, key))
            }
            model = rung.model or next((one.model for one, _ in group if one.model), "")
            yield _Served(
                ("ladders", name, "rungs", index),
                rung,
                nodes.model_copy(update=shared),
                model,
                ladder.task == "generate",
            )
