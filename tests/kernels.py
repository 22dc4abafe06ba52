"""A real kernel to type cells into."""

import os
import re
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import warm
from jupyter_client.manager import KernelManager
from jupyter_client.provisioning import LocalProvisioner

_env = {name: value for name, value in os.environ.items() if name != "HF_DATASETS_DISABLE_PROGRESS_BARS"}
_parents = warm.Parents(["kernel_libraries"], _env)


class WarmProvisioner(LocalProvisioner):
    """Forks the kernel from a warm parent. As in Jupyter, signals go to the kernel's whole process group."""

    async def launch_kernel(self, cmd, **options):
        where = {"cwd": options["cwd"], "env": dict(options["env"])}
        self.process = _parents.start(cmd[1:], **where, capture=False, start_new_session=True)
        self.pid = self.pgid = self.process.pid
        return self.connection_info


@dataclass
class Output:
    status: str = "ok"
    stream: str = ""
    value: str = ""
    error: str = ""
    displays: dict = field(default_factory=dict)
    updates: int = 0

    @property
    def text(self):
        return self.stream + "\n".join(bundle["text/plain"] for bundle in self.displays.values())

    @property
    def html(self):
        return "".join(bundle.get("text/html", "") for bundle in self.displays.values())


class Kernel:
    """With `fresh=True` it is a new interpreter, in which no library has been imported."""

    def __init__(self, folder, fresh=False):
        self.folder, self.fresh = Path(folder), fresh
        self.start()

    def start(self):
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.kernel_spec.argv[0] = sys.executable
        if not self.fresh and _parents.suit(os.environ):
            self.manager.provisioner = WarmProvisioner(kernel_spec=self.manager.kernel_spec, parent=self.manager)
        self.manager.start_kernel(cwd=self.folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.run(f"import sys; sys.dont_write_bytecode = True; sys.path.append({str(Path(__file__).parent)!r})")

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def restart(self):
        self.stop()
        self.start()

    def run(self, code, fails=False, on_message=None):
        output = Output()

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                output.stream += content["text"]
            elif kind == "execute_result":
                output.value = content["data"]["text/plain"]
            elif kind == "error":
                output.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind in ("display_data", "update_display_data"):
                output.displays[content.get("transient", {}).get("display_id", len(output.displays))] = content["data"]
                output.updates += kind == "update_display_data"
            if on_message:
                on_message(output)

        reply = self.client.execute_interactive(
            textwrap.dedent(code).lstrip("\n"), output_hook=collect, timeout=200, stop_on_error=False
        )
        output.status = reply["content"]["status"]
        assert (output.status == "error") == fails, output.error or output.text
        return output

    def complete(self, text):
        return self.client.complete(text, reply=True, timeout=60)["content"]["matches"]
