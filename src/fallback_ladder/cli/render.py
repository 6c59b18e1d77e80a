"""`ladder render`: the Kubernetes objects for a ladder file."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fallback_ladder.cli.shared import ConfigFile, LadderFile, named_file, read_source, reporting_mistakes

if TYPE_CHECKING:
    from fallback_ladder.deploy.render import Rendered


class Target(StrEnum):
    GKE = "gke"
    KARPENTER = "karpenter"
    EKS = "eks"

    @property
    def canonical(self) -> Literal["gke", "karpenter"]:
        return "gke" if self is Target.GKE else "karpenter"


class Part(StrEnum):
    NODES = "nodes"
    SERVERS = "servers"
    ROUTER = "router"


class RouterKind(StrEnum):
    RAYSERVICE = "rayservice"
    DEPLOYMENT = "deployment"


TargetOption = Annotated[
    Target,
    typer.Option(
        "--target", help="GKE ComputeClasses, or Karpenter NodePools on EC2 (also `eks`).", case_sensitive=False
    ),
]
OnlyOption = Annotated[
    list[Part] | None, typer.Option("--only", help="Just this part. May be repeated.", case_sensitive=False)
]
RouterOption = Annotated[
    RouterKind, typer.Option("--router", help="A KubeRay RayService, or plain pods with no Ray.", case_sensitive=False)
]


def command(
    target: TargetOption,
    file: LadderFile = None,
    config: ConfigFile = None,
    only: OnlyOption = None,
    router: RouterOption = RouterKind.RAYSERVICE,
) -> None:
    """Print the Kubernetes objects that obtain a ladder's machines and run it.

    Notes go to standard error. No cluster is contacted, and no secret is printed.

    \b
    Example:
      ladder init --target gke > ladder.yaml
      ladder render --target gke | kubectl apply --server-side -f -
    """
    from fallback_ladder.deploy.render import to_yaml

    typer.echo(to_yaml(rendered(named_file(file, config), target, only, router).objects), nl=False)


def rendered(file: Path | None, target: Target, only: list[Part] | None, router: RouterKind) -> "Rendered":
    """Render, and print the notes. A mistake in the file ends the command with status 2."""
    from fallback_ladder.deploy.render import Options, render

    options = Options(target.canonical, tuple(part.value for part in only or ()), router.value)
    with reporting_mistakes():
        result = render(read_source(file), options)
    for note in result.notes:
        typer.echo(f"note: {note}", err=True)
    return result
