"""Real vLLM checks the rendered arguments, against folders that hold only each model's shape. Nothing is loaded."""

import json
import os
import subprocess
from pathlib import Path

from render.rendering import rendered

from support.tools import ROOT
from support.vllm import HOME, require_vllm

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen/Qwen2.5-72B-Instruct": (8192, 29568, 80, 64, 8),
    "Qwen/Qwen2.5-32B-Instruct": (5120, 27648, 64, 40, 8),
    "Qwen/Qwen2.5-7B-Instruct": (3584, 18944, 28, 28, 4),
}
QWEN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "dtype": "bfloat16",
    "max_position_embeddings": 32768,
}


def test_vllm_accepts_the_starters_arguments_with_tools_on_every_gpu_rung(tmp_path):
    require_vllm()
    for model, shape in SHAPES.items():
        (tmp_path / model).mkdir(parents=True)
        (tmp_path / model / "config.json").write_text(json.dumps(QWEN | dict(zip(FIELDS, shape, strict=True))))
    servers = [
        rendered(target, target).container(rung) for target in ("gke", "karpenter") for rung in ("h100", "a100", "l4")
    ]
    mistakes = ["--no-such-flag", "--tool-call-parser=nobodys", "--tensor-parallel-size=3", "--max-model-len=1000000"]
    lines = [*(server["args"] for server in servers), *([*servers[0]["args"], mistake] for mistake in mistakes)]
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    done = subprocess.run(
        [HOME / "venv/bin/python", Path(__file__).with_name("vllm_check.py")],
        input=json.dumps(lines),
        cwd=tmp_path,
        env=os.environ | offline | {"PYTHONPATH": str(ROOT / "tests/vllm/plugin")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    verdicts, refusals = report["verdicts"][: len(servers)], report["verdicts"][len(servers) :]
    assert verdicts == [{"gpus": int(one["resources"]["limits"]["nvidia.com/gpu"]), "tools": True} for one in servers]
    assert all("error" in verdict for verdict in refusals), refusals
    assert {server["image"] for server in servers} == {f"vllm/vllm-openai:v{report['version']}"}
