"""Run Helm on the chart."""

import json
import subprocess

import yaml
from render.rendering import Output

from support.tools import ROOT, program

CHART = ROOT / "deploy" / "chart"


def helm(*arguments, values=None):
    command = [program("helm"), *map(str, arguments), *([] if values is None else ["--values", "-"])]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)


class Templated(Output):
    def __init__(self, *flags, namespace="serving", **values):
        done = helm("template", "ladder", CHART, "--namespace", namespace, *flags, values=values)
        assert done.returncode == 0, done.stderr
        self.objects, self.namespace = list(filter(None, yaml.safe_load_all(done.stdout))), namespace
