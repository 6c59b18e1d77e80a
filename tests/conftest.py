import os
import signal
import tempfile

pytest_plugins = ["support.browser", "support.kube", "support.relay", "support.valkey", "support.vllm"]

# The tests start hundreds of interpreters, and Ray gives up on one that has to compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Routers save their drains and alerts here, which must not carry over from one run to the next.
_state = tempfile.TemporaryDirectory(prefix="ladder-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# A shell starts a background job with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
